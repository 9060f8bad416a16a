"""Blocking functions, run in threads that the caller can walk away from.

A stock executor won't do: its threads are joined at exit, and blocked ones use up its capacity.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from .forks import after_fork
from .tasks import wake

MAX_ABANDONED = 1000
_IDLE_SECONDS = 5.0

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(slots=True, eq=False)
class _Job:
    work: Callable[[], Any]
    waiter: "asyncio.Future[None]"
    finished: bool = False
    result: Any = None
    error: BaseException | None = None


_idle: list[SimpleQueue[_Job]] = []
_abandoned: set[_Job] = set()
after_fork(_idle.clear)
after_fork(_abandoned.clear)


def abandoned_threads() -> int:
    """Count the threads still inside a call that nobody waits for."""
    return len(_abandoned)


async def in_thread(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `function` in a daemon thread, with the caller's context variables."""
    if len(_abandoned) >= MAX_ABANDONED:
        raise RuntimeError(
            f"{MAX_ABANDONED} abandoned threads are still blocked in earlier sync calls, "
            "so no more are started; give those calls timeouts of their own"
        )
    work = partial(copy_context().run, function, *args, **kwargs)
    job = _Job(work, asyncio.get_running_loop().create_future())
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="beam-agent-call", daemon=True).start()
    inbox.put(job)
    try:
        await job.waiter
    except asyncio.CancelledError:
        _abandoned.add(job)
        if job.finished:
            _abandoned.discard(job)
        raise
    if job.error is not None:
        raise job.error
    result: _T = job.result
    return result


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
    try:
        if job not in _abandoned:
            job.result = job.work()
    except BaseException as error:
        job.error = error
    job.finished = True
    _abandoned.discard(job)
    _idle.append(inbox)
    wake(job.waiter)
