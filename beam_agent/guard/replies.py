"""Turning whatever a model returned into a message that any provider will take back."""

from .. import _json
from .._text import encodable
from ..messages import Message, ToolCall
from ..models.protocol import FINISH_REASONS, Reply
from ..usage import Usage


def to_message(reply: object, position: int, used_ids: set[str]) -> Message:
    """Raise `TypeError` or `ValueError` for anything but a well-formed `Reply`."""
    if not isinstance(reply, Reply):
        raise TypeError(f"got {type(reply).__name__}")
    if reply.usage is not None and not isinstance(reply.usage, Usage):
        raise TypeError(f"its usage is a {type(reply.usage).__name__}")
    calls = []
    for index, call in enumerate(reply.tool_calls or ()):
        if not isinstance(call, ToolCall) or not isinstance(call.name, str):
            raise TypeError("one of its tool_calls is no ToolCall with a name")
        if not _is_tidy(call):
            call = ToolCall(encodable(str(call.id or "")), encodable(call.name), _text(call))
        if not call.id or call.id in used_ids:
            call = ToolCall(_make_id(position, index, used_ids), call.name, call.arguments)
        used_ids.add(call.id)
        calls.append(call)
    return Message("assistant", reply.text, tuple(calls), None, reply.provider_data)


def finish_reason(reply: Reply) -> str:
    """Return one of our five reasons. Unless the reply was cut off, its calls decide."""
    given = reply.finish_reason
    reason = FINISH_REASONS.get(str(given).lower(), "other") if given else "stop"
    if reason == "length" or reason == "content_filter":
        return reason
    return "tool_calls" if reply.tool_calls else "other" if reason == "other" else "stop"


def _is_tidy(call: ToolCall) -> bool:
    id, arguments = call.id, call.arguments
    if type(id) is not str or type(arguments) is not str:
        return False
    return arguments[:1] == "{" and arguments.isascii() and id.isascii() and call.name.isascii()


def _text(call: ToolCall) -> str:
    if isinstance(call.arguments, str):
        return "{}" if call.arguments.strip() in ("", "null") else encodable(call.arguments)
    return "{}" if call.arguments is None else _json.dumps(call.arguments).decode()


def _make_id(position: int, index: int, used_ids: set[str]) -> str:
    """Nine letters and digits, the only form that Mistral takes; the same again in a replay."""
    number = (position << 12) + index
    while (made := f"c{number % 16**8:08x}") in used_ids:
        number += 1
    return made
