"""The connections and threads that all of a process's stores at one address share."""

import functools
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from queue import Empty, SimpleQueue
from threading import Lock
from time import monotonic
from typing import TypeVar

from sqlalchemy import Connection, Engine, make_url
from sqlalchemy.exc import SQLAlchemyError, StatementError

from .._runtime.forks import after_fork
from . import migrations
from .backends import Mode, PostgreSQL, SQLite
from .errors import StoreError
from .threads import Threads
from .urls import shown, timeout_of

_T = TypeVar("_T")


class Database:
    """Cheap to make on an event loop: the driver loads with the first transaction."""

    _engine: Engine
    _driver_errors: tuple[type[Exception], ...] = ()
    _closer: "weakref.finalize[..., Database] | None" = None

    def __init__(self, address: str, read_only: bool) -> None:
        url = make_url(address)
        self.backend = (SQLite if url.drivername == "sqlite" else PostgreSQL)(url, read_only)
        self.threads = Threads(self.backend.connections)
        self._name = shown(url)
        self._timeout = timeout_of(url)
        self._read_only = read_only
        self._ready = False
        self._preparing = Lock()
        self._last_timeout = (0.0, "")
        self._paused = 0
        self._slots: SimpleQueue[None] = SimpleQueue()  # A token for each free connection.
        for _ in range(self.backend.connections):
            self._slots.put(None)
        _open.add(self)

    def submit(self, work: Callable[[Connection], _T], mode: Mode) -> Future[_T]:
        return self.threads.submit(functools.partial(self.transact, work, mode, monotonic()))

    def transact(self, work: Callable[[Connection], _T], mode: Mode, asked: float = 0) -> _T:
        """Run `work` in one transaction. `asked` is when it was submitted, if it was."""
        asked = asked or monotonic()
        self._slots.get()
        try:
            with nullcontext() if mode == "read" else self.backend.writing:
                return self._attempt(work, mode, asked)
        finally:
            self._slots.put(None)

    def _attempt(self, work: Callable[[Connection], _T], mode: Mode, asked: float) -> _T:
        # Work that queued behind a timeout fails with it, instead of waiting as long again.
        timed_out, message = self._last_timeout
        if asked < timed_out:
            raise StoreError(message)
        started = monotonic()
        try:
            if not self._ready or self.backend.file_replaced():
                self._prepare()
            return self._run(work, mode)
        except StatementError as error:
            cause = self.backend.explain(error.orig or error)
        except self._driver_errors as error:
            cause = self.backend.explain(error)
        except SQLAlchemyError as error:
            cause = type(error).__name__
        except OSError as error:
            cause = error.strerror or type(error).__name__
        except StoreError as error:
            cause = str(error)
        # Raised out here, so that it keeps no hold of an exception that quotes the statement.
        message = f"can't use the store {self._name}: {cause}"
        if monotonic() - started >= self._timeout * 0.9:
            self._last_timeout = monotonic(), message
        raise StoreError(message)

    def _run(self, work: Callable[[Connection], _T], mode: Mode) -> _T:
        with self._engine.connect() as connection, connection.begin():
            self.backend.begin(connection.connection.dbapi_connection, mode)
            return work(connection)

    def _prepare(self) -> None:
        with self._preparing:
            if self._closer is None:
                self._engine = self.backend.make_engine()
                self._driver_errors = (self._engine.dialect.loaded_dbapi.Error,)
                self._closer = weakref.finalize(self, self._engine.dispose)
            if self._ready and self.backend.file_replaced():
                self._ready = False
                self._engine.dispose()
            if self._ready:
                return
            version = self._run(migrations.version_of, "read")
            if self._read_only:
                migrations.check_readable(version)
            else:
                with self._engine.connect() as connection:
                    self.backend.configure(connection.connection.dbapi_connection)
                if version != migrations.latest():
                    self._run(self._migrate, "write")
            self._ready = True

    def _migrate(self, connection: Connection) -> None:
        self.backend.lock_schema(connection)
        migrations.upgrade(connection)

    def close(self) -> None:
        with _pausing:
            self.pause()
            self.unpause()

    def pause(self) -> None:
        """Wait for the transactions under way, admit no more, and close every connection."""
        with suppress(Empty):
            for _ in range(self.backend.connections):
                self._slots.get(timeout=self._timeout)
                self._paused += 1
        if self._closer is not None:
            self._engine.dispose()
        self._ready = False

    def unpause(self) -> None:
        while self._paused:
            self._paused -= 1
            self._slots.put(None)


database = functools.lru_cache(maxsize=64)(Database)
_open: "weakref.WeakSet[Database]" = weakref.WeakSet()
_inherited: list[Database] = []
_pausing = Lock()


def _before_fork() -> None:
    # A child would inherit SQLite's record of its file locks but not the locks, and lose writes.
    _pausing.acquire()
    for each in list(_open):
        if isinstance(each.backend, SQLite):
            each.pause()


def _after_fork_in_parent() -> None:
    for each in list(_open):
        each.unpause()
    _pausing.release()


@after_fork
def _start_afresh() -> None:
    # Kept alive and never closed: the sockets are the parent's.
    for each in list(_open):
        if each._closer is not None:
            each._closer.detach()
        _inherited.append(each)
    _open.clear()
    database.cache_clear()
    _pausing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent)
