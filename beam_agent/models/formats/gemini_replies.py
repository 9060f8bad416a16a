"""Reading what Gemini's `generateContent` returns, whole or as a stream of partial replies."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from ...messages import Message, ToolCall
from ...usage import UNKNOWN, Usage
from ..endings import ending_of
from ..http import errors
from ..http.reader import Json, Reader, Statement
from ..protocol import ModelError, Reply, Request
from ..tab import Progress
from . import codec
from .codec import count

SIGNATURE = "thoughtSignature"
SERVER_STEPS = ("toolCall", "toolResponse")
_SERVER_WORK = {*SERVER_STEPS, "executableCode", "codeExecutionResult"}
# Later models needn't have a number in their name, so it is the earlier ones that are listed.
_BEFORE_3 = re.compile(r"gemini-([12]\.|pro$)|gemma-[1-3]")
_STANDARD_COUNTS = ("promptTokenCount", "candidatesTokenCount", "totalTokenCount")
_VERTEX_TIERS = {
    "ON_DEMAND": "standard",
    "ON_DEMAND_FLEX": "flex",
    "ON_DEMAND_PRIORITY": "priority",
}


def is_before_3(model: object) -> bool:
    return bool(_BEFORE_3.search(str(model)))


def is_answer(part: Json) -> bool:
    return "text" in part and not part.get("thought")


class GeminiStatement(Statement):
    """Takes a reply or a chunk. A stream's counts are running totals, and final only at its end."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(progress)
        self._usage: Json = {}

    def take(self, holder: Json) -> None:
        usage, progress = self._usage, self.progress
        self.receipt.model = holder.get("modelVersion") or self.receipt.model
        if not (news := holder.get("usageMetadata")):
            return
        usage.update(news)
        tier = usage.get("serviceTier") or _VERTEX_TIERS.get(usage.get("trafficType", ""))
        if isinstance(tier, str):
            self.receipt.terms["service_tier"] = tier.lower()
        # Thinking is counted as it goes on, though none of it may be shown.
        progress.output_tokens = max(progress.output_tokens, self._output())
        if self._input() != progress.usage.input_tokens:
            progress.usage = self.so_far()

    def usage(self) -> Usage | None:
        usage = self._usage
        if (given := self._input()) is None:
            return None
        prompt, fetched, cached, made = (
            _by_modality(usage.get(f"{name}TokensDetails"))
            for name in ("prompt", "toolUsePrompt", "cache", "candidates")
        )
        self.receipt.media = {
            "cache_audio_read": cached.get("AUDIO", 0),
            "output_image": made.get("IMAGE", 0),
            "output_video": made.get("VIDEO", 0),
        }
        details = {
            name: _by_modality(value) if isinstance(value, list) else value  # So that they add up.
            for name, value in usage.items()
            if name not in _STANDARD_COUNTS
        }
        return Usage(
            given,
            self._output(),
            cached_tokens=count(usage, "cachedContentTokenCount"),
            reasoning_tokens=count(usage, "thoughtsTokenCount"),
            input_audio_tokens=prompt.get("AUDIO", 0) + fetched.get("AUDIO", 0) or None,
            output_audio_tokens=made.get("AUDIO"),
            details=details or None,
        )

    def so_far(self) -> Usage:
        if (given := self._input()) is None:
            return UNKNOWN
        return Usage(given, cached_tokens=count(self._usage, "cachedContentTokenCount"))

    def _input(self) -> int | None:
        """What the server's own tools fetched is billed as input too."""
        prompt = count(self._usage, "promptTokenCount")
        return prompt + (count(self._usage, "toolUsePromptTokenCount") or 0) if prompt else None

    def _output(self) -> int:
        """Google leaves out a count that is zero."""
        answer = count(self._usage, "candidatesTokenCount") or 0
        return answer + (count(self._usage, "thoughtsTokenCount") or 0)


def _by_modality(counts: object) -> dict[str, int]:
    tokens: dict[str, int] = {}
    for each in counts if isinstance(counts, list) else ():
        if found := count(each, "tokenCount"):
            modality = str(each.get("modality"))
            tokens[modality] = tokens.get(modality, 0) + found
    return tokens


class GeminiReader(Reader):
    """No event marks a stream's end, and usage or even text may follow a finish reason."""

    statement_kind = GeminiStatement

    def __init__(self, origin: str, streamed: bool, request: Request, progress: Progress) -> None:
        super().__init__(origin, streamed, request, progress)
        self._messages = request.messages
        self._parts: list[Json] = []
        self._candidate: Json = {}
        self._reason: str | None = None
        self._blocked: str | None = None
        self._grounding: Json = {}
        self._queries: set[str] = set()

    def whole(self, body: Json | list[Json]) -> None:
        # A gateway that drops `alt=sse` from the URL gets a stream's chunks as one array.
        for chunk in body if isinstance(body, list) else [body]:
            self._take(chunk)
        if not self.progress.output_tokens:
            self.progress.pieces += map(_written, self._parts)
        if not (self._candidate or self._blocked or self.statement.usage()):
            raise ModelError("invalid_response", "the reply has no candidates")
        self.ended = not isinstance(body, list)

    def event(self, event: Json) -> bool:
        before = self.progress.output_tokens
        for part in self._take(event):
            self.token(_written(part), answer=is_answer(part))
        if self.progress.output_tokens > before:  # The server's count includes these parts.
            self.progress.pieces.clear()
        return bool(event.get("candidates") or event.get("usageMetadata"))

    def reply(self) -> Reply:
        usage = self.statement.usage()
        if self._blocked:
            said = f"the prompt was blocked: {self._blocked}"
            raise ModelError("content_filter", said, usage=usage)
        if not (self.ended or self._reason):
            raise codec.cut_short()
        try:
            codec.check_ending(self._reason, usage)
        except ModelError as error:
            if why := self._candidate.get("finishMessage"):
                error.message += f" ({why})"
            raise
        parts = _joined(self._parts)
        if any((part.get("functionCall") or {}).get("willContinue") for part in parts):
            said = "a call came in fragments: take streamFunctionCallArguments out of the settings"
            raise ModelError("invalid_response", said, usage=usage)
        texts = [part["text"] for part in parts if is_answer(part)]
        calls = [
            ToolCall(call.get("id") or "", call.get("name") or "", codec.as_text(call.get("args")))
            for part in parts
            if (call := part.get("functionCall")) is not None
        ]
        text, keep = "".join(texts), Json()
        if not (calls or text.strip()) and ending_of(self._reason) == "stop":
            if any("inlineData" in part and not part.get("thought") for part in parts):
                said = "the reply is a generated file with no text, which a run can't return"
                raise ModelError("invalid_response", said, usage=usage)
            if any(_SERVER_WORK.intersection(part) for part in parts):
                self._reason, keep["paused"] = "paused", True  # A retry would rerun those tools.
        if self._reason == "CONTINUATION" and self._candidate.get("continuationToken"):
            keep["continuation"] = self._candidate["continuationToken"]
        if self._grounding:
            keep["grounding"] = self._grounding
        places = list(map(_emptied, parts))
        if keep or any(place not in ({"text": ""}, {"functionCall": {}}) for place in places):
            keep.update(parts=places, lengths=list(map(len, texts)))
        return self.build(text, calls, usage, self._reason, keep)

    def _take(self, chunk: Json) -> list[Json]:
        """Return the chunk's parts."""
        if not isinstance(chunk, dict) or chunk.get("error"):
            raise errors.from_payload(chunk)
        self.statement.take(chunk)
        if feedback := chunk.get("promptFeedback"):
            said = feedback.get("blockReason"), feedback.get("blockReasonMessage")
            self._blocked = self._blocked or ", ".join(filter(None, said))
        for candidate in chunk.get("candidates") or ():
            if not candidate.get("index"):
                return self._take_candidate(candidate)
        return []

    def _take_candidate(self, candidate: Json) -> list[Json]:
        self._candidate.update(candidate)
        if (said := candidate.get("finishReason")) and said != "FINISH_REASON_UNSPECIFIED":
            self._reason = codec.first_fault(self._reason) or said
            self.may_end = True
        # In Google's JSON a null field is an absent one, and some gateways write them all out.
        parts = [
            {name: value for name, value in part.items() if value is not None}
            for part in (candidate.get("content") or {}).get("parts") or ()
        ]
        self._parts += parts
        queries = set(_queries_in(parts))
        if grounding := candidate.get("groundingMetadata"):
            queries.update(grounding.get("webSearchQueries") or ())
            queries.update(grounding.get("imageSearchQueries") or ())
            self._grounding.update(grounding)
            # These quote the answer's text, which a hook may redact.
            self._grounding.pop("groundingSupports", None)
            if any("maps" in source for source in grounding.get("groundingChunks") or ()):
                self.progress.receipt.fees["maps"] = 1
        self._queries.update(query for query in queries if query.strip())
        if self._queries and (queries or grounding):
            self.progress.receipt.fees["web_searches"] = self._billed_searches()
        return parts

    def _billed_searches(self) -> int:
        """Earlier models bill a prompt that found a page, and later ones each distinct query."""
        if is_before_3(self.progress.receipt.model or self._origin):
            return any("web" in source for source in self._grounding.get("groundingChunks") or ())
        return len(self._queries - _searched_already(self._messages, self._origin))


def _written(part: Json) -> str:
    text: str = part.get("text") or ""
    return text or codec.as_text(part.get("functionCall") or part.get("executableCode"))


def _queries_in(parts: Sequence[Json]) -> Iterator[str]:
    for part in parts:
        if (call := part.get("toolCall")) and "GOOGLE_SEARCH" in call.get("toolType", ""):
            yield from (call.get("args") or {}).get("queries") or ()


def _searched_already(messages: Sequence[Message], origin: str) -> set[str]:
    """An answer's grounding lists again what earlier replies to the same question searched for."""
    since_asked = takewhile(lambda message: message.role != "user", reversed(messages))
    kept = (codec.kept(message, origin).get("parts", ()) for message in since_asked)
    return {query for parts in kept for query in _queries_in(parts)}


def _joined(parts: list[Json]) -> list[Json]:
    """Join a stream's pieces of text. A signed part has to stay as it is, even an empty one."""
    runs: list[tuple[Json, list[str]]] = []
    for part in parts:
        if not part.keys() <= {"text", "thought"}:
            runs.append((part, []))
        elif text := part.get("text"):
            if not (runs and runs[-1][1] and is_answer(runs[-1][0]) == is_answer(part)):
                runs.append((part, []))
            runs[-1][1].append(text)
    return [{**part, "text": "".join(texts)} if texts else part for part, texts in runs]


def _emptied(part: Json) -> Json:
    """Leave out what the message itself holds. A call's id stays, since we may replace it there."""
    call: Any = part.get("functionCall")
    if call is not None:
        return {**part, "functionCall": {"id": call["id"]} if call.get("id") else {}}
    return {**part, "text": ""} if is_answer(part) else part
