"""The connections and threads that all of a process's stores at one address share."""

import errno
import functools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from math import inf
from threading import Lock
from time import monotonic
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, StaticPool, create_engine, make_url
from sqlalchemy.exc import DBAPIError, SQLAlchemyError, StatementError

from .._runtime.drains import on_drain
from .._runtime.exits import after_exit_hooks, wait_for
from .._runtime.forks import around_fork, leave_to_parent
from . import migrations
from .backends import READING, Mode, PostgreSQL, SQLite
from .errors import StoreError
from .shortages import Ration, outwait
from .stalls import Stalls
from .threads import Lane
from .urls import shown, timeout_of

_T = TypeVar("_T")
_DISK_FAULTS = (errno.ENOSPC, errno.EIO)
_RENEWERS = 3
"""One each for sessions, effects and budgets, so that a lock on one table holds up no other."""
_SAVE_TRIES = 3
"""Few, since it may be the save itself that brings the connection down."""


@dataclass(slots=True)
class _Tries:
    made: int = 0
    lost_a_commit: bool = False


class Database:
    """Runs transactions. It is cheap to make on an event loop: the first one loads the driver.

    Work may queue for as long as the work before it makes progress. Only a wait for a lock, a
    connection or an answer has a deadline. When one times out, the work queued behind it fails too.
    """

    _engine: Engine
    _database_errors: tuple[type[Exception], ...] = ()
    _closer: "weakref.finalize[..., Database] | None" = None

    def __init__(self, address: str, read_only: bool) -> None:
        url = make_url(address)
        self.stalls = Stalls(timeout_of(url))
        kind = SQLite if url.drivername == "sqlite" else PostgreSQL
        self.backend = kind(url, read_only, self.stalls)
        self._work, self._renewals = Lane(self.backend.connections), Lane(_RENEWERS)
        self._ration = Ration()
        self.writes = self._work.threads.writes
        self._name = shown(url)
        self._read_only = read_only
        self._ready = False
        self._preparing = Lock()
        _open.add(self)

    def submit(self, work: Callable[[Connection], _T], mode: Mode) -> Future[_T]:
        job = functools.partial(self.transact, work, mode, monotonic())
        return self._lane(mode).threads.submit(job, writes=mode not in READING)

    def _lane(self, mode: Mode) -> Lane:
        return self._renewals if mode == "renew" else self._work

    def transact(self, work: Callable[[Connection], _T], mode: Mode, asked: float = 0) -> _T:
        """Run `work` in one transaction. `asked` is when it was submitted, if it was."""
        asked, slots = asked or monotonic(), self._lane(mode).slots
        slots.get()
        try:
            if not self._ready or self.backend.file_replaced():
                with self._preparing:
                    if not self._attempt(asked, lambda: self._prepare(create=mode != "read")):
                        return self._attempt(asked, lambda: self._read_absent(work))
            with nullcontext() if mode in READING else self.backend.writing:
                result = self._commit(asked, work, mode)
            if mode == "erase" and result:
                self._attempt(asked, lambda: self._on_driver(self.backend.scrub))
            elif mode == "retract" and result:
                self._empty_log()
            elif mode not in READING:
                self.clean_log()
            return result
        finally:
            slots.put(None)

    def clean_log(self) -> None:
        """Empty SQLite's log, if a reader kept an earlier deletion from doing so."""
        if self.backend.log_is_unclean:
            self._empty_log()

    def _empty_log(self) -> None:
        with suppress(StoreError):  # The caller would repeat what has been committed.
            self._attempt(monotonic(), lambda: self._on_driver(self.backend.empty_log))

    def check_queued(self, asked: float) -> None:
        """Fail work that queued behind a timeout, instead of letting it wait as long again."""
        if message := self.stalls.timeout_since(asked):
            raise StoreError(message, retryable=True)

    def _commit(self, asked: float, work: Callable[[Connection], _T], mode: Mode) -> _T:
        tries = _Tries()
        try:
            return self._attempt(asked, lambda: self._run(work, mode, tries))
        except StoreError as error:
            error.unconfirmed = error.retryable and tries.lost_a_commit
            raise

    def _attempt(self, asked: float, step: Callable[[], _T]) -> _T:
        self.check_queued(asked)
        try:
            return step()
        except self._database_errors as error:
            inner = getattr(error, "orig", None) or error
            cause, timed_out = self.backend.explain(inner), self.backend.is_timeout(inner)
            outage = self.backend.is_outage(inner)
        except SQLAlchemyError as error:
            cause, timed_out, outage = type(error).__name__, False, False
        except OSError as error:
            cause = error.strerror or type(error).__name__
            timed_out = isinstance(error, TimeoutError)
            outage = isinstance(error, ConnectionError) or error.errno in _DISK_FAULTS
        except StoreError as error:
            cause, timed_out, outage = str(error), False, error.retryable
        # Raised out here, so that it keeps no hold of an exception that quotes the statement.
        message = f"can't use the store {self._name}: {cause}"
        if timed_out:
            self.stalls.timed_out(message)
        raise StoreError(message, retryable=timed_out or outage)

    def _run(self, work: Callable[[Connection], _T], mode: Mode, tries: _Tries | None = None) -> _T:
        tries, committing = tries or _Tries(), False
        tries.made += 1
        try:
            with self._connection(mode) as connection, connection.begin():
                self.backend.begin(connection.connection.dbapi_connection, mode)
                result, committing = work(connection), mode not in READING
        except DBAPIError as error:
            tries.lost_a_commit |= committing and error.connection_invalidated
            lost = error.connection_invalidated and not self.backend.is_timeout(error.orig or error)
            if lost and mode == "save" and tries.made < _SAVE_TRIES:
                return self._run(work, mode, tries)
            raise
        if mode not in READING and mode != "renew":  # A renewal doesn't show that the queue moves.
            self.stalls.wrote()
        return result

    @contextmanager
    def _connection(self, mode: Mode) -> Iterator[Connection]:
        rank = -inf if mode == "renew" else monotonic()  # Renewals, then in order of arrival.
        with ExitStack() as stack:
            yield outwait(
                self.stalls.timeout_s,
                lambda: stack.enter_context(self._ration.connect(self._engine, rank)),
                restarts=mode == "save",
            )

    def _patiently(self, step: Callable[[], _T]) -> _T:
        return outwait(self.stalls.timeout_s, step)

    def _on_driver(self, how: Callable[[Any], object]) -> None:
        with self._connection("write") as connection:
            how(connection.connection.dbapi_connection)

    def _prepare(self, create: bool) -> bool:
        """Bring the tables up to date. Return False if there are none, and none are to be made."""
        if self._closer is None:
            self._engine = self._patiently(self.backend.make_engine)
            self._database_errors = StatementError, self._engine.dialect.loaded_dbapi.Error
            self._closer = weakref.finalize(self, self._engine.dispose)
            self._closer.atexit = False  # That would come before the exit's last writes.
        if self.backend.file_replaced():
            self._ready = False
            self._engine.dispose()
        if self._ready:
            return True
        if not self.backend.exists():
            if not create:
                return False
            self._patiently(self.backend.create)
        self._patiently(migrations.latest)
        version = self._run(migrations.version_of, "read")
        if self._read_only:
            migrations.check_readable(version)
        elif version is None and not create:
            return False
        else:
            self._patiently(lambda: self._on_driver(self.backend.configure))
            if version != migrations.latest():
                self._patiently(lambda: self._run(self._migrate, "write"))
                self._empty_log()  # It has a copy of all that was rewritten.
        self._ready = True
        return True

    def _read_absent(self, work: Callable[[Connection], _T]) -> _T:
        """Read a store that has no tables yet as if they were there, and empty."""
        with suppress(StatementError), self._empty.connect() as connection:
            return work(connection)
        return self._run(work, "read")  # It wants something other than our tables.

    @functools.cached_property
    def _empty(self) -> Engine:
        shared = {"check_same_thread": False}  # Used only under `_preparing`.
        engine = create_engine("sqlite://", poolclass=StaticPool, connect_args=shared)
        weakref.finalize(self, engine.dispose)
        with engine.begin() as connection:
            migrations.upgrade(connection)
        return engine

    def _migrate(self, connection: Connection) -> None:
        self.backend.lock_schema(connection)
        migrations.upgrade(connection)

    def close(self) -> None:
        with _pausing:
            self.clean_log()
            self.pause()
            self.unpause()

    def pause(self) -> None:
        """Wait for the transactions under way, admit no more, and close every connection."""
        for lane in self._work, self._renewals:
            lane.pause(self.stalls.timeout_s)
        if self._closer is not None:
            self._engine.dispose()
        self._ready = False

    def unpause(self) -> None:
        for lane in self._renewals, self._work:
            lane.unpause()


def finish_writes() -> None:
    """Wait for the queued writes, except those of a database that has stalled."""
    wait_for(lambda: not any(each.writes and each.stalls.patience_s() for each in list(_open)))


def _finish_and_disconnect() -> None:
    finish_writes()
    for each in list(_open):
        if each._closer is not None:
            each.clean_log()
            each._engine.dispose()


database = functools.lru_cache(maxsize=64)(Database)
_open: "weakref.WeakSet[Database]" = weakref.WeakSet()
_pausing = Lock()
after_exit_hooks(_finish_and_disconnect)
on_drain(lambda: not any(each.writes for each in list(_open)))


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


def _after_fork_in_child() -> None:
    for each in list(_open):
        if each._closer is not None:
            each._closer.detach()
    leave_to_parent(_open)
    _open.clear()
    database.cache_clear()
    _pausing.release()


around_fork(_before_fork, _after_fork_in_parent, _after_fork_in_child)
