"""Keeping what the model sees within its limits."""

from .. import events
from .._runtime.threads import invoke
from ..events import ErrorType
from ..guard.limits import Breach
from ..guard.steps import CompressionStep
from ..messages import Message, check_transcript
from ..models.tokens import message_tokens
from .compression import Layout, exchanges_to_fold, fold, lay_out
from .state import Failure, RunState

_EMPTY = Message("user", "")


async def fit_context(state: RunState) -> None:
    """Compress to about half of any limit that is exceeded, so that the prefix then stays put."""
    limit = state.limits.max_context_messages
    if len(state.context) > limit:
        await _fit_messages(state, limit)
    tokens = state.limits.max_context_tokens
    if tokens is not None and state.prompt_tokens() > tokens:
        await shrink_context(state, tokens // 2)
        if (left := state.prompt_tokens()) > tokens:
            at_minimum = ErrorType.CONTEXT_LIMIT_TOO_SMALL if _built_in(state) else None
            raise state.reject(Breach("max_context_tokens", left, tokens), "context", at_minimum)


async def shrink_context(state: RunState, target: int) -> bool:
    """Compress towards `target` tokens. Return False if that made the context no smaller."""
    layout = lay_out(state.context, state.goal)
    if state.agent.compressor is None or not layout.foldable:
        return False
    estimator = state.estimator()
    before = estimator.raw(state.context)
    weights = list(map(message_tokens, state.context))
    scaled = target * min(1.0, before / max(1, state.prompt_tokens()))
    room = scaled - estimator.fixed
    # A character can be a whole token. The summary never takes what must stay past the limit.
    spare = room + scaled - sum(weights[index] for index in layout.pinned) - message_tokens(_EMPTY)
    chars = max(0, int(min(state.limits.summary_char_limit, room / 4, spare)))
    count = exchanges_to_fold(layout, weights, room - chars) or 1
    limit = len(state.context) - sum(map(len, layout.foldable[:count])) + 1
    await _compress(state, layout, count, chars, limit)
    return estimator.raw(state.context) < before


async def _fit_messages(state: RunState, limit: int) -> None:
    layout = lay_out(state.context, state.goal)
    if _built_in(state) and layout.minimum_messages > limit:
        state.point(
            events.COMPRESSION_FAILED,
            {"configured_max_messages": limit, "minimum_messages": layout.minimum_messages},
            error_type=ErrorType.CONTEXT_LIMIT_TOO_SMALL,
        )
        breach = Breach("max_context_messages", len(state.context), limit)
        raise state.reject(breach, "context", ErrorType.CONTEXT_LIMIT_TOO_SMALL)
    if state.agent.compressor is not None:
        count = exchanges_to_fold(layout, [1] * len(state.context), limit // 2 - 1)
        await _compress(state, layout, count, state.limits.summary_char_limit, limit)
    if len(state.context) > limit:
        raise state.reject(Breach("max_context_messages", len(state.context), limit), "context")


async def _compress(state: RunState, layout: Layout, count: int, chars: int, limit: int) -> None:
    before = state.context
    after = fold(before, layout, count, chars) if _built_in(state) else await _custom(state, limit)
    if after == before:
        return
    old, new = set(map(id, before)), set(map(id, after))
    summary = "".join(message.content for message in after if id(message) not in old)
    gone = sum(id(message) not in new for message in before)
    state.context, state.compressed = after, True
    state.record(CompressionStep(state.iteration, len(before), len(after), gone, summary))
    sizes = {"before_count": len(before), "after_count": len(after), "summary_chars": len(summary)}
    state.point(events.CONTEXT_COMPRESSED, {**sizes, "compressed_messages": gone})


def _built_in(state: RunState) -> bool:
    return state.agent.compressor == "fold"


async def _custom(state: RunState, limit: int) -> list[Message]:
    assert callable(state.agent.compressor)
    result = await invoke(state.agent.compressor, list(state.context), limit)
    state.check_wanted()
    try:
        messages = list(result)
        check_transcript(messages)
    except (TypeError, ValueError) as error:
        reason = f"the compressor returned no valid transcript: {error}"
        raise Failure(ErrorType.UNEXPECTED_RESULT, reason) from None
    return messages
