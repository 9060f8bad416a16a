"""The keys of one bundle: each takes its inputs in order, while their activations overlap."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..overlap import Jobs
from .activation import Activation, Behaviour
from .config import AgentConfig
from .machine import Effects, step
from .state import Ending, Input, KeyState

MAX_BACKLOG = 10_000
"""Inputs that may wait behind running activations before the bundle stops taking more."""


@dataclass(slots=True, eq=False)
class Lane:
    """One key in one window. Its inputs wait in `inbox` while an activation runs."""

    key: Any
    window: Any
    state: KeyState
    inbox: deque[Input] = field(default_factory=deque)


Moves = Iterator[tuple[Lane, Effects]]


class Lanes:
    def __init__(self, behaviour: Behaviour, config: AgentConfig) -> None:
        self._behaviour = behaviour
        self._config = config
        self._jobs: Jobs[Lane, Ending] = Jobs()
        self._backlog = 0
        self._key_locks: dict[Any, asyncio.Lock] = defaultdict(asyncio.Lock)

    def offer(self, lane: Lane, input: Input) -> Moves:
        """Take an input, and commit whatever has ended. Block only when at a limit."""
        lane.inbox.append(input)
        self._backlog += 1
        yield from self._advance(lane)
        yield from self._collect(self._config.concurrency - 1)
        while self._backlog > MAX_BACKLOG:
            yield from self._commit(*self._jobs.next())

    def finish(self) -> Moves:
        return self._collect(0)

    def cancel(self) -> None:
        self._jobs.cancel()

    def _collect(self, leaving: int) -> Moves:
        for lane, ending in self._jobs.ended(leaving):
            yield from self._commit(lane, ending)

    def _commit(self, lane: Lane, ending: Ending) -> Moves:
        yield self._apply(lane, ending)
        yield from self._advance(lane)

    def _advance(self, lane: Lane) -> Moves:
        while lane.inbox and not lane.state.running:
            self._backlog -= 1
            yield self._apply(lane, lane.inbox.popleft())

    def _apply(self, lane: Lane, input: Input | Ending) -> tuple[Lane, Effects]:
        lane.state, effects = step(self._config, lane.key, lane.state, input)
        if work := lane.state.running:
            activation = Activation(self._config, lane.state.place, lane.key, work)
            self._jobs.start(lane, partial(self._run, activation))
        return lane, effects

    async def _run(self, activation: Activation) -> Ending:
        if self._config.store is None:
            return await activation.run(self._behaviour)
        async with self._key_locks[activation.key]:  # Its windows share their long-term memory.
            return await activation.run(self._behaviour)
