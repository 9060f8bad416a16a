"""Starting a task, waking one from any thread, and letting go of one that won't end."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

_T = TypeVar("_T")
_WIND_DOWN_SECONDS = 0.01


def spawn(work: Coroutine[Any, Any, _T], context: Context | None = None) -> "asyncio.Task[_T]":
    """Start a task on the loop's next turn, and never at once, as an eager task factory would."""
    return asyncio.Task(work, loop=asyncio.get_running_loop(), context=context)


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> bool:
    """Schedule a callback from any thread. Return False if the loop has closed."""
    try:
        if loop is asyncio._get_running_loop():  # It is awake, and needs no write to its socket.
            loop.call_soon(callback, *args)
        else:
            loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        return False
    return True


def wake(waiter: "asyncio.Future[None]") -> bool:
    """Resolve `waiter`, unless it is cancelled first. Return False if its loop has closed."""
    return call_soon(waiter.get_loop(), resolve, waiter)


def resolve(waiter: "asyncio.Future[None]") -> None:
    """Like `wake`, for a caller on the waiter's own loop."""
    if not waiter.done():
        waiter.set_result(None)


async def result_of(job: "Future[_T]") -> _T:
    """Await another thread's work, which goes ahead even if the caller is cancelled."""
    done = asyncio.get_running_loop().create_future()
    job.add_done_callback(lambda _: wake(done))
    await done
    return job.result()


def cancels_this_task(error: BaseException) -> bool:
    """Tell this task's own cancellation from a `CancelledError` that some code let escape."""
    task = isinstance(error, asyncio.CancelledError) and asyncio.current_task()
    return bool(task and task.cancelling())


async def wind_down(tasks: list[asyncio.Task[None]]) -> None:
    """Give cancelled tasks a moment to run their `finally` blocks, and then forget them."""
    for task in tasks:
        # asyncio logs the collection of a stubborn task, and has no public way to turn that off.
        task._log_destroy_pending = False  # type: ignore[attr-defined]
    if not all(task.done() for task in tasks):
        await asyncio.wait(tasks, timeout=_WIND_DOWN_SECONDS)
