"""What a conversation is made of, whichever provider it is held with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ._text import encodable

Role = Literal["system", "user", "assistant", "tool"]
_ROLES = frozenset({"system", "user", "assistant", "tool"})


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool. In a `Run`, `arguments` is always text."""

    id: str
    name: str
    arguments: str | dict[str, Any] = "{}"


@dataclass(frozen=True, slots=True)
class Message:
    """One entry of a transcript. `provider_data` is whatever its model needs sent back."""

    role: Role
    content: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None
    provider_data: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            raise ValueError(f"a role is system, user, assistant or tool, not {self.role!r}")
        if type(self.content) is not str or not self.content.isascii():
            if not isinstance(self.content, str | None):
                raise TypeError(f"a message's content is text, not {type(self.content).__name__}")
            object.__setattr__(self, "content", encodable(self.content or ""))
        if type(self.tool_calls) is not tuple:
            object.__setattr__(self, "tool_calls", tuple(self.tool_calls))


def check_transcript(messages: Iterable[Message]) -> None:
    """Raise unless each tool call is followed by exactly one result, as every provider demands."""
    unanswered: list[str] = []
    for message in messages:
        if not isinstance(message, Message):
            raise TypeError(f"a transcript holds Message objects, not {type(message).__name__}")
        if message.role == "tool":
            if message.tool_call_id not in unanswered:
                raise ValueError(f"the tool result {message.tool_call_id!r} answers no open call")
            unanswered.remove(message.tool_call_id)
        elif unanswered:
            break
        elif message.tool_calls:
            unanswered = [call.id for call in message.tool_calls]
    if unanswered:
        raise ValueError(
            f"the tool call {unanswered[0]!r} has no result; a suspended run goes on by `resume`"
        )
