"""What the wire formats have in common."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from ... import _json
from ...messages import Message, ToolCall
from ..http.reader import Json
from ..protocol import ModelError, ToolSpec


def cut_short() -> ModelError:
    return ModelError("connection", "the stream ended before the reply did")


def kept(message: Message, origin: str) -> Json:
    """Return what a reader kept with this message, if it was read from `origin`."""
    data = message.provider_data
    return data if isinstance(data, dict) and data.get("origin") == origin else {}


def pieces(text: str, kept: Json) -> Iterator[str]:
    """Yield a message's text for each of its kept places in turn, and then empty strings.

    Reasoning has to go back with the text around it as it was. What is kept has only the lengths,
    so that it holds nothing that a hook has since taken out of the message.
    """
    lengths = kept.get("lengths") or ()
    start = 0
    for length in lengths if sum(lengths) == len(text) else [len(text)]:
        yield text[start : (start := start + length)]
    yield from repeat("")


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


def tool_fields(tool: ToolSpec, schema_key: str) -> Json:
    return {"name": tool.name, "description": tool.description, schema_key: tool.parameters}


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
