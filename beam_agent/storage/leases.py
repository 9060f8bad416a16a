"""Keeping a lease, on a session or an effect, for as long as its holder is at work.

A process renews all its leases on a table with one statement, apart from the store's other work.
Otherwise a busy process would lose them while their renewals waited in its own queue.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import inf
from time import monotonic
from typing import Any

from sqlalchemy import Connection, Table, Update, select

from .._runtime import chores
from .._runtime.forks import after_fork
from .schema import batches, now_ms
from .store import Store

_RENEWALS_PER_LEASE = 10


class Schedule:
    """Spaces out a store's renewals of one kind of lease, and keeps one in flight at most."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._renewed = 0.0
        self._write: Future[None] | None = None

    def is_due(self, lease_ms: float, since: float) -> bool:
        """Say whether to renew a lease of this length, which was taken at that `monotonic` time."""
        waited_ms = (monotonic() - max(since, self._renewed)) * 1000
        idle = self._write is None or self._write.done()
        return idle and waited_ms >= lease_ms / _RENEWALS_PER_LEASE

    def start(self, renew: Callable[[Connection], None]) -> None:
        with suppress(RuntimeError):  # No thread could start, so it is still due.
            self._write, self._renewed = self._store.renew_soon(renew), monotonic()


@dataclass(slots=True, eq=False)
class _Kept:
    id: str
    holder: str
    lease_ms: int
    wanted: Callable[[], bool]
    since: float = field(default_factory=monotonic)


class Renewer:
    """Renews leases in a table that has the columns `id`, `holder` and `held_until_ms`.

    A lease that someone else holds is left alone, so renewals can begin before it is taken.
    """

    def __init__(self, store: Store, table: Table) -> None:
        self._table, self._schedule = table, Schedule(store)
        self._kept: set[_Kept] = set()
        self._shortest_ms = inf

    @contextmanager
    def during_block(
        self, id: str, holder: str, lease_ms: int
    ) -> Iterator[Callable[[float], None]]:
        """Yield a function that says for how many more seconds to renew the lease.

        Any thread may call it. A process that hangs in the block lets go after those seconds.
        """
        loop, until = asyncio.get_running_loop(), 0.0

        def renew_for(seconds: float) -> None:
            nonlocal until
            until = monotonic() + seconds

        kept = _Kept(id, holder, lease_ms, lambda: monotonic() < until and not loop.is_closed())
        try:
            self._keep(kept)
            yield renew_for
        finally:
            self._kept.discard(kept)

    def until_done(self, id: str, holder: str, lease_ms: int, write: Future[Any]) -> None:
        """Renew the lease while a write that needs it is queued, even if nobody awaits that."""
        self._keep(kept := _Kept(id, holder, lease_ms, lambda: True))
        write.add_done_callback(lambda _: self._kept.discard(kept))

    def _keep(self, kept: _Kept) -> None:
        self._kept.add(kept)
        self._shortest_ms = min(self._shortest_ms, kept.lease_ms)
        chores.add(self._tend)

    def _tend(self) -> None:
        if not self._kept:
            chores.remove(self._tend)
            if self._kept:  # Another thread has just added one.
                chores.add(self._tend)
        if not self._schedule.is_due(self._shortest_ms, since=0):  # Spares a look at each.
            return
        kept = list(self._kept)
        if any(self._schedule.is_due(each.lease_ms, each.since) and each.wanted() for each in kept):
            self._schedule.start(partial(self._renew, [each for each in kept if each.wanted()]))

    def _renew(self, kept: Sequence[_Kept], connection: Connection) -> None:
        for lease_ms in {each.lease_ms for each in kept}:
            for some in batches([each for each in kept if each.lease_ms == lease_ms]):
                connection.execute(self._renewal(some).values(held_until_ms=now_ms() + lease_ms))

    def _renewal(self, kept: Sequence[_Kept]) -> Update:
        table = self._table
        ours = select(table.c.id).where(
            table.c.id.in_([each.id for each in kept]),
            table.c.holder.in_([each.holder for each in kept]),
        )
        # A row that is locked waits for the next renewal, so that it holds up no others.
        unlocked = ours.with_for_update(key_share=True, skip_locked=True).correlate(None)
        return table.update().where(table.c.id.in_(unlocked))


renewer = lru_cache(maxsize=64)(Renewer)
after_fork(renewer.cache_clear)
