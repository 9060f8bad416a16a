"""Anthropic's Messages format."""

import re
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from typing import Any

from yarl import URL

from ...messages import Message, ToolCall
from ..http import errors
from ..http.model import HttpModel, Wire
from ..http.reader import Json, Reader
from ..protocol import Reply, Request
from . import codec
from .statements import MessagesStatement

_DEFAULT_OUTPUT_TOKENS = 8192
_NOT_IN_AN_ID = re.compile(r"[^A-Za-z0-9_-]")
_CACHE = {"cache_control": {"type": "ephemeral"}}
_GROWS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "input"),
}
"""For each kind of delta, where its piece is, and which field of the block it adds to."""


class _MessagesReader(Reader):
    statement_kind = MessagesStatement

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}
        self._reason: str | None = None

    def whole(self, body: Json) -> None:
        if body.get("error"):
            raise errors.from_payload(body)
        self._blocks = dict(enumerate(body["content"]))
        self._reason = body.get("stop_reason")
        self.statement.take(body)
        self.ended = True

    def event(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if delta["type"] in _GROWS:
                source, field = _GROWS[delta["type"]]
                self._pieces.setdefault((event["index"], field), []).append(delta[source])
                self.token("" if field == "signature" else delta[source], answer=field == "text")
        elif kind == "content_block_start":
            block = self._blocks[event["index"]] = event["content_block"]
            if block.get("text"):
                self.token(block["text"])
        elif kind == "message_start":
            self.statement.take(event["message"])
        elif kind == "message_delta":
            self._reason = event["delta"].get("stop_reason") or self._reason
            self.statement.take(event)
        elif kind == "message_stop":
            self.ended = True
        elif kind == "error" or event.get("error"):
            raise errors.from_payload(event)
        return kind != "ping"

    def reply(self) -> Reply:
        if not (self.ended or self._reason):
            raise codec.cut_short()
        for (index, field), pieces in self._pieces.items():
            block = self._blocks[index]
            start = "" if field == "input" else block.get(field) or ""  # An input starts as {}.
            block[field] = start + "".join(pieces)
        blocks = list(self._blocks.values())
        texts = [block["text"] for block in blocks if block["type"] == "text"]
        calls = [
            ToolCall(block.get("id") or "", block["name"], codec.as_text(block.get("input")))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        keep: Json = {}
        if any(block["type"] not in ("text", "tool_use") for block in blocks):
            keep = {"blocks": list(map(_emptied, blocks)), "lengths": list(map(len, texts))}
        return self.build("".join(texts), calls, self.statement.usage(), self._reason, keep)


@dataclass(eq=False)
class AnthropicMessages(HttpModel):
    """Any server with `/v1/messages`. `cache=False` turns prompt caching off."""

    _: KW_ONLY
    cache: bool = True

    vendor = "anthropic"
    default_url = "https://api.anthropic.com"
    path = "/messages"
    reader = _MessagesReader
    cap_settings = ("max_tokens",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_output_tokens = self.max_output_tokens or _DEFAULT_OUTPUT_TOKENS

    @property
    def min_output_tokens(self) -> int:
        """The cap has to be above the budget for thinking."""
        return 1 + (codec.count(self.settings.get("thinking"), "budget_tokens") or 0)

    def authorize(self, key: str) -> dict[str, str]:
        return {"anthropic-version": "2023-06-01", **({"x-api-key": key} if key else {})}

    def full_path(self, base: URL) -> str:
        # Anthropic's own base URLs stop short of the version, and other servers' include it.
        versioned = base.path.rstrip("/").endswith(("/v1", "/v1/messages"))
        return self.path if versioned else f"/v1{self.path}"

    def encode(self, request: Request, wire: Wire) -> Json:
        system, turns = codec.split_system(request.messages)
        messages: list[Json] = []
        for turn in turns:
            role = "assistant" if turn.role == "assistant" else "user"
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": []})
            messages[-1]["content"] += _blocks(turn, wire.origin)
        body: Json = {"max_tokens": request.max_output_tokens, "messages": messages}
        if system:
            body["system"] = [{"type": "text", "text": system}]
        if request.tools:
            body["tools"] = [codec.tool_fields(tool, "input_schema") for tool in request.tools]
        if self.cache:  # One mark for what all runs share, and one for this run's next turn.
            for blocks in (body.get("system") or body.get("tools"), messages[-1]["content"]):
                if blocks:
                    blocks[-1] = {**blocks[-1], **_CACHE}
        return body


def _blocks(message: Message, origin: str) -> list[Json]:
    if message.role == "tool":
        id = _id(message.tool_call_id or "")
        return [{"type": "tool_result", "tool_use_id": id, "content": message.content}]
    uses = (
        {
            "type": "tool_use",
            "id": _id(call.id),
            "name": call.name,
            "input": codec.parse_object(call.arguments) or {},
        }
        for call in message.tool_calls
    )
    kept = codec.kept(message, origin)
    blocks: list[Json] = []
    texts = codec.pieces(message.content, kept)
    for block in kept.get("blocks", ()):
        if block["type"] == "tool_use":
            blocks += islice(uses, 1)
        else:
            blocks.append({**block, "text": next(texts)} if block["type"] == "text" else block)
    blocks += [{"type": "text", "text": next(texts)}, *uses]  # What had no place there.
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _emptied(block: Json) -> Json:
    if block["type"] == "tool_use":
        return {"type": "tool_use"}
    return {**block, "text": ""} if block["type"] == "text" else block


def _id(id: str) -> str:
    """Another provider's ids may have characters that this one refuses."""
    return _NOT_IN_AN_ID.sub("_", id)
