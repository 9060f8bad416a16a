"""Waiting for work that goes on in the background, before a service stops."""

import asyncio
from collections.abc import Callable
from time import monotonic

from .._checks import check_number

_POLL_SECONDS = 0.005
_checks: list[Callable[[], bool]] = []


def on_drain(is_done: Callable[[], bool]) -> None:
    """Have `drain` wait until `is_done()`, which may hurry its work along but must not block."""
    _checks.append(is_done)


async def drain(timeout_s: float = 5) -> bool:
    """Wait for sessions' saves, budgets' settlements and handlers' queues.

    Return False if some were still outstanding after `timeout_s`. Nothing is closed or dropped.
    """
    check_number("timeout_s", timeout_s)
    deadline = monotonic() + timeout_s
    await asyncio.sleep(0)  # A task that has just been cancelled first has to hear of it.
    while [is_done() for is_done in _checks].count(False):
        if monotonic() >= deadline:
            return False
        await asyncio.sleep(_POLL_SECONDS)
    return True
