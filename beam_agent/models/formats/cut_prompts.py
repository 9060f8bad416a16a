"""Ollama cuts a prompt to its window in silence, and Chat Completions has no way to forbid that."""

import re
from collections.abc import Sequence

from ...messages import Message
from ...usage import Usage
from ..protocol import ModelError
from ..text_tokens import text_tokens

_PROMPT_WAS_CUT = (
    "Ollama cut the prompt to {} tokens, so the model didn't see all of it. Give the server a "
    "larger OLLAMA_CONTEXT_LENGTH"
)
_LEAST_CUT_PROMPT = 1024
"""Half of the smallest window that Ollama has had by default."""
_MOST_OVERESTIMATED = 1.5
_WORD = re.compile(r'\w[^\s,:;"]*')


def check_prompt_was_whole(prompt: Sequence[Message], usage: Usage) -> None:
    if _was_cut(prompt, usage.input_tokens, counts_cache=usage.cached_tokens is not None):
        message = _PROMPT_WAS_CUT.format(usage.input_tokens)
        raise ModelError("context_overflow", message, usage=usage)


def _was_cut(prompt: Sequence[Message], reported: int | None, counts_cache: bool) -> bool:
    """Ollama does report the size of what was left, and a word is at least one token.

    Some releases leave cached tokens out, so a size too small for a full window shows nothing.
    One that reports them counts them, and then a small size means that a long message was dropped.

    Code and Chinese have few words for their tokens. For them an estimate decides, but only at the
    sizes that a cut leaves: a window, one token less, or half a window and two.
    """
    if not reported or (reported < _LEAST_CUT_PROMPT and not counts_cache):
        return False
    # Ollama takes the thinking out of earlier replies.
    texts = [each.content.rpartition("</think>")[2] for each in prompt]
    is_a_window = any((reported + offset).bit_count() == 1 for offset in (0, 1, -2))
    fills_a_window = is_a_window and reported >= _LEAST_CUT_PROMPT
    if fills_a_window and reported * _MOST_OVERESTIMATED < sum(map(text_tokens, texts)):
        return True
    return max(reported, _LEAST_CUT_PROMPT) < sum(len(_WORD.findall(text)) for text in texts)
