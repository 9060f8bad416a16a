"""Keeping a lease, on a session or an effect, for as long as its holder is at work.

A process renews all its leases on a table with one statement, apart from the store's other work.
Otherwise a busy process would lose them while their renewals waited in its own queue.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from time import monotonic
from typing import Any

from sqlalchemy import Connection, Table, select

from .._runtime import chores
from .._runtime.forks import after_fork
from .schema import batches, now_ms
from .store import Store

RENEWALS_PER_LEASE = 10


@dataclass(slots=True, eq=False)
class _Kept:
    id: str
    holder: str
    wanted: Callable[[], bool]
    since: float = field(default_factory=monotonic)


class Renewer:
    """Renews leases in a table that has the columns `id`, `holder` and `held_until_ms`.

    A lease that someone else holds is left alone, so renewals can begin before it is taken.
    """

    def __init__(self, store: Store, table: Table, lease_s: float) -> None:
        self._store, self._table, self._lease_s = store, table, lease_s
        self._kept: set[_Kept] = set()
        self._renewed = 0.0
        self._write: Future[None] | None = None

    @contextmanager
    def during_block(self, id: str, holder: str) -> Iterator[Callable[[float], None]]:
        """Yield a function that says for how many more seconds to renew the lease.

        Any thread may call it. A process that hangs in the block lets go after those seconds.
        """
        loop, until = asyncio.get_running_loop(), 0.0

        def renew_for(seconds: float) -> None:
            nonlocal until
            until = monotonic() + seconds

        kept = _Kept(id, holder, lambda: monotonic() < until and not loop.is_closed())
        try:
            self._keep(kept)
            yield renew_for
        finally:
            self._kept.discard(kept)

    def until_done(self, id: str, holder: str, write: Future[Any]) -> None:
        """Renew the lease while a write that needs it is queued, even if nobody awaits that."""
        self._keep(kept := _Kept(id, holder, lambda: True))
        write.add_done_callback(lambda _: self._kept.discard(kept))

    def _keep(self, kept: _Kept) -> None:
        self._kept.add(kept)
        chores.add(self._tend)

    def _tend(self) -> None:
        if not self._kept:
            chores.remove(self._tend)
            if self._kept:  # Another thread has just added one.
                chores.add(self._tend)
        stale = monotonic() - self._lease_s / RENEWALS_PER_LEASE
        if self._renewed > stale or (self._write and not self._write.done()):
            return
        kept = [each for each in list(self._kept) if each.wanted()]
        if any(each.since <= stale for each in kept):
            self._renewed = monotonic()
            self._write = self._store.renew_soon(partial(self._renew, kept))

    def _renew(self, kept: Sequence[_Kept], connection: Connection) -> None:
        table, until = self._table, now_ms() + round(self._lease_s * 1000)
        for some in batches(kept):
            ours = select(table.c.id).where(
                table.c.id.in_([each.id for each in some]),
                table.c.holder.in_([each.holder for each in some]),
            )
            # A row that is locked waits for the next renewal, so that it holds up no others.
            unlocked = ours.with_for_update(key_share=True, skip_locked=True).correlate(None)
            renewal = table.update().where(table.c.id.in_(unlocked)).values(held_until_ms=until)
            connection.execute(renewal)


renewer = lru_cache(maxsize=64)(Renewer)
after_fork(renewer.cache_clear)
