"""A semaphore for tasks on any thread and loop."""

import asyncio
from collections import OrderedDict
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
        with self._lock:
            if len(self._holders) < self.limit and not self._queue:
                self._holders.add(holder)
                return
            turn = self._queue[holder] = asyncio.get_running_loop().create_future()
        await turn

    def give_back(self, holder: object) -> None:
        """Free the holder's slot or its place in the queue, if it still has one."""
        with self._lock:
            self._holders.discard(holder)
            self._queue.pop(holder, None)
            while self._queue and len(self._holders) < self.limit:
                waiting, turn = self._queue.popitem(last=False)
                if wake(turn):
                    self._holders.add(waiting)

    def _clear(self) -> None:
        self._lock = RLock()  # The collector may close a holder's coroutine while it is held.
        self._holders: set[object] = set()
        self._queue: OrderedDict[object, asyncio.Future[None]] = OrderedDict()


_all: "WeakSet[Slots]" = WeakSet()


@after_fork
def _forget_the_parents_holders() -> None:
    for slots in _all:
        slots._clear()
