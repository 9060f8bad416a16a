"""The configuration of a pipeline, and the walk through its phases."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from time import monotonic_ns
from types import MappingProxyType
from typing import Any

from .. import events
from .._runtime.bridge import run_sync
from ..agent.options import check_option
from ..events import Labels
from ..guard.budget import Budgets, check_budgets
from ..guard.direct import guard_direct_calls
from ..guard.failures import Failure
from ..guard.inheritance import find_sponsor
from ..guard.ledger import Ledger
from ..guard.limits import MS
from ..guard.reports import total_fields
from ..guard.scope import note_inner_work
from ..guard.spans import Fields, Span
from ..telemetry import listening
from .faults import objection, refusal_in
from .phase_hooks import PhaseHooks
from .results import PipelineResult, StageResult, failure_of, record_failure
from .stage_run import StageRun
from .stages import Context, Phase, Stage, check_members, check_part


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Agents and functions that run in sequence. Immutable: tasks and threads may share one.

    No stages, a repeated name or a bad limit raises when it is made.
    """

    name: str
    """Its name on events and metrics."""
    stages: Sequence[Stage | Phase]
    """`Stage`s, and `Phase`s of them, in order."""
    _: KW_ONLY
    gate: Callable[[PipelineResult], Any] | None = None
    """`gate(result)` judges a pipeline that reached its end. It returns True, False or
    `Rejected`.
    """
    max_total_tokens: int | None = None
    """The limit for all the stages together."""

    def __post_init__(self) -> None:
        check_part(self, "gate")
        object.__setattr__(self, "stages", check_members(self, Stage, Phase))
        stages: list[Stage] = []
        for member in self.stages:
            stages += member.stages if isinstance(member, Phase) else [member]
        _check_distinct("stage", [stage.name for stage in stages])
        _check_distinct("phase", [each.name for each in self.stages if isinstance(each, Phase)])

    async def run(
        self,
        input: Any = None,
        *,
        state: Mapping[str, Any] | None = None,
        deps: Any = None,
        budget: Budgets | None = None,
        labels: Labels | None = None,
    ) -> PipelineResult:
        """Run the stages. A failure is returned, with the stages so far; only cancellation raises.

        The stages share a copy of `state`. `deps` goes to functions, and to agents' tools.
        Every run inside spends `budget`, and every event has the `labels`.
        """
        parent, budgets = Span.enclosing(), check_budgets(budget)
        ledger = Ledger(
            parent.ledger if parent else None,
            max_tokens=self.max_total_tokens,
            budgets=budgets,
            labels=check_option("labels", labels),
            sponsor=find_sponsor(parent, budgets),
        )
        if parent:
            note_inner_work(parent, ledger)
        span = Span.isolated(events.PIPELINE, parent, ledger, {"pipeline": self.name})
        if listening(events.PIPELINE.stop.name) or listening(events.PIPELINE.exception.name):
            span.before_end = lambda: total_fields(ledger.billed())
        run = _PipelineRun(self, span, input, dict(state or {}), deps)
        result = await span.guard(run.walk, None)
        span.stop(_report, result)
        return result

    def run_sync(
        self,
        input: Any = None,
        *,
        state: Mapping[str, Any] | None = None,
        deps: Any = None,
        budget: Budgets | None = None,
        labels: Labels | None = None,
    ) -> PipelineResult:
        """`run`, for synchronous code. It works inside a running event loop too."""
        return run_sync(
            partial(self.run, input, state=state, deps=deps, budget=budget, labels=labels)
        )


class _PipelineRun:
    """One run of a pipeline. If it is cut short, its span closes the open stage's."""

    def __init__(
        self, pipeline: Pipeline, span: Span, input: Any, state: dict[str, Any], deps: Any
    ) -> None:
        self._pipeline, self._span = pipeline, span
        self._output = input
        self._state, self._deps = state, deps
        self._results: dict[str, StageResult] = {}

    async def walk(self) -> PipelineResult:
        guard_direct_calls(None)
        output, gate = None, self._pipeline.gate
        try:
            for member in self._pipeline.stages:
                if isinstance(member, Phase):
                    with PhaseHooks(member, self._span, self._context) as hooks:
                        await self._phase(member, hooks)
                else:
                    await self._stage(member, None, self._span.ledger)
            output = self._output
            if gate is not None:
                candidate = self._result(output)
                if why := await objection(self._span, gate, candidate, "gate_failed", "the gate"):
                    raise Failure("gate_failed", why)
        except Failure as failure:
            result = self._result(output)
            record_failure(result, failure)
            return result
        return self._result(output)

    async def _phase(self, phase: Phase, hooks: PhaseHooks) -> None:
        await hooks.enter()
        ledger = Ledger(self._span.ledger, max_tokens=phase.max_total_tokens, part=True)
        try:
            if refusal := refusal_in(self._span, "hook_failed", f"on_enter of {phase.name!r}"):
                raise refusal
            for stage in phase.stages:
                await self._stage(stage, phase.name, ledger)
        except GeneratorExit:
            raise
        except BaseException:
            with suppress(Failure):  # The first failure is the one to report.
                await hooks.leave()
            raise
        await hooks.leave()

    async def _stage(self, stage: Stage, phase: str | None, ledger: Ledger) -> None:
        self._span.check_live()
        metadata = {"pipeline": self._pipeline.name, "phase": phase, "stage": stage.name}
        result = await StageRun(stage, metadata, self._context()).run(self._span, ledger)
        self._results[stage.name] = result
        if result.ok:
            self._output = result.output
        elif stage.on_failure == "abort":
            reason = f"the stage {stage.name!r} failed: {result.error}"
            raise failure_of(result, "stage_failed", reason)

    def _context(self) -> Context:
        return Context(self._output, MappingProxyType(self._results), self._state, self._deps)

    def _result(self, output: Any) -> PipelineResult:
        return PipelineResult(
            self._pipeline.name,
            output,
            list(self._results.values()),
            self._state,
            self._span.ledger.usage(),
            (monotonic_ns() - self._span.started) / MS,
        )


def _check_distinct(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the {kind} name {name!r} is repeated")


def _report(result: PipelineResult) -> tuple[Fields, Fields]:
    return {}, {"outcome": "ok" if result.ok else "error", "error_type": result.error_type}
