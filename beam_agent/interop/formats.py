"""What the guard needs of each wire format, besides the reader that our own models use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from ..messages import ToolCall
from ..models.formats.anthropic import AnthropicMessages
from ..models.formats.chat import OpenAIChat
from ..models.formats.codec import as_text, count
from ..models.formats.gemini import Gemini
from ..models.formats.responses import LEAST_CAP, OpenAIResponses
from ..models.http.model import HttpModel
from ..models.http.reader import Json, Reader
from .usage_readers import EmbeddingsReader, ImagesReader, UsageReader

_NAME_IN_A_PATH = re.compile(r"(.*?)/(?:tunedModels|models|endpoints)/([^:]+):(\w+)")
_PROMPT_FIELDS = (
    *("instructions", "system", "systemInstruction"),
    *("messages", "input", "contents"),
    *("tools", "functions"),
    *("response_format", "text", "output_config", "output_format"),
)
_GEMINIS_SCHEMAS = ("responseSchema", "responseJsonSchema")
_IMAGE_TOKENS = 7000
"""About what OpenAI's models use for an image of a usual size, at high quality."""


class Result(NamedTuple):
    """A tool's result in a request. It has its call's `id`, or else its `name`."""

    id: object
    name: object
    text: str


def take_call(calls: list[ToolCall], result: Result) -> ToolCall | None:
    """Remove and return the call that `result` answers: by id, else by name, else the oldest.

    Some formats have no ids, and some frameworks replace them.
    """
    by_id = [call for call in calls if call.id == result.id]
    by_name = [call for call in calls if call.name == result.name]
    return calls.pop(calls.index((by_id or by_name or calls)[0])) if calls else None


class Format(ABC):
    """How to read one API's requests and replies, whose fields may hold values of any type.

    A request is of this format only if it has one of the fields in `marks`.
    Every event with a tool call has `call_word` in it, so most needn't be searched for one.
    A call that `is_turn` counts towards its run's `max_iterations`.
    """

    model: type[HttpModel]
    marks: tuple[str, ...]
    call_word = b"_call"
    is_turn = True

    @property
    def reader(self) -> type[Reader]:
        return self.model.reader

    @abstractmethod
    def calls(self, event: Json) -> Iterable[Hashable]:
        """Yield a key for each call to a client's tool that a reply or a stream's event has."""

    @abstractmethod
    def results(self, body: Json) -> Iterable[Result]:
        """Yield the tools' results that have come since the model's last reply, in order."""

    def prompt(self, body: Json) -> list[Any]:
        """Return the parts of a request that its input tokens come from."""
        return [body[name] for name in _PROMPT_FIELDS if body.get(name)]

    def finishes_a_call(self, event: Json) -> bool:
        """Say whether a stream's event, after a call has begun, may let the caller run it."""
        return True

    def cap(self, body: Json) -> int | None:
        return count(body, *self.model.cap_settings)

    def unstated_cap(self, host: str) -> int | None:
        """Return the cap that this host gives a request which has none, if it is known to."""
        return None

    def with_cap(self, body: Json, name: str, cap: int) -> Json:
        return {**body, name: cap}

    def cap_names(self, body: Json, host: str) -> Iterable[str]:
        """Return the names to try for the output cap, the likeliest first."""
        return self.model.cap_settings

    def least_cap(self, body: Json) -> int:
        return 1

    def choices(self, body: Json) -> int:
        """Return how many replies the request asks for, each of which may reach the cap."""
        return 1

    def hides_usage(self, body: Json) -> bool:
        """Say whether the reply will have no usage unless `stream_options` asks for it."""
        return False

    def in_background(self, body: Json) -> bool:
        """Say whether the provider will go on writing the reply once we have hung up."""
        return False

    def is_pending(self, reply: Json) -> bool:
        """Say whether the provider is still writing the reply, which is to be fetched later."""
        return False


class Chat(Format):
    model, marks = OpenAIChat, ("messages",)

    def calls(self, event: Json) -> Iterator[Hashable]:
        for choice in event.get("choices") or ():
            message = choice.get("delta") or choice.get("message") or {}
            if calls := message.get("tool_calls"):
                for position, call in enumerate(calls):
                    yield choice.get("index"), call.get("index", position)
            elif (message.get("function_call") or {}).get("name"):
                yield choice.get("index"), 0

    def results(self, body: Json) -> Iterator[Result]:
        for message in _since_reply(body["messages"]):
            if message.get("role") in ("tool", "function"):
                text = as_text(message.get("content"))
                yield Result(message.get("tool_call_id"), message.get("name"), text)

    def finishes_a_call(self, event: Json) -> bool:
        return any(choice.get("finish_reason") for choice in event.get("choices") or ())

    def cap_names(self, body: Json, host: str) -> Iterable[str]:
        own = [name for name in self.model.cap_settings if count(body, name)]
        return own or OpenAIChat.cap_names(host, ())

    def choices(self, body: Json) -> int:
        return count(body, "n") or 1

    def hides_usage(self, body: Json) -> bool:
        options = body.get("stream_options") or {}
        asks = not isinstance(options, dict) or options.get("include_usage")
        return bool(body.get("stream")) and not asks


class Responses(Format):
    model, marks = OpenAIResponses, ("input", "model", "prompt")
    _CLIENTS_CALLS = frozenset(
        f"{kind}_call"
        for kind in ("function", "custom_tool", "computer", "local_shell", "shell", "apply_patch")
    )

    def calls(self, event: Json) -> Iterator[Hashable]:
        return (item.get("call_id") for item in self._call_items(event))

    def finished_calls(self, event: Json) -> list[ToolCall]:
        """Return the calls to functions whose arguments are whole."""
        return [
            ToolCall(str(item.get("call_id")), str(item.get("name")), str(item["arguments"]))
            for item in self._call_items(event)
            if item.get("arguments") and item.get("status") in (None, "completed")
        ]

    def _call_items(self, event: Json) -> list[Json]:
        if "delta" in event:
            return []
        items = (event.get("response") or event).get("output") or [event.get("item") or {}]
        return [item for item in items if item.get("type") in self._CLIENTS_CALLS]

    def results(self, body: Json) -> Iterator[Result]:
        for item in _since_reply(body.get("input")):
            if str(item.get("type")).endswith("_call_output"):
                yield Result(item.get("call_id"), None, as_text(item.get("output")))

    def finishes_a_call(self, event: Json) -> bool:
        return str(event.get("type")).endswith(".done")

    def least_cap(self, body: Json) -> int:
        return LEAST_CAP

    def in_background(self, body: Json) -> bool:
        return bool(body.get("background"))

    def is_pending(self, reply: Json) -> bool:
        return reply.get("status") in ("queued", "in_progress")


class Messages(Format):
    model, marks = AnthropicMessages, ("messages",)
    call_word = b"tool_use"

    def calls(self, event: Json) -> Iterator[Hashable]:
        if "delta" not in event:
            for block in event.get("content") or [event.get("content_block") or {}]:
                if block.get("type") == "tool_use":
                    yield block.get("id")

    def results(self, body: Json) -> Iterator[Result]:
        for message in _since_reply(body["messages"]):
            for block in _objects(message.get("content")):
                if block.get("type") == "tool_result":
                    yield Result(block.get("tool_use_id"), None, as_text(block.get("content")))

    def finishes_a_call(self, event: Json) -> bool:
        return event.get("type") in ("content_block_stop", "message_delta")

    def least_cap(self, body: Json) -> int:
        return AnthropicMessages.least_cap(body)


class GenerateContent(Format):
    model, marks = Gemini, ("contents",)
    call_word = b"functionCall"

    def calls(self, event: Json) -> Iterator[Hashable]:
        for candidate in event.get("candidates") or ():
            for part in (candidate.get("content") or {}).get("parts") or ():
                if (part.get("functionCall") or {}).get("name"):
                    yield object()  # Each comes once, and needn't have an id.

    def results(self, body: Json) -> Iterator[Result]:
        for content in _since_reply(body["contents"]):
            for part in _objects(content.get("parts")):
                if isinstance(result := part.get("functionResponse"), dict):
                    text = as_text(result.get("response"))
                    yield Result(result.get("id"), result.get("name"), text)

    def prompt(self, body: Json) -> list[Any]:
        settings = _objects([body.get("generationConfig")])
        schemas = (each.get(name) for each in settings for name in _GEMINIS_SCHEMAS)
        return [*super().prompt(body), *filter(None, schemas)]

    def cap(self, body: Json) -> int | None:
        return super().cap(body.get("generationConfig") or {})

    def with_cap(self, body: Json, name: str, cap: int) -> Json:
        return {**body, "generationConfig": {**(body.get("generationConfig") or {}), name: cap}}

    def choices(self, body: Json) -> int:
        return count(body.get("generationConfig"), "candidateCount") or 1


class NoTurn(Format):
    """An API that is billed by the token, but is no part of an agent's loop.

    Its `marks` are the fields that hold its input, with the main one first.
    """

    model: type[HttpModel] = OpenAIChat
    is_turn = False

    def calls(self, event: Json) -> Iterable[Hashable]:
        return ()

    def results(self, body: Json) -> Iterable[Result]:
        return ()

    def prompt(self, body: Json) -> list[Any]:
        """The input may be lists of token ids, as LangChain sends. Each counts as a short word."""
        given = body.get(self.marks[0])
        each = given if isinstance(given, list) else [given]
        ids = sum(len(one) if isinstance(one, list) else isinstance(one, int) for one in each)
        return ["word " * ids] if ids else [body[name] for name in self.marks if name in body]


class Completions(NoTurn):
    marks, reader = ("prompt", "suffix"), UsageReader

    def cap(self, body: Json) -> int | None:
        cap = count(body, "max_tokens")
        return None if cap is None else max(cap, 1)  # With 0, it only scores its prompt.

    def unstated_cap(self, host: str) -> int | None:
        return 16 if f".{host}".endswith(OpenAIChat.first_party_hosts) else None

    def choices(self, body: Json) -> int:
        """Each of a list of prompts gets its own replies. A list of token ids is one prompt."""
        given = body.get("prompt")
        prompts = sum(not isinstance(one, int) for one in given) if isinstance(given, list) else 1
        return max(prompts, 1) * (count(body, "best_of") or count(body, "n") or 1)

    def hides_usage(self, body: Json) -> bool:
        return _CHAT.hides_usage(body)


class Images(NoTurn):
    marks, reader = ("prompt",), ImagesReader

    def cap(self, body: Json) -> int:
        return _IMAGE_TOKENS

    least_cap = cap  # An image can't be capped, so it needs all of its room.

    def choices(self, body: Json) -> int:
        return count(body, "n") or 1


class Embeddings(NoTurn):
    marks: tuple[str, ...] = ("input",)
    reader = EmbeddingsReader

    def cap(self, body: Json) -> int:
        return 1  # Nothing is written, so no cap is added and next to none is reserved.


class EmbedContent(Embeddings):
    model, marks = Gemini, ("content", "requests")


_BY_ENDING: dict[str, Format] = {
    "/embeddings": Embeddings(),
    "/images/generations": Images(),
    "/chat/completions": (_CHAT := Chat()),
    "/completions": Completions(),
    "/responses": Responses(),
    "/messages": (_MESSAGES := Messages()),
}
_BY_METHOD: dict[str, Format] = {
    **dict.fromkeys(("generateContent", "streamGenerateContent"), GenerateContent()),
    **dict.fromkeys(("embedContent", "batchEmbedContents"), EmbedContent()),
    **dict.fromkeys(("rawPredict", "streamRawPredict"), _MESSAGES),  # Claude on Vertex AI.
}


class Path(NamedTuple):
    """What a URL's path says. `base` is the path less the model's `name`, if it has that."""

    format: Format
    base: str
    name: str | None = None


def read_path(path: str) -> Path | None:
    """Return None unless a model is called at this path."""
    path = path.rstrip("/")
    for ending, format in _BY_ENDING.items():
        if path.endswith(ending):
            return Path(format, path)
    if (found := _NAME_IN_A_PATH.fullmatch(path)) and found[3] in _BY_METHOD:
        base, name, method = found.groups()
        return None if name == "count-tokens" else Path(_BY_METHOD[method], base, name)
    return None


def _objects(values: Any) -> list[Json]:
    return [each for each in values if isinstance(each, dict)] if isinstance(values, list) else []


def _since_reply(turns: Any) -> list[Json]:
    """Return the turns that the caller has added since the model's last reply."""

    def is_callers(turn: Json) -> bool:
        said = turn.get("role") in ("assistant", "model")
        return not (said or str(turn.get("type")).endswith("_call"))

    latest_first = _objects(turns)[::-1]
    if latest_first and not is_callers(latest_first[0]):  # A prefill of the reply to come.
        del latest_first[0]
    return list(takewhile(is_callers, latest_first))[::-1]
