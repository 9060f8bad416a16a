"""A run's text and steps, as they come."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any

from ..guard.steps import Step
from .run import Run


@dataclass(slots=True)
class TextDelta:
    """The next piece of the reply that the model is writing."""

    text: str


@dataclass(slots=True)
class Reset:
    """The attempt failed: discard the text that came since the last step."""


StreamItem = TextDelta | Reset | Step | Run


class Deltas:
    """One attempt's `on_delta`."""

    def __init__(self, listener: Callable[[StreamItem], None]) -> None:
        self._listener = listener
        self._first: int | None = None

    def __call__(self, text: str) -> None:
        if text:
            if self._first is None:
                self._first = monotonic_ns()
            self._listener(TextDelta(text))

    def retract(self) -> None:
        if self._first is not None:
            self._listener(Reset())

    def finish(self, text: str) -> int | None:
        """Return when the first delta came. A model that sent none has its text sent whole."""
        if self._first is None and text:
            self._listener(TextDelta(text))
        return self._first


async def stream(
    start: Callable[[Callable[[StreamItem], None]], Awaitable[Run]],
) -> AsyncGenerator[StreamItem, None]:
    """Yield what `start(listener)` tells its listener, and then its `Run`."""
    items: deque[StreamItem] = deque()
    arrived = asyncio.Event()

    def listen(item: Any) -> None:
        if not task.done():
            items.append(item)
            arrived.set()

    task = asyncio.ensure_future(start(listen))
    task.add_done_callback(lambda _: arrived.set())
    try:
        while items or not task.done():
            if items:
                yield items.popleft()
            else:
                arrived.clear()
                await arrived.wait()
        yield task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])
