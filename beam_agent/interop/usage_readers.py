"""Reading only what a request has used, for the APIs whose calls are no turns of a run."""

from ..models.formats.codec import count
from ..models.formats.statements import OpenAIStatement
from ..models.http.reader import Json, Reader
from ..models.protocol import Reply
from ..usage import UNKNOWN, Usage


class UsageReader(Reader):
    statement_kind = OpenAIStatement
    _was_cut_off = False

    def whole(self, body: Json) -> None:
        self.event(body)
        self.ended = True

    def event(self, event: Json) -> bool:
        self.statement.take(event)
        for choice in event.get("choices") or ():
            self.token(choice.get("text") or "")  # For an estimate, if no usage comes.
            self._was_cut_off |= choice.get("finish_reason") == "length"
        return True

    def reply(self) -> Reply:
        reason = "length" if self._was_cut_off else None
        return Reply("", usage=self.statement.usage(), finish_reason=reason)


class ImagesReader(UsageReader):
    def whole(self, body: Json) -> None:
        super().whole(body)
        # The estimate, for a model that reports no usage.
        self.progress.output_tokens = (self.cap or 0) * len(body.get("data") or ())

    def reply(self) -> Reply:
        reply = super().reply()
        if reply.usage and reply.usage.output_tokens:
            self.progress.receipt.media = {"output_image": reply.usage.output_tokens}
        return reply


class EmbeddingsReader(UsageReader):
    _usage = Usage(None, 0)

    def whole(self, body: Json) -> None:
        super().whole(body)
        stated = self.statement.usage() or UNKNOWN
        tokens = (
            stated.input_tokens
            or count(body.get("usage"), "total_tokens")
            or count(body.get("usageMetadata"), "promptTokenCount")
        )
        self._usage = Usage(tokens or None, 0, cost_nano_usd=stated.cost_nano_usd)

    def reply(self) -> Reply:
        return Reply("", usage=self._usage)
