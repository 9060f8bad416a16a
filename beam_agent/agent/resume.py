"""Checking the answers to a suspended run, and picking it up where it stopped."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from ..guard.allowances import stacked
from ..guard.failures import Rejected
from ..guard.inheritance import inherited_budgets
from ..labels import check_labels
from ..tools.errors import CallError
from ..tools.gate import Answer, PendingCall, Resumption, is_intact, open_call_ids
from ..tools.results import materialized, render_result
from ..tools.tool import ToolError
from .kept_budgets import check_kept
from .options import RunOptions
from .run import Checkpoint, Run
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
    if altered := _altered(run.pending, run.checkpoint, calls):
        raise ValueError(f"the pending call {altered[0]!r} has been altered since it was made")

    transcript = Transcript(run.messages, options.earlier_messages)
    transcript.context = context.copy()
    transcript.compressed = run.compressed is not None
    if run.checkpoint.goal_index is not None:
        transcript.goal = context[run.checkpoint.goal_index]
    state = RunState(agent, _as_before(options, run.checkpoint), transcript, run.checkpoint)
    budgets = stacked(inherited_budgets(state.budgets), agent._budgets + state.budgets)
    check_kept(run.checkpoint.budgets, budgets)
    state.calls = [calls[id] for id in open_call_ids(run.pending)]
    state.delegations = {each.call.call_id: each for each in run.checkpoint.delegations}
    values = {id: materialized(value) for id, value in answers.items()}
    given = {call.call_id: _answer(call, values[call.id]) for call in run.pending}
    for id, delegation in state.delegations.items():
        theirs = {each.id: values[each.id] for each in delegation.pending}
        given[id] = Answer(delegation.call, Resumption(delegation.run, theirs))
    state.answers = given
    if not agent._toolsets:
        state.prepare_answers()
    return state


def _altered(pending: Sequence[PendingCall], saved: Checkpoint, asked: Container[str]) -> list[str]:
    """Return the ids of waits that aren't as they were made, here or in what a sub-agent saved."""
    own = [each.call for each in saved.delegations]
    broken = [c for c in (*pending, *own) if c.call_id not in asked or not is_intact(c)]
    delegated = {each.call_id for each in own}
    shown = {each for each in pending if each.via or each.call_id in delegated}
    inside = {each for delegation in saved.delegations for each in delegation.pending}
    return [each.id for each in (*broken, *(shown ^ inside))]


def _as_before(options: RunOptions, before: Checkpoint) -> RunOptions:
    """Give the run the options that it had, but for those that are given again."""
    if options.model is None and before.model == "":
        raise ValueError(
            "the run had a model object of its own, which can't be saved: pass it again as `model`"
        )
    given = {} if options.labels is None else check_labels(options.labels)
    return options._replace(
        model=before.model if options.model is None else options.model,
        instructions=before.instructions if options.instructions is None else options.instructions,
        guardrails=before.guardrails if options.guardrails is None else options.guardrails,
        labels=dict(before.labels) | given,
    )


def _answer(call: PendingCall, value: object) -> Answer:
    if call.waits_for == "approval" and not isinstance(value, bool | Rejected):
        raise TypeError(f"{call.id!r} waits for an approval: answer True, False or Rejected(why)")
    if call.waits_for == "approval" and value is False:
        value = Rejected()
    if isinstance(value, Rejected):
        return Answer(call, CallError.refused(value))
    if not isinstance(value, ToolError):
        render_result(value)  # A result with no JSON form is the caller's mistake, and raises now.
    return Answer(call, value)
