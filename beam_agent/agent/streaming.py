"""A run's text and steps, as they come."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeAlias

from .._generics import Output
from .._runtime.tasks import resolve, spawn
from ..guard.scope import Listener
from ..guard.steps import ModelStep, Step
from ..messages import ToolCall
from .partials import PartialOutput, Partials
from .run import Run


@dataclass(slots=True)
class TextDelta:
    """The next piece of the reply that the model is writing."""

    text: str
    """The new text alone, to append to what came before."""


@dataclass(slots=True)
class Reset:
    """Discard the text that came since the last step: it failed, or a hook has replaced it."""


@dataclass(slots=True)
class ToolStarted:
    """A tool has begun to run. A `ToolStep` for the call with that id follows."""

    call: ToolCall
    """The call that is being run."""


StreamItem: TypeAlias = TextDelta | PartialOutput[Output] | Reset | ToolStarted | Step | Run[Output]
"""What `Agent.stream` yields. The `Run` comes last."""


class Buffer:
    """A `Listener` that keeps the text it has passed on in line with each step's own."""

    partials: Partials | None = None

    def __init__(self) -> None:
        self.items: deque[StreamItem] = deque()
        self.waiter: asyncio.Future[None] | None = None
        self._pieces: list[str] = []

    def wake(self) -> None:
        if self.waiter is not None:
            resolve(self.waiter)

    def on_delta(self, text: str) -> None:
        self._pieces.append(text)
        self.items.append(TextDelta(text))
        if self.partials and (partial := self.partials.add(text)):
            self.items.append(partial)
        self.wake()

    def on_tool_start(self, call: ToolCall) -> None:
        self.items.append(ToolStarted(call))
        self.wake()

    def on_step(self, step: Step) -> None:
        if isinstance(step, ModelStep):
            sent, kept = "".join(self._pieces), step.message.content if step.message else ""
            self._pieces.clear()
            if not kept.startswith(sent):
                self.items.append(Reset())
                sent = ""
            if rest := kept[len(sent) :]:
                self.items.append(TextDelta(rest))
            if self.partials and (partial := self.partials.finish(kept, is_reset=not sent)):
                self.items.append(partial)
        self.items.append(step)
        self.wake()


async def stream(
    start: Callable[[Listener], Coroutine[Any, Any, Run]],
) -> AsyncGenerator[StreamItem, None]:
    """Yield what `start(listener)` tells its listener, and then its `Run`."""
    buffer = Buffer()
    task = spawn(start(buffer))
    task.add_done_callback(lambda _: buffer.wake())
    try:
        while buffer.items or not task.done():
            if buffer.items:
                yield buffer.items.popleft()
            else:
                buffer.waiter = task.get_loop().create_future()
                await buffer.waiter
        yield task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task])
