"""Measures a run or an activation, with every run that starts inside it."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic_ns
from typing import Any, NamedTuple

from ..agent.state import MS, RunState
from ..guard.steps import RejectionStep, Step, ToolStep, WaitStep
from ..models.protocol import Model, ModelError, Reply, Request
from ..usage import Usage, total
from .metrics import Cost


@dataclass(slots=True)
class ModelCall:
    """One attempt, on the `monotonic_ns` clock. `usage` is what it was billed for."""

    model: str
    started: int
    ended: int | None = None
    cache_hit: bool = False
    usage: Usage | None = None
    error_type: str | None = None


class ToolRun(NamedTuple):
    """`name` is None if the model made it up, since it is then content."""

    started: int
    ended: int
    name: str | None
    error_type: str | None


class Meter:
    """Starts the clock. `watch` is a `start_hook`."""

    def __init__(self) -> None:
        self.started = monotonic_ns()
        self.calls: list[ModelCall] = []
        self._runs: dict[int, RunState] = {}

    def include(self, run: RunState) -> None:
        # By trace, which the steps of an activation function share with its own run.
        self._runs[id(run.trace)] = run

    def watch(self, run: RunState) -> None:
        self.include(run)
        run.routes = [r._replace(model=_Timed(r.model, r.name, self.calls)) for r in run.routes]

    def tools(self) -> list[ToolRun]:
        return [
            ToolRun(
                *times, step.call.name if step.call.name in run.tools else None, step.error_type
            )
            for run, step, times in self._steps(ToolStep)
        ]

    def cost(self, ended: int, iterations: int, trace: list[Step]) -> Cost:
        """`iterations` and `trace` are those of the outermost run."""
        calls = [(call.started, call.ended or ended) for call in self.calls if not call.cache_hit]
        tools = [times for _, _, times in self._steps(ToolStep)]
        waits = [times for _, _, times in self._steps(WaitStep)]
        duration = ended - self.started
        return Cost(
            duration / MS,
            max(0, duration - _covered(calls + tools + waits)) / MS,
            [(end - start) / MS for start, end in calls],
            len(tools),
            iterations,
            total(call.usage for call in self.calls if call.usage),
            [step.guardrail for step in trace if isinstance(step, RejectionStep)],
        )

    def _steps(
        self, kind: type[ToolStep | WaitStep]
    ) -> Iterator[tuple[RunState, Any, tuple[int, int]]]:
        for run in list(self._runs.values()):
            for step in run.trace:
                # A call that was answered from outside is in the trace, but took no time here.
                if isinstance(step, kind) and step.duration_ms:
                    start = run.started + round(step.started_ms * MS)
                    yield run, step, (start, start + round(step.duration_ms * MS))


def _covered(intervals: list[tuple[int, int]]) -> int:
    """Overlaps count once: a sub-agent's model calls lie within its tool call."""
    spent = reached = 0
    for start, end in sorted(intervals):
        spent += max(0, end - max(start, reached))
        reached = max(reached, end)
    return spent


class Wrapper:
    """A model that stands in front of another, and has its prices and other attributes."""

    def __init__(self, model: Model, name: str, calls: list[ModelCall]) -> None:
        self.name = name
        self._model = model
        self._calls = calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _Timed(Wrapper):
    async def chat(self, request: Request) -> Reply:
        call = ModelCall(self.name, monotonic_ns(), error_type="exception")
        self._calls.append(call)
        try:
            reply = await self._model.chat(request)
        except ModelError as error:
            call.error_type, call.usage = error.kind.value, error.usage
            raise
        finally:
            call.ended = monotonic_ns()
        if isinstance(reply, Reply) and isinstance(reply.usage, Usage | None):
            call.error_type, call.usage = None, reply.usage
        else:
            call.error_type = "unexpected_result"
        return reply
