"""Checking the answers to a suspended run, and picking it up where it stopped."""

from collections.abc import Mapping
from typing import Any

from ..guard.failures import Rejected
from ..tools.executor import CallError
from ..tools.gate import Answer, PendingCall, is_intact
from ..tools.results import materialized, render
from ..tools.tool import ToolError
from .options import RunOptions
from .run import Run
from .settings import Settings
from .state import RunState
from .transcript import Transcript


def resumed_state(
    agent: Settings, run: Run, answers: Mapping[str, Any], options: RunOptions
) -> RunState:
    """Rebuild a suspended run's state. Raise unless `answers` has one for each pending call."""
    if not isinstance(run, Run) or not run.pending or run.checkpoint is None:
        raise ValueError("only a suspended Run can be resumed")
    if not isinstance(answers, Mapping):
        raise TypeError("answers maps each pending call's id to its answer")
    waiting = [call.id for call in run.pending]
    if unknown := [id for id in answers if id not in waiting]:
        raise ValueError(f"the run isn't waiting for a call {unknown[0]!r}, but for {waiting}")
    if missing := [id for id in waiting if id not in answers]:
        raise ValueError(f"the pending call {missing[0]!r} has no answer")
    context = run.context
    asked = next((each.tool_calls for each in reversed(context) if each.role != "tool"), ())
    calls = {call.id: call for call in asked}
    if altered := [c.id for c in run.pending if c.call_id not in calls or not is_intact(c)]:
        raise ValueError(f"the pending call {altered[0]!r} has been altered since it was made")

    transcript = Transcript(agent._preamble, run.messages, options.earlier_messages)
    transcript.context = [*agent._preamble, *context]
    transcript.compressed = run.compressed is not None
    if run.checkpoint.goal_index is not None:
        transcript.goal = context[run.checkpoint.goal_index]
    state = RunState(agent, options, transcript, run.checkpoint)
    state.calls = [calls[call.call_id] for call in run.pending]
    state.answers = {call.call_id: _answer(call, answers[call.id]) for call in run.pending}
    if not agent._toolsets:
        state.check_approved_tools()
    return state


def _answer(call: PendingCall, value: object) -> Answer:
    if call.waits_for == "approval" and not isinstance(value, bool | Rejected):
        raise TypeError(f"{call.id!r} waits for an approval: answer True, False or Rejected(why)")
    if call.waits_for == "approval" and value is False:
        value = Rejected()
    if isinstance(value, Rejected):
        return Answer(call, CallError.refused(value))
    value = materialized(value)
    if not isinstance(value, ToolError):
        render(value)  # A result with no JSON form is the caller's mistake, and raises now.
    return Answer(call, value)
