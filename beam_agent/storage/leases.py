"""Keeping a lease, on a session or an effect, for as long as its holder is at work."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic

from sqlalchemy import Connection

from .._runtime import chores
from .store import Store


@contextmanager
def renewing(
    store: Store, renew: Callable[[Connection], None], lease_s: float, longest_s: float
) -> Iterator[None]:
    """Renew a lease during the block. A process that hangs in it lets go after `longest_s`."""
    loop, renewed = asyncio.get_running_loop(), monotonic()
    until = renewed + longest_s
    write: Future[None] | None = None

    def tend() -> None:
        nonlocal renewed, write
        due = renewed + lease_s / 4 <= (now := monotonic()) < until
        if due and not loop.is_closed() and (write is None or write.done()):
            renewed, write = now, store.write_soon(renew, durable=False)

    chores.add(tend)
    try:
        yield
    finally:
        chores.remove(tend)
