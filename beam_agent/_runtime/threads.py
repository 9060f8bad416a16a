"""Blocking functions, run in threads that the caller can walk away from.

A stock executor won't do: its threads are joined at exit, and blocked ones use up its capacity.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

from .forks import after_fork
from .tasks import wake

MAX_ABANDONED = 1000
_IDLE_SECONDS = 5.0
_QUICK_SECONDS = 50e-6
_PATIENCE_SECONDS = 250e-6

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Job:
    __slots__ = ("error", "finished", "result", "running", "seconds", "waiter", "work")

    def __init__(self, work: Callable[[], Any]) -> None:
        self.work = work
        self.running = threading.Lock()
        self.running.acquire()
        self.waiter: asyncio.Future[None] | None = None
        self.finished = False
        self.seconds = 0.0
        self.result: Any = None
        self.error: BaseException | None = None


_idle: list[SimpleQueue[_Job]] = []
_abandoned: set[_Job] = set()
_quick: set[object] = set()
after_fork(_idle.clear)
after_fork(_abandoned.clear)


def abandoned_threads() -> int:
    """Count the threads still inside a call that nobody waits for."""
    return len(_abandoned)


async def in_thread(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `function` in a daemon thread, with the caller's context variables."""
    return await in_thread_as(function, partial(function, *args, **kwargs))


async def in_thread_as(function: object, work: Callable[[], _T]) -> _T:
    """Like `in_thread`, for `work` that takes about as long as `function` does."""
    if len(_abandoned) >= MAX_ABANDONED:
        raise RuntimeError(
            f"{MAX_ABANDONED} abandoned threads are still blocked in earlier sync calls, "
            "so no more are started; give those calls timeouts of their own"
        )
    job = _Job(partial(copy_context().run, work))
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="beam-agent-call", daemon=True).start()
    inbox.put(job)
    # Waking the loop costs more than most tools do, so it waits in place for one that was quick.
    code = getattr(function, "__code__", None)
    if not (code in _quick and job.running.acquire(timeout=_PATIENCE_SECONDS)):
        _quick.discard(code)
        await _until_finished(job)
    if job.seconds < _QUICK_SECONDS and code is not None:
        _quick.add(code)
    else:
        _quick.discard(code)
    if job.error is not None:
        raise job.error
    result: _T = job.result
    return result


async def _until_finished(job: _Job) -> None:
    job.waiter = asyncio.get_running_loop().create_future()
    try:
        if not job.finished:
            await job.waiter
    except asyncio.CancelledError:
        _abandoned.add(job)
        if job.finished:
            _abandoned.discard(job)
        raise


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without blocking the event loop."""
    if is_async(function):
        return await function(*args, **kwargs)
    result = await in_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


def _serve(inbox: SimpleQueue[_Job]) -> None:
    while True:
        try:
            _perform(inbox.get(timeout=_IDLE_SECONDS), inbox)
        except Empty:
            with suppress(ValueError):  # A caller has just claimed this thread.
                _idle.remove(inbox)
                return


def _perform(job: _Job, inbox: SimpleQueue[_Job]) -> None:
    started = perf_counter()
    try:
        if job not in _abandoned:
            job.result = job.work()
    except BaseException as error:
        job.error = error
    job.seconds = perf_counter() - started
    job.finished = True
    _abandoned.discard(job)
    _idle.append(inbox)
    job.running.release()
    if job.waiter is not None:
        wake(job.waiter)
