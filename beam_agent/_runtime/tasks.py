"""Waking a task from any thread."""

import asyncio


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
