"""An `Agent` as a key's behaviour. The conversation is the key's working memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._text import clip
from ...agent.compression import exchanges_to_fold, fold, lay_out
from ...agent.effects import ran_or_approved, with_effects
from ...agent.execution import Execution
from ...agent.run import Checkpoint, Run
from ...guard.failures import Rejected
from ...guard.steps import Step, ToolStep
from ...messages import Message, Part, files_in, without_files
from ...tools.gate import PendingCall, open_call_ids
from ...tools.results import render_parts
from ...tools.tool import ToolError
from ..coder import portable
from ..options import ElementOptions
from ..values import from_data, to_data
from ..worker import AgentSource
from .activation import Activation, Behaviour, Complete, Suspend
from .config import Compactor
from .memory import Packed, pack, pickled, unpack
from .records import Answer, Approval

Goal = Callable[[list[Any]], Part | Sequence[Part]]
"""Makes one goal of an activation's events."""

_MESSAGES = "messages"
_NO_RESULT = "Error: no result was recorded, so this call may or may not have run."
_CUT_SHORT = "Error: this call began and never returned, so it may have taken effect."
_UNFINISHED = ("interrupted", "exception", "suspended")


class _Pause(NamedTuple):
    """The rest of a suspended run, whose messages are in working memory."""

    pending: tuple[PendingCall, ...]
    checkpoint: Checkpoint
    goal: Message | None


def join_events(events: list[Any]) -> str | list[Part]:
    goals = list(map(render_parts, events))
    if len(texts := [goal for goal in goals if isinstance(goal, str)]) == len(goals):
        return "\n\n".join(texts)
    return [part for goal in goals for part in ([goal] if isinstance(goal, str) else goal)]


class Conversation(Behaviour):
    """Runs an `Agent` on each activation's events, or resumes its suspended run."""

    auto = "oldest"

    def __init__(self, source: AgentSource, goal: Goal, options: ElementOptions) -> None:
        self._source = source
        self._goal = goal
        self._options = options

    def setup(self) -> None:
        self._agent = self._source()

    async def __call__(self, activation: Activation) -> Complete | Suspend:
        run = await self._prepare(activation).run()
        if run.checkpoint is None:
            activation.memory[_MESSAGES] = to_data(run.raise_for_error().context)
            return Complete(portable(run))
        for call in run.pending:
            kind: Any = "approval" if call.waits_for == "approval" else "tool"
            activation.intend(kind, call.name, call.arguments)
        # With stand-in results, the conversation can go on even if this run never does.
        stand_ins = [Message("tool", _NO_RESULT, (), id) for id in open_call_ids(run.pending)]
        activation.memory[_MESSAGES] = to_data(run.context + stand_ins)
        index = run.checkpoint.goal_index
        goal = None if index is None else _text_of(run.context[index])
        return Suspend(to_data(_Pause(run.pending, run.checkpoint, goal)))

    def salvage(self, activation: Activation) -> Packed | None:
        """Replace the stand-ins of a failed resume with what had become of their calls."""
        if activation.snapshot is None or not activation.traces:
            return None
        pause, messages = from_data(_Pause, activation.snapshot), _messages(activation.memory)
        limits = pause.checkpoint.guardrails or self._agent.guardrails
        answers = _by_id(pause, activation.work.answers)
        outcomes = _outcomes(pause, answers, activation.traces)
        for index in _results_of(messages, pause):
            if step := outcomes.get(messages[index].tool_call_id or ""):
                text = clip(step.result, limits.max_tool_result_chars, whole_words=True)
                messages[index] = replace(
                    messages[index], content=text, files=step.files, layout=step.layout
                )
        return pack({_MESSAGES: to_data(messages)}, activation.work.memory) if outcomes else None

    def shrink(self, packed: Packed, before: Mapping[str, bytes], room: int) -> Packed:
        """Fold the oldest exchanges into a summary, as the agent's own compression would.

        If the newest exchange's own files are too much, and its run has ended, they go too.
        """
        messages = _messages(unpack(packed))
        goal = next((each for each in reversed(messages) if each.role == "user"), None)
        layout = lay_out(messages, goal)
        sizes = [len(pickled("a message", to_data(message))) for message in messages]
        count = exchanges_to_fold(layout, sizes, room // 2)
        files = set(files_in(messages[index] for index in layout.pinned))
        too_large = sum(len(file.data) for file in files) > room and messages[-1].role != "tool"
        if not (count or too_large):
            return packed
        # Half of the room went to the newest exchanges, and the summary takes little of the rest.
        chars = min(self._agent.guardrails.summary_char_limit, room // 16)
        messages = fold(messages, layout, count, chars) if count else messages
        if too_large:
            messages = [without_files(message, files) for message in messages]
        return pack({_MESSAGES: to_data(messages)}, before)

    async def compact(self, compactor: Compactor, memory: dict[str, Any]) -> Any:
        kept = await super().compact(compactor, memory | {_MESSAGES: _messages(memory)})
        return kept | {_MESSAGES: to_data(_messages(kept))} if isinstance(kept, dict) else kept

    def _prepare(self, activation: Activation) -> Execution:
        agent, messages = self._agent, _messages(activation.memory)
        options = activation.choose(self._options, agent)
        limits = options.guardrails or agent.guardrails
        if activation.snapshot is None:
            limits = activation.limited(limits)
            options = options._replace(idempotency_key=activation.id, guardrails=limits)
            return agent.prepare(self._goal(activation.events), messages, options)
        pause = from_data(_Pause, activation.snapshot)
        run, answers = _reopen(messages, pause, activation.work.answers)
        limits = activation.limited(limits, pause.checkpoint.tokens)
        return agent.prepare_resume(run, answers, options._replace(guardrails=limits))


def _outcomes(
    pause: _Pause, answers: Mapping[str, object], traces: Sequence[Sequence[Step]]
) -> dict[str, ToolStep]:
    """Return the steps of the calls that mustn't be made again, by id.

    They are those that returned, and those in which an approved tool began, at whatever depth.
    """
    own, *inner = ([step for step in trace if isinstance(step, ToolStep)] for trace in traces)
    begun = {step.call.name for steps in (own, *inner) for step in steps}
    approved = (c for c in pause.pending if c.waits_for == "approval" and answers[c.id] is True)
    used_a_yes = {call.call_id for call in approved if call.name in begun}
    delegations = {each.call.call_id: each for each in pause.checkpoint.delegations}
    outcomes = {}
    for step in own:
        id, returned = step.call.id, step.error_type not in _UNFINISHED
        if returned or id in used_a_yes:
            result = step.result if returned else _CUT_SHORT
            if step.error_type and id in delegations:
                result = with_effects(result, ran_or_approved(delegations[id].run, answers))
            outcomes[id] = replace(step, result=result)
    return outcomes


def _by_id(pause: _Pause, given: Sequence[Answer]) -> dict[str, object]:
    return {call.id: _verdict(answer) for call, answer in zip(pause.pending, given, strict=True)}


def _reopen(
    messages: list[Message], pause: _Pause, given: Sequence[Answer]
) -> tuple[Run, dict[str, object]]:
    """Rebuild a suspended run, and the answers to resume it with.

    If it has failed to resume before, its exchange moves after any that have come since, and a
    tool that it began then on a yes doesn't run again.
    """
    if not (indexes := _results_of(messages, pause)):
        raise LookupError("the suspended calls have been compacted out of the conversation")
    asked = max(i for i in range(indexes[0]) if messages[i].role != "tool")
    end = next((i for i in range(asked + 1, len(messages)) if messages[i].role != "tool"), None)
    start = _last_index(messages[:asked], pause.goal)
    start, end = asked if start is None else start, len(messages) if end is None else end
    exchange = [messages[i] for i in range(start, end) if i not in indexes]
    history = messages[:start] + messages[end:] + exchange
    recorded = [messages[i] for i in indexes if messages[i].content != _NO_RESULT]
    done = {each.tool_call_id: each.parts if each.files else each.content for each in recorded}
    pending, answers = {}, dict[str, object]()
    for call, answer in zip(pause.pending, map(_verdict, given), strict=True):
        if call.call_id in done and (call.via or (call.waits_for == "approval" and answer is True)):
            name, answer = (*call.via, call.name)[0], done[call.call_id]
            call = PendingCall(call.call_id, name, call.arguments, "result", call.idempotency_key)
        pending[call.id], answers[call.id] = call, answer
    waiting = tuple(each for each in pause.checkpoint.delegations if each.call.call_id not in done)
    goal_index = _last_index(history, pause.goal)
    checkpoint = replace(pause.checkpoint, goal_index=goal_index, delegations=waiting)
    calls = tuple(pending.values())
    return Run("suspended", history=history, pending=calls, checkpoint=checkpoint), answers


def _results_of(messages: Sequence[Message], pause: _Pause) -> list[int]:
    """Find the messages that answer the pending calls, which are stand-ins at first."""
    ids = open_call_ids(pause.pending)
    found = [i for i, message in enumerate(messages) if message.tool_call_id in ids][-len(ids) :]
    return found if len(found) == len(ids) else []


def _messages(memory: dict[str, Any]) -> list[Message]:
    return from_data(list[Message], memory.get(_MESSAGES, []))


def _text_of(goal: Message) -> Message:
    """A goal is found again by its text, so that its files needn't be stored a second time."""
    return replace(goal, files=()) if goal.files else goal


def _last_index(messages: Sequence[Message], goal: Message | None) -> int | None:
    return next((i for i in reversed(range(len(messages))) if _text_of(messages[i]) == goal), None)


def _verdict(answer: Answer) -> object:
    if isinstance(answer, Approval):
        return answer.approved or Rejected(answer.reason)
    return answer.value if answer.ok else ToolError(answer.error)
