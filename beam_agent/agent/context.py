"""Keeping what the model sees within its limits."""

from typing import Any

from .. import events
from .._runtime.threads import invoke
from ..events import ErrorType
from ..guard.failures import Failure, blame
from ..guard.limits import Breach
from ..guard.steps import CompressionStep, ModelStep
from ..guard.turn import Refusal
from ..messages import Message, check_transcript
from ..models.tokens import message_tokens
from .compression import Layout, exchanges_to_fold, fold, lay_out, restore
from .state import RunState

_EMPTY_SUMMARY_TOKENS = message_tokens(Message("user", ""))
_SHORT_GOAL_TOKENS = 50
_OVERSPENT = (ErrorType.MAX_TOTAL_TOKENS_REACHED, ErrorType.MAX_COST_REACHED)


async def fit_context(state: RunState) -> None:
    """Compress to about half of any limit that is exceeded, so that the prefix then stays put."""
    limit = state.limits.max_context_messages
    if len(state.transcript.context) > limit:
        await _fit_messages(state, limit)
    tokens = state.limits.max_context_tokens
    if tokens is not None and state.prompt_tokens() > tokens:
        await _shrink(state, tokens // 2)
        if (left := state.prompt_tokens()) > tokens:
            raise _too_large(state, Breach("max_context_tokens", left, tokens))


async def halve_context(state: RunState) -> list[Message] | None:
    """Return a context of about half the tokens, or None if it can get no smaller."""
    return state.transcript.context if await _shrink(state, state.prompt_tokens() // 2) else None


def withdraw_refused(state: RunState, failure: Failure) -> None:
    """After a turn that got no reply, take out what would fail a session's later turns too."""
    transcript = state.transcript
    if isinstance(failure, Refusal):
        if failure.invalid and transcript.own_files():
            # Tools' results stay. A later run can go without their files, and so finds out.
            transcript.withdraw_goals(1)
        else:
            transcript.withdraw_input(from_record=failure.error_type == ErrorType.CHECK_FAILED)
    elif failure.error_type in _OVERSPENT and not any(
        isinstance(step, ModelStep) for step in state.scope.trace
    ):
        if (breach := failure.breach) and breach.tokens_over:
            _withdraw_long_goals(state, breach.tokens_over, breach.never_fits)
        transcript.withdraw_new_files()  # They may be what left no room for a first call.


def _withdraw_long_goals(state: RunState, tokens_over: int, never_fits: bool) -> None:
    """Take out the goal if a short one would have fitted, unless files alone are to blame.

    Goals pile up while a budget is spent. They all go only if its renewal would be no help.
    """
    goals = state.transcript.unanswered_goals()
    weights = list(map(state.estimator.weigh, goals))
    if tokens_over <= sum(weights) - sum(map(message_tokens, goals)):
        return
    for count in (1, len(goals)) if never_fits else (1,):
        if tokens_over <= sum(weights[-count:]) - _SHORT_GOAL_TOKENS:
            state.transcript.withdraw_goals(count)
            return


async def _shrink(state: RunState, target: int) -> bool:
    """Compress towards `target` tokens. Return False if that made the context no smaller."""
    context, estimator, tools = state.transcript.context, state.estimator, state.tools.specs
    layout = lay_out(context, state.transcript.goal)
    if state.agent.compressor is None or not layout.foldable:
        return False
    before, weights = estimator.raw(context, tools), list(map(estimator.weigh, context))
    # The weights are uncorrected estimates, so the target is brought to their scale.
    raw_target = target * min(1.0, before / max(1, state.prompt_tokens()))
    room = raw_target - estimator.tool_tokens
    # The limit is twice the target, and the summary must fit under it beside what has to stay,
    # even if each of its characters turns out to be four tokens, as an emoji may.
    spare = room + raw_target - sum(weights[i] for i in layout.pinned) - _EMPTY_SUMMARY_TOKENS
    chars = max(0, int(min(state.limits.summary_char_limit, room / 4, spare / 4)))
    count = exchanges_to_fold(layout, weights, room - chars) or 1
    limit = len(context) - sum(map(len, layout.foldable[:count])) + 1
    await _compress(state, layout, count, chars, limit)
    return estimator.raw(state.transcript.context, tools) < before


async def _fit_messages(state: RunState, limit: int) -> None:
    transcript = state.transcript
    layout = lay_out(transcript.context, transcript.goal)
    if state.agent.compressor == "fold" and layout.minimum_messages > limit:
        sizes = {"configured_max_messages": limit, "minimum_messages": layout.minimum_messages}
        state.scope.point(
            events.COMPRESSION_FAILED, sizes, error_type=ErrorType.CONTEXT_LIMIT_TOO_SMALL
        )
    elif state.agent.compressor is not None:
        count = exchanges_to_fold(layout, [1] * len(transcript.context), limit // 2 - 1)
        await _compress(state, layout, count, state.limits.summary_char_limit, limit)
    if len(transcript.context) > limit:
        raise _too_large(state, Breach("max_context_messages", len(transcript.context), limit))


def _too_large(state: RunState, breach: Breach) -> Failure:
    failure = state.scope.reject(breach, "context")
    if state.agent.compressor == "fold":  # It has kept no more than it must.
        failure.error_type = ErrorType.CONTEXT_LIMIT_TOO_SMALL
    return failure


async def _compress(state: RunState, layout: Layout, count: int, chars: int, limit: int) -> None:
    transcript, scope = state.transcript, state.scope
    before = transcript.context
    if callable(compressor := state.agent.compressor):
        try:
            with scope.callbacks.inside():
                result = await invoke(compressor, list(before), limit)
        except BaseException as error:
            raise blame(error, ErrorType.RUNNER_CRASHED, "the compressor raised") from None
        scope.span.check_live()
        after = restore(_checked(result), before, transcript.goal, limit)
    else:
        after = fold(before, layout, count, chars)
    if after == before:
        return
    old, new = set(map(id, before)), set(map(id, after))
    summary = "".join(message.content for message in after if id(message) not in old)
    gone = sum(id(message) not in new for message in before)
    transcript.compress(after)
    scope.record(CompressionStep(scope.iterations, len(before), len(after), gone, summary))
    sizes = {"before_count": len(before), "after_count": len(after), "summary_chars": len(summary)}
    scope.point(events.CONTEXT_COMPRESSED, {**sizes, "compressed_messages": gone})


def _checked(result: Any) -> list[Message]:
    try:
        check_transcript(messages := list(result))
    except (TypeError, ValueError) as error:
        reason = f"the compressor returned no valid transcript: {error}"
        raise Failure(ErrorType.UNEXPECTED_RESULT, reason) from None
    return messages
