"""OpenAI's Responses format, used without server-side state."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

from ...messages import Message, ToolCall
from ..http import errors
from ..http.model import HttpModel, Wire
from ..http.reader import Json, Reader
from ..protocol import ModelError, Reply, Request
from . import codec
from .statements import OpenAIStatement

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _ResponsesReader(Reader):
    statement_kind = OpenAIStatement

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._items: list[Json] = []
        self._response: Json | None = None

    def whole(self, body: Json) -> None:
        self.statement.take(body)
        if body.get("error"):
            error = errors.from_payload(body)
            error.usage = self.statement.usage()
            raise error
        if body.get("output") or not self._items:  # A stream's last event may not repeat them.
            self._items = body["output"]
        self._response, self.ended = body, True

    def event(self, event: Json) -> bool:
        kind = event.get("type") or ""
        if kind == "response.output_text.delta":
            self.token(event["delta"])
        elif kind.endswith(".delta"):
            self.token(codec.as_text(event.get("delta")), answer=False)
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _LAST_EVENTS:
            self.whole({"status": kind.removeprefix("response."), **event["response"]})
        elif kind == "error" or event.get("error"):
            raise errors.from_payload(event)
        return kind not in ("keepalive", "ping")

    def reply(self) -> Reply:
        if self._response is None:
            raise codec.cut_short()
        usage = self.statement.usage()
        status = self._response.get("status") or "completed"
        if status not in ("completed", "incomplete"):
            raise ModelError("server_error", f"the response is {status}", usage=usage)
        items = self._items
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        texts = [part.get("text") or part.get("refusal") or "" for part in parts]
        calls = [
            ToolCall(item.get("call_id") or "", item["name"], codec.as_text(item.get("arguments")))
            for item in items
            if item["type"] == "function_call"
        ]
        why = (self._response.get("incomplete_details") or {}).get("reason")
        # llama.cpp calls a reply completed even when the cap cut it off.
        capped = self.cap and usage and (usage.output_tokens or 0) >= self.cap
        reason = "stop"
        if why == "content_filter" or any(part.get("refusal") for part in parts):
            reason = "content_filter"
        elif capped or "incomplete" in (status, *(item.get("status") for item in items)):
            reason = "length"
        keep: Json = {}
        if any(item["type"] == "reasoning" or item.get("phase") for item in items):
            emptied = [_filled(item, repeat(""), {"arguments": ""}) for item in items]
            keep = {"items": emptied, "lengths": list(map(len, texts))}
        return self.build("".join(texts), calls, usage, reason, keep)


class OpenAIResponses(HttpModel):
    """Any server with `/responses`. Nothing is stored there: reasoning comes back encrypted."""

    vendor = "openai"
    default_url = "https://api.openai.com/v1"
    path = "/responses"
    reader = _ResponsesReader
    cap_settings = ("max_output_tokens",)

    @property
    def min_output_tokens(self) -> int:
        return 16

    def encode(self, request: Request, wire: Wire) -> Json:
        system, turns = codec.split_system(request.messages)
        items = [item for turn in turns for item in _items(turn, wire.origin)]
        body: Json = {"input": items, "store": False}
        if "include" not in wire.refused:
            body["include"] = ["reasoning.encrypted_content"]
        if system:
            body["instructions"] = system
        if request.tools:
            body["tools"] = [
                {"type": "function", **codec.tool_fields(tool, "parameters"), "strict": False}
                for tool in request.tools
            ]
        if request.max_output_tokens is not None:
            body["max_output_tokens"] = request.max_output_tokens
        return body

    def refused_field(self, complaint: str, body: Json) -> str | None:
        about_it = "include" in complaint or "encrypted content is not supported" in complaint
        return "include" if about_it and "include" in body else None


def _items(message: Message, origin: str) -> list[Json]:
    if message.role == "tool":
        output = {"call_id": message.tool_call_id, "output": message.content}
        return [{"type": "function_call_output", **output}]
    calls = (
        {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": codec.sendable_arguments(call),
        }
        for call in message.tool_calls
    )
    kept, items = codec.kept(message, origin), []
    texts = codec.pieces(message.content, kept)
    for item in kept.get("items", ()):
        if item["type"] != "function_call":
            items.append(_filled(item, texts, {}))
        elif call := next(calls, None):
            items.append(_filled(item, texts, call))
    if (text := next(texts)) or not (items or message.tool_calls):  # It had no place there.
        items.append({"type": "message", "role": message.role, "content": text})
    return [*items, *calls]


def _filled(item: Json, texts: Iterator[str], call: Json) -> Json:
    """Return an output item with these texts in its parts, or with this call."""
    if item["type"] == "message":
        parts = [
            {**part, "refusal" if "refusal" in part else "text": next(texts)}
            for part in item["content"]
        ]
        return {**item, "content": parts}
    return {**item, **call} if item["type"] == "function_call" else item
