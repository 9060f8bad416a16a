"""Running one stage: its span, its attempts, and how it ended."""

import math
from time import monotonic_ns
from typing import Any, cast

from .. import events
from ..agent.agent import Agent
from ..agent.loop import execute
from ..agent.reports import usage_fields
from ..agent.run import Run, RunError
from ..agent.state import MS, Failure, RunState
from ..agent.verification import Rejected
from ..events import ErrorType, Termination
from ..guard.ledger import Ledger
from ..guard.spans import Abandoned, Expired, Fields, Span, current
from ..telemetry import listening
from ..tools.tool import render
from ..usage import NANO
from .faults import Fault, blame, call, objection, reason_of
from .relay import Invoke
from .results import Outcome, PipelineResult, StageResult
from .stages import Context, Custom, Function, Stage

_CRASHED = "stage_crashed"
_ENDINGS = Run, Custom, PipelineResult, Rejected
_CAUSES: dict[str, Termination] = {
    ErrorType.MAX_ITERATIONS_REACHED: Termination.MAX_ITERATIONS_REACHED,
    ErrorType.MAX_TOOL_CALLS_REACHED: Termination.MAX_TOOL_CALLS_REACHED,
    ErrorType.MAX_TOTAL_TOKENS_REACHED: Termination.BUDGET_PRESSURE,
    ErrorType.MAX_COST_REACHED: Termination.BUDGET_PRESSURE,
    ErrorType.MAX_CONTEXT_TOKENS_EXCEEDED: Termination.BUDGET_PRESSURE,
    ErrorType.MAX_REPEATS_REACHED: Termination.STALL_DETECTED,
    "custom": Termination.CUSTOM,
}
# Reading a member off its enum is slow before Python 3.12, and these two are on every stage's path.
_SUCCEEDED, _COMPLETED = Outcome.SUCCEEDED, Termination.COMPLETED


class Share(Ledger):
    """A phase's or a stage's part of a pipeline: limits of its own, under the pipeline's id."""

    __slots__ = ()

    def ids(self) -> dict[str, Any]:
        return cast(Ledger, self.parent).ids()


class StageRun:
    __slots__ = ("_agent_state", "_context", "_invoke", "_labels", "_result", "_span", "_stage")
    _span: Span

    def __init__(self, stage: Stage, labels: Fields, context: Context, invoke: Invoke) -> None:
        self._stage = stage
        self._labels = labels
        self._context = context
        self._invoke = invoke
        self._agent_state: RunState | None = None
        self._result = StageResult(stage.name, labels["phase"], _SUCCEEDED, _COMPLETED)

    async def run(self, pipeline: Span, phase: Ledger) -> StageResult:
        """Return the stage's result, whatever it does. Only cancellation raises."""
        stage, result, fault = self._stage, self._result, None
        if stage.skip_if is not None:
            try:
                if await self._skips(pipeline, stage.skip_if):
                    return result
            except Fault as caught:
                fault = caught
        timeout = stage.timeout_s
        deadline = math.inf if timeout is None else monotonic_ns() + timeout * NANO
        ledger = Share(phase, None, deadline, stage.max_total_tokens)
        open_span = Span if timeout is None else Span.isolated
        span = self._span = open_span(events.STAGE, pipeline, ledger, self._labels)
        if listening(events.STAGE_USAGE.name):
            span.before_end = self._emit_usage
        if fault is None and timeout is not None:
            fault = await self._within(timeout)
        elif fault is None:
            token = current.set(span)
            fault = await self._attempts()
            current.reset(token)
        if fault is not None:
            span.abandon_children()
            result.outcome = Outcome.FAILED
            result.termination_cause = _CAUSES.get(fault.error_type, Termination.FAILED)
            result.error_type, result.error = fault.error_type, fault.reason
            result.traceback = fault.traceback
        if ledger.runs_inside:  # It left a run going, so the pipeline's total is open too.
            pipeline.ledger.runs_inside.add(ledger)
        if ledger.usages or ledger.runs_inside:
            result.usage = ledger.usage()
        result.duration_ms = (monotonic_ns() - span.started) / MS
        span.stop(_report, result)
        return result

    async def _skips(self, pipeline: Span, skip_if: Function) -> bool:
        verdict = await call(pipeline, skip_if, self._context, _CRASHED, "skip_if")
        try:
            if not verdict:
                return False
        except Exception as error:  # An array, say, has no truth.
            raise blame(pipeline, error, _CRASHED, "skip_if") from None
        result = self._result
        result.outcome, result.termination_cause = Outcome.SKIPPED, Termination.SKIPPED
        result.output = self._context.input
        pipeline.point(events.STAGE_SKIPPED, {}, self._labels)
        return True

    async def _within(self, seconds: float) -> Fault | None:
        try:
            return await self._span.guard(self._attempts, seconds)
        except Expired:
            reason = f"the stage timed out after {seconds:g} s"
        if (state := self._agent_state) is not None:  # Keep what the run had gathered.
            state.close_calls(ErrorType.EXECUTION_TIMEOUT)
            run = state.to_run(Failure(ErrorType.EXECUTION_TIMEOUT, reason))
            self._result.runs = (*self._result.runs, run)
        return Fault("stage_timeout", reason)

    async def _attempts(self) -> Fault | None:
        stage, context, result, span = self._stage, self._context, self._result, self._span
        work, invoke, earlier = stage.work, self._invoke, None
        try:
            while True:
                result.attempts = context.attempt
                if isinstance(work, Agent):
                    earlier = await self._begin(work, earlier)
                    output = await self._execute(earlier)
                else:
                    try:
                        output = await (work(context) if stage._is_async else invoke(work, context))
                    except RunError as error:
                        output = error.run
                    except BaseException as error:
                        raise blame(span, error, _CRASHED, "the function") from None
                if not span.live:
                    raise Abandoned
                if isinstance(output, _ENDINGS):
                    self._unwrap(output)
                else:
                    result.output, result.reason = output, None
                    result.termination_cause = _COMPLETED
                if stage.validate is None or await self._accepted(stage.validate):
                    return None
        except Fault as fault:
            return fault.with_traceback(None)

    async def _accepted(self, validate: Function) -> bool:
        context = self._context
        why = await objection(self._span, validate, self._result.output, _CRASHED, "the validator")
        if why is None:
            return True
        if context.attempt >= self._stage.max_attempts:
            raise Fault("validation_failed", why)
        context.attempt, context.feedback = context.attempt + 1, why
        return False

    async def _begin(self, agent: Agent, earlier: RunState | None) -> RunState:
        context = self._context
        if earlier is None:
            state = agent._begin(await self._goal(), None, context.deps)
        else:
            retry = f"That answer was not accepted: {context.feedback}\nAnswer again."
            state = agent._begin(retry, self._result.runs[-1].context, context.deps)
            state.goal = earlier.goal  # So that compression keeps the task, not the complaint.
        state.can_suspend = False
        return state

    async def _goal(self) -> str:
        goal = self._context.input
        if self._stage.goal is not None:
            goal = await call(self._span, self._stage.goal, self._context, _CRASHED, "goal")
        if goal is None:
            raise Fault(
                _CRASHED, "the agent has no goal: its input, or what goal returned, is None"
            )
        try:
            return render(goal)[0]
        except Exception as error:
            raise blame(self._span, error, _CRASHED, "making JSON of the agent's goal") from None

    async def _execute(self, state: RunState) -> Run:
        self._agent_state = state
        run = await execute(state)
        self._agent_state = None
        return run

    def _unwrap(self, ending: Run | Custom | PipelineResult | Rejected) -> None:
        result = self._result
        if isinstance(ending, Rejected):
            raise Fault("validation_failed", reason_of(ending, "the function"))
        if isinstance(ending, PipelineResult):
            if not ending.ok:
                raise _inner_fault(ending)
            result.output, result.reason, result.termination_cause = ending.output, None, _COMPLETED
            return
        if isinstance(ending, Custom):
            result.output, result.reason = ending.output, ending.reason
            result.termination_cause = Termination.CUSTOM
            if ending.failed:
                raise Fault("custom", ending.reason)
            return
        result.runs = (*result.runs, ending)
        if not ending.ok:
            reason = ending.error or "the run suspended, which a stage can't"
            raise Fault(ending.error_type or ErrorType.CANNOT_SUSPEND, reason, ending.traceback)
        work = self._stage.work
        typed = work._output is not None if isinstance(work, Agent) else ending.output is not None
        result.output, result.reason = ending.output if typed else ending.answer, None
        result.termination_cause = Termination.NATURAL_COMPLETION

    def _emit_usage(self) -> None:
        usage = usage_fields(self._span.ledger.billed())
        self._span.point(events.STAGE_USAGE, usage, self._labels)


def _inner_fault(inner: PipelineResult) -> Fault:
    """Fail as the part of a nested pipeline did, so that a spent budget still shows as one."""
    error_type = "validation_failed" if inner.error_type == "gate_failed" else _CRASHED
    if inner.error_type == "stage_failed":
        error_type = inner.stages[-1].error_type or _CRASHED
    return Fault(error_type, f"in the pipeline {inner.name!r}, {inner.error}", inner.traceback)


def _report(result: StageResult) -> tuple[Fields, Fields]:
    return {"attempts": result.attempts}, {
        "outcome": "ok" if result.ok else "error",
        "termination_cause": result.termination_cause,
        "error_type": result.error_type,
    }
