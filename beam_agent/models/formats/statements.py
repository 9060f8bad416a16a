"""What each format says that a call has used, read apart from the reply itself."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...usage import NANO, Usage
from ..http.reader import Json, Statement
from .codec import count

_STANDARD_COUNTS = {
    "prompt_tokens",
    "completion_tokens",
    "input_tokens",
    "output_tokens",
    "total_tokens",
}
_DETAIL_NAMES = {
    "input_tokens_details": "prompt_tokens_details",
    "output_tokens_details": "completion_tokens_details",
}


class OpenAIStatement(Statement):
    """Takes a Chat Completions body or chunk, or a Responses response."""

    _usage: object = None

    def take(self, holder: Json) -> None:
        self._usage = holder.get("usage") or self._usage
        for choice in () if self._usage else holder.get("choices") or ():
            self._usage = self._usage or choice.get("usage")

    def usage(self) -> Usage | None:
        return _openai_usage(self._usage)


class MessagesStatement(Statement):
    """Takes a message, whole or as a stream starts it, and each `message_delta`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._usage: Json = {}

    def take(self, holder: Json) -> None:
        self._usage.update((k, v) for k, v in (holder.get("usage") or {}).items() if v is not None)
        self.progress.usage = self.so_far()

    def usage(self) -> Usage:
        usage = self._usage
        fresh = count(usage, "input_tokens")
        read = count(usage, "cache_read_input_tokens")
        written = count(usage, "cache_creation_input_tokens")
        return Usage(
            None if fresh is None else fresh + (read or 0) + (written or 0),
            count(usage, "output_tokens"),
            read,
            written,
            count(usage.get("output_tokens_details"), "thinking_tokens"),
            details=_details(usage),
        )

    def so_far(self) -> Usage:
        return replace(self.usage(), output_tokens=None)  # Its count comes at the end.


def _details(usage: Mapping[str, Any]) -> Json | None:
    others = {_DETAIL_NAMES.get(k, k): v for k, v in usage.items() if k not in _STANDARD_COUNTS}
    return others or None


def _openai_usage(usage: object) -> Usage | None:
    """Read the usage of Chat Completions or Responses, with their imitators' variations."""
    prompt = count(usage, "prompt_tokens", "input_tokens")
    output = count(usage, "completion_tokens", "output_tokens")
    if not isinstance(usage, dict) or not (prompt or output):
        return None  # No prompt is empty, so zeros come from a server that doesn't count.
    of_input = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    of_output = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    reasoning = count(of_output, "reasoning_tokens")
    total = count(usage, "total_tokens") or 0
    if prompt and output is not None and (hidden := total - prompt - output) > 0:
        # Gemini and xAI leave reasoning out of the output, and bill it as output all the same.
        output, reasoning = output + hidden, reasoning or hidden
    cached = count(of_input, "cached_tokens")
    cost: Any = usage.get("cost")
    return Usage(
        prompt,
        output,
        count(usage, "prompt_cache_hit_tokens", "cached_tokens") if cached is None else cached,
        count(of_input, "cache_write_tokens", "cache_creation_tokens"),
        reasoning,
        count(of_input, "audio_tokens"),
        count(of_output, "audio_tokens"),
        round(cost * NANO) if type(cost) in (int, float) and 0 <= cost < NANO else None,
        details=_details(usage),
    )
