"""The handle that features keep."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future
from hashlib import sha256
from typing import Any, TypeAlias, TypeVar

from sqlalchemy import Connection, make_url

from .._runtime.tasks import result_of
from . import urls
from .database import Database, database

_T = TypeVar("_T")
StoreLike: TypeAlias = "Store | str | os.PathLike[str]"
"""A `Store`, an SQLite path, or an SQLite or PostgreSQL URL."""


class Store:
    """An SQLite file or a PostgreSQL database. It holds only its URL, so it pickles and forks.

    The first write creates the tables, and until then reads find them empty. Any first transaction
    migrates them, unless the store is `read_only`.
    `work` gets a connection inside a transaction, which commits if it returns and rolls back if
    it raises. Whatever goes wrong in the database is a `StoreError`, after which a write may have
    committed all the same, if the connection was lost just then.
    """

    def __init__(self, url: StoreLike, *, read_only: bool = False) -> None:
        if isinstance(url, Store):
            self._url: str = url._url
        else:
            self._url = urls.parse(url).render_as_string(hide_password=False)
        self._read_only = read_only

    @property
    def has_password(self) -> bool:
        """Say whether the URL holds a secret, which a pickle of this store would carry."""
        return urls.has_password(make_url(self._url))

    @property
    def is_server(self) -> bool:
        """Say whether it can crash, and lose what wasn't `durable`, while this process goes on."""
        return not self._url.startswith("sqlite")

    @property
    def database_id(self) -> str:
        """Return the same id for stores that differ only in how they connect."""
        return sha256(repr(urls.place(make_url(self._url))).encode()).hexdigest()

    @property
    def timeout_s(self) -> float:
        """Seconds that it waits, as for a lock. `?timeout=` on the URL sets it."""
        return self._database.stalls.timeout_s

    def read_sync(self, work: Callable[[Connection], _T]) -> _T:
        """Run `work` on one snapshot of the store, in this thread."""
        return self._database.transact(work, "read")

    def write_sync(self, work: Callable[[Connection], _T], *, durable: bool = True) -> _T:
        """Run `work` and commit, in this thread. Unless `durable`, a power cut may undo it.

        SQLite admits one writer at a time. PostgreSQL admits many, and each statement sees what
        the others have committed: lock a row, or write conditionally, before relying on it.
        """
        return self._database.transact(work, "write" if durable else "unsynced")

    async def read(self, work: Callable[[Connection], _T], *, create: bool = False) -> _T:
        """`read_sync`, in one of the store's threads. With `create`, it makes a missing store."""
        return await asyncio.wrap_future(self._database.submit(work, "open" if create else "read"))

    async def write(
        self,
        work: Callable[[Connection], _T],
        *,
        durable: bool = True,
        undo: Callable[[Connection], object] | None = None,
    ) -> _T:
        """`write_sync`, in one of the store's threads.

        It goes ahead even if the caller is cancelled. Then `undo` follows it, to give back a
        lease, say, that nobody will use.
        """
        job = self.write_soon(work, durable=durable)
        try:
            return await result_of(job)
        except asyncio.CancelledError:
            if undo is not None:
                job.add_done_callback(
                    lambda _: job.exception() or self.write_soon(undo, durable=durable)
                )
            raise

    async def erase(self, work: Callable[[Connection], bool]) -> bool:
        """`write` a deletion. If `work` returns True, clear SQLite's files of what it deleted."""
        return await result_of(self._database.submit(work, "erase"))

    async def retract(self, work: Callable[[Connection], _T]) -> _T:
        """As `erase`, for everyday deletions. It waits for no long read."""
        return await result_of(self._database.submit(work, "retract"))

    def write_soon(self, work: Callable[[Connection], _T], *, durable: bool = True) -> "Future[_T]":
        """Start a `write` from any thread, without waiting for it."""
        return self._database.submit(work, "write" if durable else "unsynced")

    def renew_soon(self, work: Callable[[Connection], _T]) -> "Future[_T]":
        """`write_soon`, for renewing leases. It isn't durable, and queues behind no other work."""
        return self._database.submit(work, "renew")

    def save_soon(self, work: Callable[[Connection], _T]) -> "Future[_T]":
        """`write_soon`, for data that would be lost for good. It waits out a server's restart.

        If the connection is lost, `work` runs again, even though it may have committed.
        """
        return self._database.submit(work, "save")

    def check_queued(self, since: float) -> None:
        """Raise if the store has timed out since that `monotonic` time, so waits don't add up."""
        self._database.check_queued(since)

    def patience_s(self) -> float:
        """Return the most that a flush should wait: little, if the store has already stalled."""
        return self._database.stalls.patience_s()

    def close(self) -> None:
        """Close this process's connections, once they are idle. A later use opens them again."""
        self._database.close()

    @property
    def _database(self) -> Database:
        return database(self._url, self._read_only)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Store) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self._url)

    def __str__(self) -> str:
        return urls.shown(make_url(self._url))

    def __repr__(self) -> str:
        return f"Store({str(self)!r})"
