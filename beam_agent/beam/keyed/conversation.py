"""An `Agent` as a key's behaviour. The conversation is the key's working memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._threads import invoke
from ...agent.agent import Agent
from ...agent.compression import exchanges_to_fold, fold, lay_out
from ...agent.loop import execute
from ...agent.resume import resumed_state
from ...agent.run import Checkpoint, PendingCall, Run
from ...agent.state import RunState
from ...agent.verification import Rejected
from ...messages import Message
from ...tools.tool import ToolError, render
from .activation import Activation, Complete, Suspend
from .config import Compactor
from .memory import Packed, pack, unpack
from .records import Answer, Approval
from .values import from_data, to_data

Goal = Callable[[list[Any]], str]
"""Makes one goal of an activation's events."""

_MESSAGES = "messages"
_NO_RESULT = "Error: no result was recorded, so this call may or may not have run."


class _Pause(NamedTuple):
    """The rest of a suspended run, whose messages are in working memory."""

    pending: tuple[PendingCall, ...]
    checkpoint: Checkpoint
    goal: Message | None


def join_events(events: list[Any]) -> str:
    return "\n\n".join(render(event)[0] for event in events)


class Conversation:
    def __init__(self, agent: Agent, goal: Goal) -> None:
        self._agent = agent
        self._goal = goal

    async def __call__(self, activation: Activation) -> Complete | Suspend:
        state = self._state(activation)
        if (cap := activation.token_cap) is not None:
            cap, own = state.prior.tokens + cap, state.limits.max_total_tokens
            cap = cap if own is None else min(cap, own)
            state.limits = replace(state.limits, max_total_tokens=cap)
        activation.state = state
        try:
            run = await execute(state)
        except BaseException:
            state.close_calls("cancelled")  # Puts the calls that were cut short in the trace.
            raise
        if run.checkpoint is None:
            activation.memory[_MESSAGES] = to_data(run.raise_for_error().context)
            return Complete(run)
        for call in run.pending:
            kind = call.waits_for
            activation.intend(
                "approval" if kind == "approval" else "tool", call.name, call.arguments
            )
        # With stand-in results, the conversation can go on even if this run never does.
        stand_ins = [Message("tool", _NO_RESULT, (), call.id) for call in run.pending]
        activation.memory[_MESSAGES] = to_data(run.context + stand_ins)
        return Suspend(to_data(_Pause(run.pending, run.checkpoint, state.goal)))

    def shrink(self, packed: Packed, before: Mapping[str, bytes], room: int) -> Packed:
        """Fold the oldest exchanges into a summary, as the agent's own compression would."""
        messages = _messages(unpack(packed))
        goal = next((each for each in reversed(messages) if each.role == "user"), None)
        layout = lay_out(messages, goal)
        sizes = [len(pack({"": to_data(message)}, {})[""]) for message in messages]
        count = exchanges_to_fold(layout, sizes, room // 2)
        if not count:
            return packed
        chars = min(self._agent.guardrails.summary_char_limit, room // 16)
        return pack({_MESSAGES: to_data(fold(messages, layout, count, chars))}, before)

    async def compact(self, compactor: Compactor, memory: dict[str, Any]) -> Any:
        kept = await invoke(compactor, memory | {_MESSAGES: _messages(memory)})
        return kept | {_MESSAGES: to_data(_messages(kept))} if isinstance(kept, dict) else kept

    def _state(self, activation: Activation) -> RunState:
        messages = _messages(activation.memory)
        if activation.snapshot is None:
            goal = self._goal(activation.events)
            return self._agent._begin(goal, messages, None, activation.scope)
        pause = from_data(_Pause, activation.snapshot)
        messages = messages[: -len(pause.pending)]
        checkpoint = replace(pause.checkpoint, goal_index=_last_index(messages, pause.goal))
        run = Run("suspended", history=messages, pending=pause.pending, checkpoint=checkpoint)
        answers = zip(pause.pending, activation.work.answers, strict=True)
        return resumed_state(self._agent, run, {call.id: _verdict(a) for call, a in answers})


def _messages(memory: dict[str, Any]) -> list[Message]:
    return from_data(list[Message], memory.get(_MESSAGES, []))


def _last_index(messages: Sequence[Message], goal: Message | None) -> int | None:
    return next((i for i in reversed(range(len(messages))) if messages[i] == goal), None)


def _verdict(answer: Answer) -> object:
    if isinstance(answer, Approval):
        return answer.approved or Rejected(answer.reason)
    return answer.value if answer.ok else ToolError(answer.error)
