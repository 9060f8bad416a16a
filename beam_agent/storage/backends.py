"""All that differs between SQLite and PostgreSQL."""

import math
import os
import sqlite3
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from threading import Lock
from typing import Any, Literal

from sqlalchemy import URL, Connection, Engine, create_engine, event, func, select

from .._checks import needs_extra
from .._text import one_line
from .errors import StoreError
from .urls import timeout_of

Mode = Literal["read", "write", "unsynced"]


class SQLite:
    connections = 4

    def __init__(self, url: URL, read_only: bool) -> None:
        self._url = url
        self._path = Path(str(url.database))
        self._timeout = timeout_of(url)
        self._read_only = read_only
        self._inode: int | None = None
        # SQLite's own wait for its one writer is a sleep and a retry, so threads queue here.
        self.writing: AbstractContextManager[object] = Lock()

    def make_engine(self) -> Engine:
        return create_engine(
            self._url, creator=self._connect, pool_size=self.connections, pool_use_lifo=True
        )

    def _connect(self) -> sqlite3.Connection:
        if self._path.is_dir():
            raise StoreError("it is a directory")
        if self._read_only and not self._path.exists():
            raise StoreError("there is no such file")
        if not self._path.parent.is_dir():
            raise StoreError("its directory doesn't exist")
        if not self._read_only:
            with suppress(FileExistsError):
                self._path.resolve().touch(0o600, exist_ok=False)
        self._inode = self._path.stat().st_ino
        uri = f"{self._path.as_uri()}?mode={'ro' if self._read_only else 'rw'}"
        return sqlite3.connect(
            uri, timeout=self._timeout, isolation_level=None, check_same_thread=False, uri=True
        )

    def file_replaced(self) -> bool:
        """Say whether the open file was deleted or replaced, so that writes to it would vanish."""
        try:
            return self._path.stat().st_ino != self._inode
        except OSError:
            return True

    def begin(self, driver: Any, mode: Mode) -> None:
        if mode == "read":
            driver.execute("BEGIN")
        else:
            driver.execute(f"PRAGMA synchronous={'FULL' if mode == 'write' else 'NORMAL'}")
            driver.execute("BEGIN IMMEDIATE")

    def lock_schema(self, connection: Connection) -> None:
        """A write transaction already excludes all others."""

    def configure(self, driver: Any) -> None:
        """Switch to WAL. Alone among statements, this one doesn't wait for a lock."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                driver.execute("PRAGMA journal_mode=WAL").close()
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def explain(self, error: BaseException) -> str:
        # SQLite's messages name tables and columns; Python's own may quote a value.
        return str(error) if hasattr(error, "sqlite_errorcode") else type(error).__name__


class PostgreSQL:
    connections = 8
    _SCHEMA_LOCK = int.from_bytes(b"beamagnt")

    def __init__(self, url: URL, read_only: bool) -> None:
        self._read_only = read_only
        self._timeout_ms = math.ceil(timeout_of(url) * 1000)
        # Without these, a server that vanishes holds a thread for as long as TCP cares to.
        defaults = {
            "application_name": os.environ.get("PGAPPNAME", "beam-agent"),
            "client_encoding": "utf8",
            "connect_timeout": str(math.ceil(timeout_of(url))),
            "keepalives_idle": "10",
            "keepalives_interval": "5",
            "tcp_user_timeout": str(max(self._timeout_ms, 10_000)),
        }
        self._url = url.set(query={**defaults, **url.query}).difference_update_query(["timeout"])
        self.writing: AbstractContextManager[object] = nullcontext()

    def make_engine(self) -> Engine:
        with needs_extra("postgres"):
            import psycopg

        self._levels = psycopg.IsolationLevel
        engine = create_engine(
            self._url, pool_size=self.connections, pool_use_lifo=True, pool_pre_ping=True
        )
        event.listen(engine, "connect", self._limit_lock_waits)
        return engine

    def _limit_lock_waits(self, driver: Any, _: object) -> None:
        driver.execute(f"SET lock_timeout = {self._timeout_ms}")
        driver.commit()

    def file_replaced(self) -> bool:
        return False

    def begin(self, driver: Any, mode: Mode) -> None:
        reading = mode == "read"
        driver.read_only = reading or self._read_only
        levels = self._levels
        driver.isolation_level = levels.REPEATABLE_READ if reading else levels.READ_COMMITTED
        if mode == "unsynced":
            driver.execute("SET LOCAL synchronous_commit = off")

    def lock_schema(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(self._SCHEMA_LOCK)))

    def configure(self, driver: Any) -> None:
        """Change nothing: a server's settings are for its owner to choose."""

    def explain(self, error: BaseException) -> str:
        state = getattr(error, "sqlstate", None) or ""
        if state == "55P03":
            return "the database is locked"
        if state[:2] in ("22", "23", "P0"):  # These messages may quote what was being stored.
            return type(error).__name__
        return one_line(str(error).partition("\n")[0])
