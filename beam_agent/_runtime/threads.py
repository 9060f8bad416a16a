"""Blocking functions, run in threads that the caller can walk away from.

A stock executor won't do: its threads are joined at exit, and blocked ones use up its capacity.
"""

import asyncio
import functools
import inspect
import random
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from .forks import after_fork
from .slots import Slots
from .tasks import wake

MAX_THREADS = 512
MAX_THREADS_EACH = 256
MAX_ABANDONED_EACH = 1000
_IDLE_SECONDS = 5.0
_SHORTAGE_SECONDS = 0.1
_NAME = "beam-agent-call"

_P = ParamSpec("_P")
_T = TypeVar("_T")

# A call may wait for calls of its own, through `run_sync`. Each depth has its own limits, or the
# outer calls could take every thread and wait for ever.
_depth: ContextVar[int] = ContextVar("beam_agent.thread_depth", default=0)
_idle: "list[SimpleQueue[ThreadCall]]" = []
_abandoned: "defaultdict[str, set[ThreadCall]]" = defaultdict(set)
after_fork(_idle.clear)
after_fork(_abandoned.clear)


@functools.cache
def _slots(depth: int, name: str | None) -> Slots:
    return Slots(MAX_THREADS if name is None else MAX_THREADS_EACH)


class ThreadCall:
    """One call of the function `name`. Await `make`, or take its three steps one by one.

    Functions have limits of their own, so one that is slow or stuck leaves threads for the rest.
    """

    def __init__(self, name: str) -> None:
        self._name, self._depth = name, _depth.get()
        self._slots = _slots(self._depth, name), _slots(self._depth, None)
        self._finished = False
        self._result: Any = None
        self._error: BaseException | None = None

    async def make(self, work: Callable[[], _T]) -> _T:
        try:
            await self.queue()
            return await self.run(work)
        finally:
            self.leave()

    async def queue(self) -> None:
        """Wait until this function's limit, and then the limit for all, allow another thread."""
        for slots in self._slots:
            await slots.take(self)

    def leave(self) -> None:
        """Stop counting against the limits, even if the thread is still blocked."""
        for slots in self._slots:
            slots.give_back(self)

    async def run(self, work: Callable[[], _T]) -> _T:
        """Call `work` in a daemon thread, with the caller's context variables."""
        abandoned = _abandoned[self._name]
        if len(abandoned) >= MAX_ABANDONED_EACH:
            raise RuntimeError(
                f"{MAX_ABANDONED_EACH} abandoned threads are still blocked in {self._name}, "
                "so no more are started for it; give what it waits for a timeout of its own"
            )
        (context := copy_context()).run(_depth.set, self._depth + 1)
        self._work: Callable[[], Any] = lambda: context.run(work)
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        while (inbox := _free_thread()) is None:
            await asyncio.sleep(random.uniform(0, _SHORTAGE_SECONDS))
        inbox.put(self)
        try:
            await self._done
        except asyncio.CancelledError:
            abandoned.add(self)
            if self._finished:  # The thread ended meanwhile, and won't take it out again.
                self._discard()
            raise
        self.leave()
        if self._error is not None:
            raise self._error
        result: _T = self._result
        return result

    def _perform(self, inbox: "SimpleQueue[ThreadCall]") -> None:
        abandoned = _abandoned[self._name]
        try:
            if self not in abandoned:
                self._result = self._work()
        except BaseException as error:
            self._error = error
        self._finished = True
        if self in abandoned:
            self._discard()
        _idle.append(inbox)
        wake(self._done)

    def _discard(self) -> None:
        """Forget an abandoned call. Close any coroutine that it returned, or Python would warn."""
        _abandoned[self._name].discard(self)
        if inspect.iscoroutine(self._result):
            self._result.close()


def abandoned_threads() -> int:
    """Count the threads still inside a call that nobody waits for."""
    return sum(map(len, list(_abandoned.values())))


def name_of(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    return f"{getattr(named, '__module__', 'builtins')}.{named.__qualname__}"


async def in_thread(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    return await ThreadCall(name_of(function)).make(partial(function, *args, **kwargs))


def in_background(work: Callable[[], _T]) -> "Future[_T]":
    """Start `work` in a thread. Its future can't be cancelled, since many may be waiting for it.

    If no thread can start, as at exit or at the system's limit, it is done before this returns.
    """
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def perform() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=perform, name="beam-agent-background", daemon=True).start()
    except RuntimeError:
        perform()
    return future


def is_async(function: Callable[..., Any]) -> bool:
    """Say whether `function`, or its `__call__`, is an async function."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking the event loop."""
    if is_async(function):
        return await function(*args, **kwargs)
    result = await in_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def _free_thread() -> "SimpleQueue[ThreadCall] | None":
    """Return None if the system allows no more threads, and one of ours has to come free."""
    with suppress(IndexError):
        return _idle.pop()
    inbox: SimpleQueue[ThreadCall] = SimpleQueue()
    try:
        threading.Thread(target=_serve, args=(inbox,), name=_NAME, daemon=True).start()
    except RuntimeError:
        if any(thread.name == _NAME for thread in threading.enumerate()):
            return None
        raise
    return inbox


def _serve(inbox: "SimpleQueue[ThreadCall]") -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)._perform(inbox)
        except Empty:
            with suppress(ValueError):  # A caller has just claimed this thread.
                _idle.remove(inbox)
                return
