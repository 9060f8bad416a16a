"""Recognising a tool call that a model wrote as text, because its server didn't parse it."""

import re
from collections.abc import Collection

from .. import _json

_MARKUP = re.compile(
    "|".join(
        (
            r"<(?:\w+:)?(?:tool_call|function_call|tool_use|toolcall)s?>\s*"
            r"(?:[{\[<]|[\w.-]+\s*[<({])",  # Hermes, Qwen, GLM, MiniMax
            r"<function[= ][^<>]+>|<invoke name=|<tools>\s*\{",  # Llama 3.1, Qwen Coder, Claude
            r"<\|python_(?:tag|start)\|>\s*[\w{\[]",  # Llama
            r"\[TOOL_(?:CALLS|REQUEST)\]\s*(?:[{\[]|[\w.-]+[{\[])",  # Mistral, LM Studio
            r"<[|\uff5c]+(?:DSML|tool.calls?(?:_section)?.(?:begin|start))",  # DeepSeek, Kimi
            r"<\|tool_call\|?>\s*(?:[{\[]|call:)",  # Granite, Gemma
            r"(?:<\|channel\|>)?(?:commentary )?to=functions\.",  # gpt-oss
        )
    ),
    re.IGNORECASE,
)
_FENCED = re.compile(r"```(\w*)\s*(.*)```", re.DOTALL)
_PYTHONIC = re.compile(r"\[([\w.-]+)\((?:\w+=.*)?\)\]", re.DOTALL)
_NAME_KEYS = ("name", "tool", "tool_name", "function", "action")
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input", "tool_input", "action_input"}
_WRAPPER_KEYS = ("tool_calls", "tool_call", "function_call", "function")


def is_written_call(text: str, tools: Collection[str]) -> bool:
    """A reply that quotes a call, or goes on to talk about it, is not one."""
    text = text.strip()
    if not text.endswith(("}", "]", ">", ")", "```")):
        return text.startswith(("<", "[")) and bool(_MARKUP.match(text))
    if (fenced := _FENCED.fullmatch(text)) and "```" not in fenced[2]:
        if fenced[1] in ("tool_code", "tool_call"):
            return True
        text = fenced[2].strip()
    for found in _MARKUP.finditer(text):
        if not text.count("`", 0, found.start()) % 2:
            rest = text[found.start() :]
            if found.start() == 0 or (
                _parsed(text) is None and any(name in rest for name in tools)
            ):
                return True
            break
    if pythonic := _PYTHONIC.fullmatch(text):
        return pythonic[1] in tools
    return any(_is_call(_parsed(each), tools) for each in (text, text.partition("\n")[0]))


def _parsed(text: str) -> object:
    try:
        return _json.loads(text) if text.startswith(("{", "[")) else None
    except ValueError:
        return None


def _is_call(value: object, tools: Collection[str]) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_call(value[0], tools)
    if not isinstance(value, dict) or "description" in value:  # A tool's definition has one.
        return False
    names = (value.get(key) for key in _NAME_KEYS)
    if any(isinstance(name, str) and name.removeprefix("functions.") in tools for name in names):
        return not _ARGUMENT_KEYS.isdisjoint(value)
    return any(_is_call(value.get(key), tools) for key in _WRAPPER_KEYS)
