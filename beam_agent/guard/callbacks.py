"""The time that a run spends in its caller's own functions, which is no overhead of ours."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from time import monotonic_ns

from .limits import MS
from .steps import ModelStep, Step, ToolStep, WaitStep, covered


class Callbacks:
    """Notes when hooks, verifiers and the like begin and end. Several may be under way at once."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns = started_ns
        self._changes: list[tuple[int, int]] = []

    def inside(self) -> AbstractContextManager[None]:
        return _Change(self._changes, 1)

    def proceeding(self) -> AbstractContextManager[None]:
        """Leave a hook for the block, which is the work that it stands in front of."""
        return _Change(self._changes, -1)

    def stretches(self) -> Iterator[tuple[int, int]]:
        """Yield each time so far with a callback under way, on the `monotonic_ns` clock."""
        under_way = 0
        for (start, change), (end, _) in pairwise([*self._changes, (monotonic_ns(), 0)]):
            under_way += change
            if under_way > 0:
                yield start, end

    def time_ms(self, trace: Iterable[Step]) -> float:
        """Return the time so far with a callback under way, and no step that counts it already."""
        if not self._changes:
            return 0.0
        timed = (step for step in trace if isinstance(step, ModelStep | ToolStep | WaitStep))
        steps = sorted((step.started_ms, step.started_ms + step.duration_ms) for step in timed)
        zero = self._started_ns
        own = [((start - zero) / MS, (end - zero) / MS) for start, end in self.stretches()]
        return covered(sorted(steps + own)) - covered(steps)


@dataclass(slots=True)
class _Change:
    """Changes the number of callbacks under way for the length of a block."""

    changes: list[tuple[int, int]]
    by: int

    def __enter__(self) -> None:
        self.changes.append((monotonic_ns(), self.by))

    def __exit__(self, *error: object) -> None:
        self.changes.append((monotonic_ns(), -self.by))
