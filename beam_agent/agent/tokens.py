"""How many tokens a prompt is, without a tokenizer."""

from collections.abc import Sequence

from .. import _json
from ..messages import Message
from ..models.protocol import ToolSpec

_FRAMING = 4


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
        self.scale = 1.0
        self._context: list[Message] = []
        self._counted = 0
        self._raw = self._raw_when_reported = self.fixed

    def raw(self, context: list[Message]) -> int:
        """Return the uncorrected estimate. Only messages new since the last call are read."""
        if context is not self._context:
            self._context, self._counted, self._raw = context, 0, self.fixed
        self._raw += sum(map(message_tokens, context[self._counted :]))
        self._counted = len(context)
        return self._raw

    def estimate(self, context: list[Message]) -> int:
        raw = self.raw(context)
        # A prompt that proved small says nothing for what came after it, which may be denser.
        unseen = max(0, raw - self._raw_when_reported)
        return round((raw - unseen) * self.scale + unseen * max(1.0, self.scale))

    def correct(self, context: list[Message], reported: int) -> None:
        self._raw_when_reported = self.raw(context)
        self.scale = reported / max(1, self._raw_when_reported)
