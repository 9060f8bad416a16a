"""Calls that wait for an approval or an outside result, and going on once they have one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..events import ErrorType
from ..guard.steps import ToolStep
from ..messages import ToolCall
from ..tools.tool import Outcome, Tool, ToolError, render
from .run import PendingCall, Run
from .state import Failure, RunState
from .verification import Rejected

if TYPE_CHECKING:
    from .agent import Agent


class Answer(NamedTuple):
    """An `outcome` settles the call. Without one, it is approved and has yet to run."""

    pending: PendingCall
    outcome: Outcome | None


def take_answers(state: RunState) -> None:
    """Record the results that came from outside, before anything can go wrong and lose them."""
    for call in state.calls:
        if state.answers and (outcome := state.answers[call.id].outcome):
            step = ToolStep(state.iteration, call, state.elapsed_ms(), 0.0, *outcome)
            state.outcomes[call.id] = step
            state.tool_calls += 1


def set_aside(state: RunState) -> list[ToolCall]:
    """Return the open calls that can run now. The rest are settled, or become `state.pending`."""
    ready, pending = [], []
    for call in state.calls:
        if call.id in state.outcomes:
            continue
        if waits_for := _waits_for(state.tools.get(call.name), call, approved=bool(state.answers)):
            key = state.idempotency_key(call)
            pending.append(PendingCall(call.id, call.name, str(call.arguments), waits_for, key))
        else:
            ready.append(call)
    if pending and not state.can_suspend:
        reason = f"the tool {pending[0].name!r} has to wait, which a sub-agent or a stage can't do"
        raise Failure(ErrorType.CANNOT_SUSPEND, reason)
    state.pending = tuple(pending)
    return ready


def _waits_for(
    tool: Tool | None, call: ToolCall, approved: bool
) -> Literal["approval", "result"] | None:
    if tool is None or not (tool.side_effect or (tool.needs_approval and not approved)):
        return None
    try:
        tool.signature.parse(call.arguments)
    except ValueError:
        return None  # Nobody is asked about a call that can only go back to the model.
    return "approval" if tool.needs_approval and not approved else "result"


def resumed_state(agent: "Agent", run: Run, answers: Mapping[str, Any]) -> RunState:
    """Rebuild a suspended run's state. Raise unless `answers` has one for each pending call."""
    checked = check_answers(run, answers)
    assert run.checkpoint is not None
    for pending, outcome in checked.values():
        if not (outcome or pending.name in agent._tools or agent._toolsets):
            raise ValueError(f"this agent has no tool {pending.name!r} for the approved call")
    state = RunState(agent, run.messages, run.checkpoint)
    context = run.context
    state.context = [*agent._preamble, *context]
    state.compressed = run.compressed is not None
    if run.checkpoint.goal_index is not None:
        state.goal = context[run.checkpoint.goal_index]
    state.calls = [ToolCall(call.id, call.name, call.arguments) for call in run.pending]
    state.answers = checked
    return state


def check_answers(run: Run, answers: Mapping[str, Any]) -> dict[str, Answer]:
    if not isinstance(run, Run) or not run.pending or run.checkpoint is None:
        raise ValueError("only a suspended Run can be resumed")
    if not isinstance(answers, Mapping):
        raise TypeError("answers maps each pending call's id to its answer")
    waiting = [call.id for call in run.pending]
    if unknown := [id for id in answers if id not in waiting]:
        raise ValueError(f"the run isn't waiting for a call {unknown[0]!r}, but for {waiting}")
    if missing := [id for id in waiting if id not in answers]:
        raise ValueError(f"the pending call {missing[0]!r} has no answer")
    return {call.id: Answer(call, _settle(call, answers[call.id])) for call in run.pending}


def _settle(call: PendingCall, answer: object) -> Outcome | None:
    if call.waits_for == "approval" and isinstance(answer, bool):
        if answer:
            return None
        answer = Rejected()
    if isinstance(answer, Rejected):
        return render(ToolError(f"the call was refused. {answer.reason}".strip()))[0], "refused"
    if call.waits_for == "approval":
        raise TypeError(f"{call.id!r} waits for an approval: answer True, False or Rejected(why)")
    return render(answer)
