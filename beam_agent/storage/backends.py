"""All that differs between SQLite and PostgreSQL."""

import os
import re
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
from .stalls import Stalls

Mode = Literal["read", "open", "write", "save", "unsynced", "renew", "erase", "retract"]
"""How a transaction runs.

read      Only reads, and takes a missing store for an empty one.
open      Only reads, but creates a missing store.
write     Commits durably.
save      As `write`, and waits out a restart of the server.
unsynced  Commits without waiting for the disk, so a power cut may undo it.
renew     As `unsynced`, but it queues behind no other kind of work.
erase     As `write`, and then empties SQLite's log, which has the deleted rows too.
retract   As `erase`, but if a long read is using the log, it leaves that to a later write.
"""
READING = ("read", "open")
_UNSYNCED = ("unsynced", "renew")

_SQLITE_OUTAGES = tuple(
    f"SQLITE_{name}" for name in ("BUSY", "LOCKED", "FULL", "IOERR", "NOMEM", "PROTOCOL")
)
# The classes of SQLSTATE for a lost connection, a rollback, a shortage, a shutdown and failed I/O.
_POSTGRESQL_OUTAGES = ("08", "40", "53", "57", "58")
_IDLE_TOO_LONG = "25P03"
_TURNED_AWAY = re.compile(
    "authentication failed|no password supplied|pg_hba.conf|does not exist|permission denied for"
    "|not permitted to log in|does not support SSL|certificate|invalid |unrecognized "
)


class SQLite:
    connections = 4
    log_is_unclean = False
    """Set while a reader keeps deleted rows in the log."""

    def __init__(self, url: URL, read_only: bool, stalls: Stalls) -> None:
        self._url = url
        self._path = Path(str(url.database))
        self._timeout = stalls.timeout_s
        self._read_only = read_only
        self._inode: int | None = None
        # SQLite's own wait for its one writer is a sleep and a retry, so threads queue here.
        self.writing: AbstractContextManager[object] = Lock()

    def make_engine(self) -> Engine:
        engine = create_engine(
            self._url, creator=self._connect, pool_size=self.connections, pool_use_lifo=True
        )
        # Row by row, an insert would give up the GIL for each, and keep other writers out so long.
        engine.dialect.use_insertmanyvalues_wo_returning = True
        return engine

    def exists(self) -> bool:
        """Raise if the path could never be a store."""
        if self._path.is_dir():
            raise StoreError("it is a directory")
        if self._read_only and not self._path.exists():
            raise StoreError("there is no such file")
        if not self._path.parent.is_dir():
            raise StoreError("its directory doesn't exist")
        return self._path.exists()

    def create(self) -> None:
        with suppress(FileExistsError):
            self._path.resolve().touch(0o600, exist_ok=False)

    def _connect(self) -> sqlite3.Connection:
        self._inode = self._path.stat().st_ino
        uri = f"{self._path.as_uri()}?mode={'ro' if self._read_only else 'rw'}"
        driver = sqlite3.connect(
            uri, timeout=self._timeout, isolation_level=None, check_same_thread=False, uri=True
        )
        try:
            driver.execute("PRAGMA secure_delete=ON").close()
            # Opens the log's files now, while a shortage of descriptors can be waited out.
            driver.execute("PRAGMA schema_version").close()
        except BaseException:
            driver.close()
            raise
        return driver

    def file_replaced(self) -> bool:
        """Say whether the open file was deleted or replaced, so that writes to it would vanish."""
        try:
            return self._path.stat().st_ino != self._inode
        except OSError:
            return True

    def begin(self, driver: Any, mode: Mode) -> None:
        if mode in READING:
            driver.execute("BEGIN")
        else:
            driver.execute(f"PRAGMA synchronous={'NORMAL' if mode in _UNSYNCED else 'FULL'}")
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

    def scrub(self, driver: Any) -> None:
        """Empty the log. `secure_delete` has zeroed the deleted rows themselves."""
        deadline = time.monotonic() + self._timeout
        while not self.empty_log(driver):
            if time.monotonic() > deadline:
                message = "the rows are deleted, but a reader keeps them in the log; delete again"
                raise StoreError(message, retryable=True)
            time.sleep(0.05)

    def empty_log(self, driver: Any) -> bool:
        """Wait for readers only briefly, and only at the first try, since it keeps writers out."""
        driver.execute(f"PRAGMA busy_timeout={0 if self.log_is_unclean else 100}").close()
        try:
            with self.writing:
                busy = driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]
                self.log_is_unclean = bool(busy)
                return not busy
        finally:
            driver.execute(f"PRAGMA busy_timeout={round(self._timeout * 1000)}").close()

    def is_timeout(self, error: BaseException) -> bool:
        return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY

    def is_outage(self, error: BaseException) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith(_SQLITE_OUTAGES)

    def explain(self, error: BaseException) -> str:
        # SQLite's messages name tables and columns; Python's own may quote a value.
        return str(error) if hasattr(error, "sqlite_errorcode") else type(error).__name__


class PostgreSQL:
    connections = 8
    log_is_unclean = False
    _SCHEMA_LOCK = int.from_bytes(b"beamagnt")

    def __init__(self, url: URL, read_only: bool, stalls: Stalls) -> None:
        self._read_only = read_only
        self._stalls = stalls
        hosts = ",".join(url.normalized_query.get("host", ())).count(",") + 1
        defaults = {
            "application_name": os.environ.get("PGAPPNAME", "beam-agent"),
            "client_encoding": "utf8",
            # A share for each host, so that a silent one leaves time to try the next.
            "connect_timeout": str(max(2, int(stalls.longest_silence_s / hosts))),
            "keepalives_idle": "10",
            "keepalives_interval": "5",
            "tcp_user_timeout": str(round(max(stalls.timeout_s, 10) * 1000)),
        }
        self._url = url.set(query={**defaults, **url.query}).difference_update_query(["timeout"])
        self.writing: AbstractContextManager[object] = nullcontext()

    def make_engine(self) -> Engine:
        with needs_extra("postgres"):
            import psycopg

        from .watched import Server

        self._psycopg, self._server = psycopg, Server(self._stalls)
        engine = create_engine(
            self._url, pool_size=self.connections, pool_use_lifo=True, pool_pre_ping=True
        )
        event.listen(engine, "do_connect", lambda *given: self._server.connect(given[-1]))
        event.listen(engine, "handle_error", self._spare_a_silent_server)
        return engine

    def _spare_a_silent_server(self, context: Any) -> None:
        """Keep the pool from connecting again after a failed ping, and waiting a second time."""
        if context.is_pre_ping and self._stalls.is_silent():
            context.is_disconnect = False

    def exists(self) -> bool:
        return True

    def create(self) -> None:
        """The database itself is for the server's owner to create."""

    def file_replaced(self) -> bool:
        return False

    def begin(self, driver: Any, mode: Mode) -> None:
        self._server.end_orphans(driver)
        reading = mode in READING
        driver.read_only = reading or self._read_only
        levels = self._psycopg.IsolationLevel
        driver.isolation_level = levels.REPEATABLE_READ if reading else levels.READ_COMMITTED
        if mode in _UNSYNCED:
            driver.execute("SET LOCAL synchronous_commit = off")

    def lock_schema(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(self._SCHEMA_LOCK)))

    def configure(self, driver: Any) -> None:
        """Change nothing: a server's settings are for its owner to choose."""

    def scrub(self, driver: Any) -> None:
        """Leave it to the server's own vacuum."""

    empty_log = scrub

    def is_timeout(self, error: BaseException) -> bool:
        errors = self._psycopg.errors
        return isinstance(error, errors.LockNotAvailable | errors.ConnectionTimeout)

    def is_outage(self, error: BaseException) -> bool:
        if state := getattr(error, "sqlstate", None):
            return state[:2] in _POSTGRESQL_OUTAGES or state == _IDLE_TOO_LONG
        # A failure to connect has no code, so only its text tells a refusal from an outage.
        refused = _TURNED_AWAY.search(str(error))
        return isinstance(error, self._psycopg.OperationalError) and not refused

    def explain(self, error: BaseException) -> str:
        if isinstance(error, self._psycopg.errors.ConnectionTimeout):
            return "the server doesn't answer"
        state = getattr(error, "sqlstate", None) or ""
        if state == "55P03":
            return "the database is locked"
        if state[:2] in ("22", "23", "P0"):  # These messages may quote what was being stored.
            return type(error).__name__
        return one_line(str(error).partition("\n")[0])
