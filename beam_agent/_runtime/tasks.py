"""Waking a task from any thread, and letting go of one that won't end."""

import asyncio

_WIND_DOWN_SECONDS = 0.01


def wake(waiter: "asyncio.Future[None]") -> bool:
    """Resolve `waiter`, unless it is cancelled first. Return False if its loop has closed."""
    try:
        waiter.get_loop().call_soon_threadsafe(_resolve, waiter)
    except RuntimeError:
        return False
    return True


def _resolve(waiter: "asyncio.Future[None]") -> None:
    if not waiter.done():
        waiter.set_result(None)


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
