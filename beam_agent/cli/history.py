"""Reading `--history`: a saved run, or messages in our form or that of Chat Completions."""

import json
from pathlib import Path
from typing import Any

from ..agent.run import Run
from ..messages import Message, check_transcript

_ROLES = {"developer": "system"}
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_UNREADABLE = ("function_call", "audio")


def load_history(path: Path) -> list[Message]:
    from pydantic import TypeAdapter

    saved = json.loads(path.read_bytes())
    if isinstance(saved, dict) and "version" in saved:
        messages = Run.from_json(json.dumps(saved)).messages
    else:
        listed = saved.get("messages") if isinstance(saved, dict) else saved
        if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
            raise ValueError("expected what --json wrote, a list of messages, or a request's body")
        messages = TypeAdapter(list[Message]).validate_python(list(map(_message, listed)))
    check_transcript(messages)
    return messages


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `Message`. What it can't hold is an error, and never dropped."""
    for name in _UNREADABLE:
        if given.get(name):
            raise ValueError(f"a message may have text and tool_calls, but no {name!r}")
    role, calls = given.get("role", ""), given.get("tool_calls") or ()
    if not (calls or "content" in given or "refusal" in given):
        raise ValueError("a message needs a 'role' and 'content'")
    content = given.get("content") or given.get("refusal") or ""
    return {
        **given,
        "role": _ROLES.get(role, role),
        "content": "\n".join(map(_text, content)) if isinstance(content, list) else content,
        "tool_calls": [{**call, **call.get("function", {})} for call in calls],
    }


def _text(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    if (kind := part.get("type", "text")) not in _TEXT_FIELDS:
        raise ValueError(f"a message's parts must be text, not {kind!r}")
    return part[_TEXT_FIELDS[kind]]
