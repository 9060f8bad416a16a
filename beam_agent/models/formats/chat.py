"""OpenAI's Chat Completions format, which most other servers speak too."""

import os
import re
from collections.abc import Container, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ...files import IMAGES, PDF, File
from ...messages import Message, Part, ToolCall
from ..http import errors
from ..http.memo import Memo, Wire
from ..http.reader import Json, Reader
from ..protocol import ModelError, Reply, Request, ToolSpec
from ..refusals import unless_among
from ..tab import Progress
from . import codec, strict_servers
from .constraints import OPENAI_HOSTS
from .cut_prompts import check_prompt_was_whole
from .dialects import OPENAI
from .reasoning import ReasoningModel
from .statements import OpenAIStatement

_RUNS_TOOLS = re.compile(r"openrouter|groq")
"""The format has no provider tools, but these providers have each added their own."""
_NO_CALL_POSSIBLE = (
    "output_mode is 'native', but this server can't call a tool while it enforces a schema, so its "
    "answer is a guess. Use 'auto'"
)
_OLLAMA = "fp_ollama"
"""The `system_fingerprint` of each of Ollama's replies."""
_FORMAT_SETTINGS = re.compile(r"response_format|json_schema|grammar|structured_outputs|guided_\w+")


@dataclass(slots=True)
class _Call:
    """A tool call, or a stream's fragment of one. Its `arguments` come in pieces."""

    id: str
    name: str
    arguments: list[str]
    extra: Any

    @staticmethod
    def of(given: Json) -> "_Call":
        function = given.get("function") or {}
        id, name = str(given.get("id") or ""), str(function.get("name") or "")
        arguments = codec.as_text(function.get("arguments"))
        return _Call(id, name, [arguments], given.get("extra_content") or None)

    def text(self) -> str:
        return "".join(self.arguments)

    def is_followed_by(self, fragment: "_Call") -> bool:
        """Say whether a fragment with this call's index, or none, belongs to another call."""
        if fragment.id and self.id and fragment.id != self.id:
            return bool(fragment.name or not fragment.text())
        restarts = fragment.name and fragment.text().startswith("{")
        return bool(restarts and codec.parse_object(self.text()) is not None)

    def extend(self, fragment: "_Call") -> None:
        self.id, self.name = self.id or fragment.id, self.name or fragment.name
        self.arguments += fragment.arguments
        self.extra = fragment.extra or self.extra


class _ChatReader(Reader):
    statement_kind = OpenAIStatement

    def __init__(self, origin: str, streamed: bool, request: Request, progress: Progress) -> None:
        super().__init__(origin, streamed, request, progress)
        # llama.cpp and Ollama enforce a schema with a grammar, which rules out any tool call.
        has_both = request.output is not None and bool(request.tools)
        self._may_be_kept_from_calling = has_both and request.messages[-1].role != "tool"
        self._is_under_a_grammar = False
        self._prompt, self._server = request.messages, None
        self._text: list[str] = []
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._by_id: dict[str, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[list[Json]] = []
        self._extra: Any = None
        self._reason: str | None = None
        self._refused = False

    def whole(self, body: Json) -> None:
        choice = self._choice(body)
        if choice is None:
            raise ModelError("invalid_response", "the reply has no choices")
        message, self._server = choice["message"], body.get("system_fingerprint")
        self._text.append(_text(message.get("content")))
        self._calls = list(map(_Call.of, _calls_in(message)))
        called = "".join([call.name + call.text() for call in self._calls])
        self.progress.pieces.append(self._text[0] + called + self._take_others(message))
        self.ended = True

    def event(self, event: Json) -> bool:
        choice = self._choice(event)
        if choice is None:
            self._server = event.get("system_fingerprint")
            return bool(event.get("usage"))
        delta = choice.get("delta") or {}
        if text := _text(delta.get("content")):
            self._text.append(text)
            self.token(text)
        only_text = len(delta) == 1 and "content" in delta  # As nearly all are.
        if not only_text:
            called = "".join(map(self._take_fragment, _calls_in(delta)))
            if other := called + self._take_others(delta):
                self.token(other, answer=False)
        return True

    def reply(self) -> Reply:
        if not (self.ended or self._reason):
            raise codec.cut_short()
        usage = self.statement.usage()
        codec.check_ending(self._reason, usage)
        if self._server == _OLLAMA and usage:
            check_prompt_was_whole(self._prompt, usage)
        if self._is_under_a_grammar and not self._calls:
            raise ModelError("invalid_request", _NO_CALL_POSSIBLE, usage=usage)
        fields: Json = {name: "".join(parts) for name, parts in self._reasoning.items()}
        if self._details:
            fields["reasoning_details"] = list(map(_join_detail, self._details))
        if self._extra:
            fields["extra_content"] = self._extra
        extras = [call.extra for call in self._calls]
        keep: Json = {"fields": fields, "calls": extras} if fields or any(extras) else {}
        if self._refused:
            keep["refused"] = True
        calls = [ToolCall(call.id, call.name, call.text()) for call in self._calls]
        reason = "content_filter" if self._refused else self._reason
        return self.build("".join(self._text), calls, usage, reason, keep)

    def _choice(self, body: Json) -> Json | None:
        if not isinstance(body, dict) or body.get("error") or body.get("object") == "error":
            raise errors.from_payload(body)
        self.statement.take(body)
        if self._may_be_kept_from_calling:  # These are how llama.cpp and Ollama sign their replies.
            signed = "timings" in body or body.get("system_fingerprint") == _OLLAMA
            self._is_under_a_grammar |= signed
        for choice in body.get("choices") or ():
            if not choice.get("index"):
                if choice.get("error"):
                    raise errors.from_payload(choice)
                said, native = choice.get("finish_reason"), choice.get("native_finish_reason")
                if said or native:  # A gateway may say "stop" of a reply that its provider cut off.
                    fault = codec.first_fault(self._reason, native)
                    self._reason = fault or said or self._reason
                return choice  # type: ignore[no-any-return]
        return None

    def _take_others(self, message: Json) -> str:
        """Take all but the text and the calls of a message or a delta. Return its reasoning."""
        for name in strict_servers.REASONING_FIELDS:
            if isinstance(message.get(name), str):
                self._reasoning.setdefault(name, []).append(message[name])
        for detail in message.get("reasoning_details") or ():
            if self._details and _continues(self._details[-1][-1], detail):
                self._details[-1].append(detail)
            else:
                self._details.append([detail])
        self._extra = message.get("extra_content") or self._extra
        if transcript := (message.get("audio") or {}).get("transcript"):
            self._text.append(transcript)
        if message.get("refusal"):
            self._refused = True
            self._text.append(message["refusal"])
        return str(next(filter(None, map(message.get, strict_servers.REASONING_FIELDS)), ""))

    def _take_fragment(self, given: Json) -> str:
        """Add a streamed fragment to its call. Return what it has of the name and the arguments."""
        fragment, index = _Call.of(given), given.get("index")
        call = self._by_index.get(index)
        if index is None and fragment.id:
            call = self._by_id.get(fragment.id, call)
        if call is None or call.is_followed_by(fragment):
            self._calls.append(call := fragment)
        else:
            call.extend(fragment)
        self._by_index[index] = self._by_index[None] = self._by_id[call.id] = call
        return fragment.name + fragment.text()


def _calls_in(message: Json) -> Sequence[Json]:
    if calls := message.get("tool_calls"):
        return calls  # type: ignore[no-any-return]
    legacy = message.get("function_call")
    return [{"function": legacy}] if legacy and any(legacy.values()) else ()


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(part["text"] for part in content if part["type"] == "text")


def _continues(last: Json, detail: Json) -> bool:
    """OpenRouter streams a reasoning block as fragments, of which the last has the signature."""
    same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
    return same and "data" not in detail and not last.get("signature")


def _join_detail(fragments: list[Json]) -> Json:
    joined = {**fragments[0], **{k: v for part in fragments for k, v in part.items() if v}}
    for key in ("text", "summary"):
        if joined.get(key):
            joined[key] = "".join(part.get(key) or "" for part in fragments)
    return joined


@dataclass(eq=False)
class OpenAIChat(ReasoningModel):
    """A model on any server that has OpenAI's `/chat/completions`, as `"openai:NAME"` makes.

    Without a `base_url`, it reads `OPENAI_API_KEY` and `OPENAI_BASE_URL`.
    """

    _: KW_ONLY
    stream_usage: bool = True
    """Whether to ask the server to report a stream's usage."""

    vendor = "openai"
    default_url = "https://api.openai.com/v1"
    path = "/chat/completions"
    reader = _ChatReader
    cap_settings = ("max_tokens", "max_completion_tokens")
    dialect = OPENAI
    first_party_hosts = OPENAI_HOSTS

    @property
    def provider_tool_format(self) -> object:
        url = self.base_url or os.environ.get(f"{self.vendor.upper()}_BASE_URL", "")
        found = _RUNS_TOOLS.search(f"{self.provider} {url}")
        return found and found[0]

    def sets_own_format(self) -> bool:
        return any(map(_FORMAT_SETTINGS.fullmatch, self.settings))

    def refuses(self, file: File) -> str | None:
        """Return why this format can't take `file`, or None if it can."""
        return unless_among(file, (*IMAGES, PDF), ("http", "https") if file.is_image else ())

    def encode(self, request: Request, wire: Wire, memo: Memo) -> Json:
        system, turns = memo.turns(request.messages, wire)
        opening = [{"role": "system", "content": memo.text(system)}] if system else []
        body: Json = {"messages": opening + turns.items()}
        tools = [memo.tools(request.tools, _tool)] if request.tools else []
        if tools or request.provider_tools:
            body["tools"] = [*tools, *(tool.spec for tool in request.provider_tools)]
        if choice := request.tool_choice:
            named = {"type": "function", "function": {"name": choice}}
            body["tool_choice"] = choice if choice == "required" else named
        if form := self.form_in(request):
            body["response_format"] = {"type": "json_schema", "json_schema": form.for_openai()}
        if request.max_output_tokens is not None:
            body[self._cap_name(wire)] = request.max_output_tokens
        if wire.streamed and self.stream_usage and "stream_options" not in wire.refused:
            body["stream_options"] = {"include_usage": True}
        return body

    def encode_exchange(self, messages: list[Message], wire: Wire) -> list[Json]:
        turns = codec.with_files_moved(codec.turns_in(messages, wire.origin))
        return strict_servers.apply([_encode(turn, wire) for turn in turns], wire.refused)

    def refused_field(self, complaint: str, body: Json) -> str | None:
        if rule := strict_servers.named_by(complaint):
            return rule
        optional = ("stream_options", *self.cap_settings)
        return next((name for name in optional if name in body and name in complaint), None)

    @staticmethod
    def without_reasoning(kept: Json) -> Json:
        return {}

    @classmethod
    def cap_names(cls, host: str, settings: Container[str]) -> tuple[str, str]:
        """Return the output cap's two names, the one to try first before the other."""
        # OpenAI refuses the old name with an error, but others silently ignore the new one.
        old, new = cls.cap_settings
        modern = new in settings or host.endswith((".openai.com", ".azure.com"))
        return (new, old) if modern else (old, new)

    def _cap_name(self, wire: Wire) -> str:
        preferred, other = self.cap_names(wire.host, self.settings)
        return other if preferred in wire.refused else preferred


def _tool(tool: ToolSpec) -> Json:
    return {"type": "function", "function": codec.tool_fields(tool, "parameters")}


def _part(part: Part, host: str) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.is_image:
        return {"type": "image_url", "image_url": {"url": codec.url_of(part)}}
    if host.endswith(".mistral.ai"):
        return {"type": "document_url", "document_url": codec.url_of(part)}
    return {"type": "file", "file": codec.pdf_fields(part)}


def _encode(message: Message, wire: Wire) -> Json:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.content}
    if message.files:
        return {"role": "user", "content": [_part(part, wire.host) for part in message.parts]}
    encoded: Json = {"role": message.role, "content": message.content}
    if message.tool_calls:
        encoded["content"] = message.content or None
        encoded["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": codec.sendable_name(call),
                    "arguments": codec.sendable_arguments(call),
                },
            }
            for call in message.tool_calls
        ]
    if kept := codec.kept(message, wire.origin):
        encoded.update(kept.get("fields", ()))
        for call, extra in zip(encoded.get("tool_calls", ()), kept.get("calls", ()), strict=False):
            if extra:
                call["extra_content"] = extra
    return encoded
