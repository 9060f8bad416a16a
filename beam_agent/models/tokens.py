"""How many tokens a prompt is, without a tokenizer."""

from collections.abc import Sequence

from .. import _json
from ..messages import Message
from .protocol import ToolSpec

_FRAMING = 4
_TELLING_GROWTH = 100


def text_tokens(text: str) -> int:
    """Four ASCII characters make about a token, and a Korean or Japanese one a whole token."""
    wide = 0 if text.isascii() else (len(text.encode(errors="replace")) - len(text)) // 2
    return wide + max(0, len(text) - wide + 3) // 4


def message_tokens(message: Message) -> int:
    calls = sum(_FRAMING + text_tokens(f"{c.name}{c.arguments}") for c in message.tool_calls)
    return _FRAMING + text_tokens(message.content) + calls


class Estimator:
    """Estimates a context that mostly grows, and corrects itself from reported prompt sizes."""

    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self.fixed = text_tokens(_json.dumps(tools).decode()) if tools else 0
        self._context: list[Message] = []
        self._counted = 0
        self._raw = self.fixed
        self._report: tuple[int, int] | None = None
        self._slope = 1.0

    def raw(self, context: list[Message]) -> int:
        """Return the uncorrected estimate. Only messages new since the last call are read."""
        if context is not self._context:
            self._context, self._counted, self._raw = context, 0, self.fixed
        self._raw += sum(map(message_tokens, context[self._counted :]))
        self._counted = len(context)
        return self._raw

    def estimate(self, context: list[Message]) -> int:
        raw = self.raw(context)
        if self._report is None:
            return raw
        raw_then, reported = self._report
        if raw < raw_then:
            return reported * raw // raw_then
        return reported + round((raw - raw_then) * self._slope)

    def correct(self, context: list[Message], reported: int) -> None:
        """A report includes the server's own template, so only growth shows how dense text is."""
        raw = self.raw(context)
        if self._report is not None and (grown := raw - self._report[0]) >= _TELLING_GROWTH:
            self._slope = min(4.0, max(1.0, (reported - self._report[1]) / grown))
        self._report = raw, reported
