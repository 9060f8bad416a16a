"""The configuration of a pipeline, and the walk through its phases."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import groupby
from time import monotonic_ns
from types import MappingProxyType
from typing import Any, NamedTuple

from .. import events
from .._runtime.bridge import run_sync
from ..guard.failures import Failure
from ..guard.ledger import Ledger
from ..guard.limits import MS
from ..guard.spans import Fields, Span
from .faults import call, call_unchecked, objection
from .results import PipelineResult, StageResult
from .stage_run import StageRun
from .stages import Context, Phase, Stage, check_members, check_part


class _Leg(NamedTuple):
    """A phase, and the labels of each of its stages. A stretch of bare stages is a phase too."""

    phase: Phase
    labels: list[Fields]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Stages in sequence, bare or in phases. Immutable: tasks and threads may share one.

    `gate(result)` has the last word on a pipeline that reached its end: it returns True, False or
    `Rejected("why")`.
    """

    name: str
    stages: Sequence[Stage | Phase]
    _: KW_ONLY
    gate: Callable[[PipelineResult], Any] | None = None
    max_total_tokens: int | None = None

    _legs: list[_Leg] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        check_part(self, "gate")
        object.__setattr__(self, "stages", check_members(self, Stage, Phase))
        legs: list[_Leg] = []
        members: Any
        for named, members in groupby(self.stages, lambda member: isinstance(member, Phase)):
            for phase in members if named else [Phase(self.name, list(members))]:
                place = {"pipeline": self.name, "phase": phase.name if named else None}
                legs.append(_Leg(phase, [{**place, "stage": each.name} for each in phase.stages]))
        _check_distinct("stage", [stage.name for leg in legs for stage in leg.phase.stages])
        _check_distinct("phase", [each.name for each in self.stages if isinstance(each, Phase)])
        object.__setattr__(self, "_legs", legs)

    async def run(
        self, input: Any = None, *, state: Mapping[str, Any] | None = None, deps: Any = None
    ) -> PipelineResult:
        """Run the stages. A failure is returned, with the stages so far; only cancellation raises.

        The stages share a copy of `state`. `deps` goes to functions, and to agents' tools.
        """
        walk = _Walk(self, input, dict(state or {}), deps)
        result = await walk.span.guard(walk.run, None)
        walk.span.stop(_report, result)
        return result

    def run_sync(self, input: Any = None, **options: Any) -> PipelineResult:
        """`run`, for synchronous code. It works inside a running event loop too."""
        return run_sync(partial(self.run, input, **options))


class _Walk:
    """One run of a pipeline. If it is cut short, its span closes the open stage's."""

    def __init__(self, pipeline: Pipeline, input: Any, state: dict[str, Any], deps: Any) -> None:
        self._pipeline = pipeline
        self._output = input
        self._state = state
        self._results: dict[str, StageResult] = {}
        self._shared = MappingProxyType(self._results), state, deps
        parent = Span.enclosing()
        ledger = Ledger(parent.ledger if parent else None, max_tokens=pipeline.max_total_tokens)
        self.span = Span.isolated(events.PIPELINE, parent, ledger, {"pipeline": pipeline.name})

    async def run(self) -> PipelineResult:
        output, gate = None, self._pipeline.gate
        try:
            for leg in self._pipeline._legs:
                await self._phase(leg)
            output = self._output
            if gate is not None:
                candidate = self._result(output)
                if why := await objection(self.span, gate, candidate, "gate_failed", "the gate"):
                    raise Failure("gate_failed", why)
        except Failure as failure:
            result = self._result(output)
            result.error_type, result.error = failure.error_type, failure.reason
            result.traceback = failure.traceback
            return result
        return self._result(output)

    async def _phase(self, leg: _Leg) -> None:
        phase = leg.phase
        if phase.on_enter is not None:
            what = f"on_enter of {phase.name!r}"
            await call_unchecked(self.span, phase.on_enter, self._context(), "hook_failed", what)
        try:
            self.span.check_live()  # In here, since an on_enter that returned is owed on_exit.
            await self._stages(leg)
        except GeneratorExit:
            raise
        except BaseException:
            with suppress(Failure):  # The first failure is the one to report.
                await self._exit(phase)
            raise
        await self._exit(phase)

    async def _stages(self, leg: _Leg) -> None:
        ledger = Ledger(self.span.ledger, max_tokens=leg.phase.max_total_tokens, part=True)
        for stage, labels in zip(leg.phase.stages, leg.labels, strict=True):
            result = await StageRun(stage, labels, self._context()).run(self.span, ledger)
            self._results[stage.name] = result
            if result.error_type is None:
                self._output = result.output
            elif stage.on_failure == "abort":
                reason = f"the stage {stage.name!r} failed: {result.error}"
                raise Failure("stage_failed", reason, result.traceback)

    async def _exit(self, phase: Phase) -> None:
        if phase.on_exit is None:
            return
        if not self.span.live:
            # The task's own cancellation may still be on its way, and would hit the hook.
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
        what = f"on_exit of {phase.name!r}"
        await call(self.span, phase.on_exit, self._context(), "hook_failed", what)

    def _context(self) -> Context:
        return Context(self._output, *self._shared)

    def _result(self, output: Any) -> PipelineResult:
        return PipelineResult(
            self._pipeline.name,
            output,
            list(self._results.values()),
            self._state,
            self.span.ledger.usage(),
            (monotonic_ns() - self.span.started) / MS,
        )


def _check_distinct(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the {kind} name {name!r} is repeated")


def _report(result: PipelineResult) -> tuple[Fields, Fields]:
    return {}, {"outcome": "ok" if result.ok else "error", "error_type": result.error_type}
