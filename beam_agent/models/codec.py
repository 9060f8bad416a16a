"""What the wire formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from time import monotonic
from typing import Any

from .. import _json
from ..messages import Message, ToolCall
from ..usage import NANO, Usage
from .protocol import ModelError, Reply

Json = dict[str, Any]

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


class Reader(ABC):
    """Builds one reply from a whole JSON body, or from a stream's events.

    `origin` names the format, server and model, which alone may get the reply's `provider_data`.
    """

    ended = False

    def __init__(
        self, origin: str, streamed: bool, cap: int | None, on_delta: Callable[[str], None] | None
    ) -> None:
        self.streamed = streamed
        self.cap = cap
        self.received_tokens = 0
        self._origin = origin
        self._on_delta = on_delta
        self._started = monotonic()
        self._first_token: float | None = None

    @abstractmethod
    def whole(self, body: Json) -> None:
        """Take a reply that wasn't streamed."""

    @abstractmethod
    def event(self, event: Json) -> bool:
        """Take one event, and set `ended` at the last. Return False for a mere keep-alive."""

    @abstractmethod
    def reply(self) -> Reply:
        """Return what was read, or raise `cut_short()`."""

    def spent(self) -> Usage:
        """Return what is known of the usage of a reply that failed."""
        return Usage()

    def token(self, text: str = "") -> None:
        """Note a streamed token of any kind, and pass it on if it is answer `text`."""
        self.received_tokens += len(text) // 4 or 1
        if self._first_token is None:
            self._first_token = monotonic() - self._started
        if text and self._on_delta:
            self._on_delta(text)

    def build(
        self, text: str, calls: list[ToolCall], usage: Usage | None, reason: str | None, keep: Json
    ) -> Reply:
        data = {"origin": self._origin, **keep} if keep else None
        return Reply(text, calls, usage, reason, data, self._first_token)


def cut_short() -> ModelError:
    return ModelError("connection", "the stream ended before the reply did")


def kept(message: Message, origin: str) -> Json:
    """Return what a reader kept with this message, if it was read from `origin`."""
    data = message.provider_data
    return data if isinstance(data, dict) and data.get("origin") == origin else {}


def split_system(messages: Iterable[Message]) -> tuple[str, list[Message]]:
    """Fit the strictest templates: one system text, no empty turn, no two user turns in a row."""
    system: list[str] = []
    turns: list[Message] = []
    for message in messages:
        if message.role == "system":
            system.append(message.content)
        elif message.role == "user" and turns and turns[-1].role == "user":
            turns[-1] = Message("user", f"{turns[-1].content}\n\n{message.content}")
        elif message.role != "assistant" or message.tool_calls or message.content.strip():
            turns.append(message)
    return "\n\n".join(system), turns


def parse_object(arguments: object) -> Json | None:
    try:
        parsed = _json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def sendable_arguments(call: ToolCall) -> str:
    """Return the text of a JSON object. Servers refuse a history that has a broken call in it."""
    return "{}" if parse_object(call.arguments) is None else as_text(call.arguments)


def as_text(arguments: object) -> str:
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return _json.dumps(arguments).decode()


def count(fields: object, *names: str) -> int | None:
    """Return the first of the named fields that is a sane count."""
    if isinstance(fields, dict):
        for name in names:
            value: Any = fields.get(name)
            if type(value) in (int, float) and 0 <= value < 2**53:
                return int(value)
    return None


def details(usage: Mapping[str, Any]) -> Json | None:
    others = {_DETAIL_NAMES.get(k, k): v for k, v in usage.items() if k not in _STANDARD_COUNTS}
    return others or None


def openai_usage(usage: object) -> Usage | None:
    """Read the usage of Chat Completions or Responses, with their imitators' variations."""
    prompt = count(usage, "prompt_tokens", "input_tokens")
    output = count(usage, "completion_tokens", "output_tokens")
    if not isinstance(usage, dict) or not (prompt or output):
        return None  # No prompt is empty, so zeros come from a server that doesn't count.
    given = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    made = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    reasoning = count(made, "reasoning_tokens")
    if (
        prompt
        and output is not None
        and (hidden := (count(usage, "total_tokens") or 0) - prompt - output) > 0
    ):
        # Gemini and xAI leave reasoning out of the output, and bill it as output all the same.
        output, reasoning = output + hidden, reasoning or hidden
    cached = count(given, "cached_tokens")
    cost: Any = usage.get("cost")
    return Usage(
        prompt,
        output,
        count(usage, "prompt_cache_hit_tokens", "cached_tokens") if cached is None else cached,
        count(given, "cache_write_tokens", "cache_creation_tokens"),
        reasoning,
        count(given, "audio_tokens"),
        count(made, "audio_tokens"),
        round(cost * NANO) if type(cost) in (int, float) and 0 <= cost < NANO else None,
        details(usage),
    )
