"""A semaphore for tasks on any thread and loop."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from threading import RLock
from weakref import WeakSet

from .forks import after_fork
from .tasks import wake


class Slots:
    """Lets up to `limit` holders in at once, first come, first served."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._clear()
        _all.add(self)

    async def take(self, holder: object) -> None:
        """Wait for a slot. The holder has to `give_back`, even if it is cancelled in here."""
        loop = asyncio.get_running_loop()
        with self._lock:
            if len(self._holders) >= self.limit and not self._queue:
                self.pass_over_closed()
            if len(self._holders) < self.limit and not self._queue:
                self._holders[holder] = loop
                return
            turn = self._queue[holder] = loop.create_future()
        await turn

    def give_back(self, holder: object) -> None:
        """Free the holder's slot or its place in the queue, if it still has one."""
        with self._lock:
            self._holders.pop(holder, None)
            self._queue.pop(holder, None)
            while self._queue and len(self._holders) < self.limit:
                waiting, turn = self._queue.popitem(last=False)
                if wake(turn):
                    self._holders[waiting] = turn.get_loop()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        try:
            await self.take(holder := object())
            yield
        finally:
            self.give_back(holder)

    def pass_over_closed(self) -> None:
        """Free the slots of holders that will never do so, since their loops have closed."""
        with self._lock:
            for holder, loop in list(self._holders.items()):
                if loop.is_closed():
                    self.give_back(holder)

    def _clear(self) -> None:
        self._lock = RLock()  # The collector may close a holder's coroutine while it is held.
        self._holders: dict[object, asyncio.AbstractEventLoop] = {}
        self._queue: OrderedDict[object, asyncio.Future[None]] = OrderedDict()


_all: "WeakSet[Slots]" = WeakSet()


@after_fork
def _forget_the_parents_holders() -> None:
    for slots in _all:
        slots._clear()
