"""Keeping a conversation in a store, where a lease makes processes take turns."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache, partial
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from ..agent.run import Run
from ..messages import Message
from ..storage import Store, StoreError, sessions
from ..storage.leases import renewing
from ..storage.schema import check_key
from .conversation import Conversation
from .journal import Journal
from .metrics import SessionMetrics
from .records import catch_up, decode_metrics, encode

LEASE_SECONDS = 10.0
"""How long a dead process keeps others from its session. A live one renews in good time."""

_in_use: "WeakValueDictionary[tuple[Store, str], StoredJournal]" = WeakValueDictionary()


@lru_cache(maxsize=128)
def journal_of(store: Store, id: str) -> "StoredJournal":
    """Return the process's one journal. Recent ones stay, so that reopening reads only the news."""
    return _in_use.setdefault((store, id), StoredJournal(store, id))


class StoredJournal(Journal):
    _lease: sessions.Lease
    _saving = _marking = False
    _stuck: sessions.Lease | None = None

    def __init__(self, store: Store, id: str) -> None:
        super().__init__()
        self._store = store
        self._id = id

    async def refresh(self) -> None:
        known = self.conversation
        found = await self._store.read(lambda db: catch_up(db, known, sessions.head(db, self._id)))
        if self.conversation is known:
            self.conversation = found

    @asynccontextmanager
    async def turn(self, longest_s: float) -> AsyncIterator[Conversation]:
        async with self.turnstile.admit():
            lease = self._lease = sessions.Lease(self._id, LEASE_SECONDS, self._stuck)
            self._saving = self._marking = False
            before = self.conversation = await self._take(lease)
            try:
                with renewing(self._store, lease.renew, lease.seconds, longest_s):
                    yield before
            except (Exception, asyncio.CancelledError):
                await self._release(lease)
                raise
            await self._release(lease)

    async def _release(self, lease: sessions.Lease) -> None:
        if not self._saving:  # A save outlasts cancellation, and releases the lease as it lands.
            try:
                # A mark that nobody saw through may have landed, though no tool has started.
                await self._store.write(partial(lease.release, unmark=self._marking), durable=False)
            except StoreError:
                self._stuck = lease

    async def mark_resuming(self) -> None:
        self._marking = True
        await self._store.write(self._lease.mark_resuming)
        self._marking = False
        await super().mark_resuming()

    async def commit(self, before: Conversation, run: Run, added: list[Message]) -> None:
        after = before.after(run, added)
        try:
            write = partial(self._lease.commit, *encode(after, run, added))
            self._saving = True
            await self._store.write(write)
        except StoreError as error:
            self._saving, error.run = False, run
            raise
        self.conversation = after

    async def delete(self) -> None:
        async with self.turnstile.admit():
            await self._store.write(partial(sessions.delete, self._id))
            self.conversation = Conversation()

    async def _take(self, lease: sessions.Lease) -> Conversation:
        def take(connection: Connection) -> Conversation | None:
            head = lease.take(connection)
            return None if head is None else catch_up(connection, self.conversation, head)

        pause = 0.002
        while not (found := await self._store.write(take, durable=False, undo=lease.release)):
            await asyncio.sleep(random.uniform(0, pause := min(2 * pause, 0.1)))
        return found


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """A stored session, without its messages."""

    id: str
    turns: int
    updated: datetime
    suspended: bool
    metrics: SessionMetrics
    _store: Store = field(repr=False)

    async def delete(self) -> None:
        await journal_of(self._store, self.id).delete()


async def list_sessions(
    store: Store, prefix: str, after: str, limit: int | None
) -> list[SessionInfo]:
    for name, text in ("prefix", prefix), ("after", after):
        if text != "":
            check_key(name, text)

    def describe(connection: Connection) -> list[SessionInfo]:
        return [
            SessionInfo(
                row.id,
                row.turns,
                datetime.fromtimestamp(row.updated_ms / 1000, UTC),
                row.waiting,
                decode_metrics(row.metrics),
                store,
            )
            for row in sessions.listing(connection, prefix, after, limit)
        ]

    return await store.read(describe)
