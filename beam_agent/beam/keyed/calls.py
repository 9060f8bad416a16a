"""A bundle's calls to the store. If one fails, so does the bundle, whoever caught the error."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from ..._runtime.bridge import run_sync
from ..._runtime.tasks import call_soon, spawn
from ..faults import job_fault

if TYPE_CHECKING:
    from ...storage import Store

_T = TypeVar("_T")
_PAUSE_S, _MOST_PAUSES, _STARTS_BETWEEN_PAUSES = 0.001, 8, 8


class StoreCalls:
    """Makes one bundle's calls to the store, and remembers if any has failed.

    `began` is when the bundle did. `loop` is that of the activations, once one has begun.
    """

    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, store: "Store") -> None:
        self.store, self.began = store, monotonic()
        self.unfinished: set[asyncio.Task[Any]] = set()
        self._error: Exception | None = None
        self._awaited = self._starts = 0

    async def make(self, call: Awaitable[_T]) -> _T:
        """Make a call that an activation waits for."""
        self._awaited += 1
        try:
            return await self._noting_failure(call)
        finally:
            self._awaited -= 1

    def give_way(self) -> None:
        """Now and then, pause the thread that starts activations until the store has answered them.

        A transaction gives up the GIL a dozen times, and a busy thread keeps it for 5 ms each time.
        """
        self._starts += 1
        if not self._starts % _STARTS_BETWEEN_PAUSES:
            run_sync(self._catch_up)

    async def _catch_up(self) -> None:
        """Wait, though not for long, until no activation is waiting for the store."""
        for _ in range(_MOST_PAUSES):
            await asyncio.sleep(_PAUSE_S)
            if not self._awaited:
                return

    def start(self, call: Awaitable[object]) -> None:
        """Make a call that only the end of the bundle has to wait for."""
        if self.loop and self.loop is not asyncio.get_running_loop():  # That one may soon close.
            call_soon(self.loop, self.start, call)
            return
        task = spawn(self._noting_failure(call))
        self.unfinished.add(task)
        task.add_done_callback(self._forget)

    async def finish(self, *calls: Awaitable[object]) -> None:
        """Make these calls too, wait for all, and raise if any has failed."""
        for call in calls:
            self.start(call)
        if self.unfinished:
            await asyncio.wait(self.unfinished)
        self.check()

    def check(self) -> None:
        if self._error is not None:
            raise job_fault(self._error) or self._error

    async def _noting_failure(self, call: Awaitable[_T]) -> _T:
        try:
            return await call
        except Exception as error:
            self._error = error
            raise

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self.unfinished.discard(task)
        if not task.cancelled():
            task.exception()  # `check` raises it, so asyncio needn't log it.


async def warm_up(store: "Store") -> None:
    """Migrate, connect and compile ahead of a worker's first activations, which would all wait."""
    from ...storage import longterm, longterm_records, replays  # Needs the [sql] extra.

    calls = StoreCalls(store)
    await calls.finish(store.write(lambda connection: None))
    query = longterm_records.Query("nobody", "nobody's", ["nothing"], aliases=[""])
    await calls.finish(replays.find(store, ""), store.read(partial(longterm.look_up, [query])))
