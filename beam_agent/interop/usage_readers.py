"""Reading only what a request has used, for the APIs whose calls are no turns of a run."""

from ..models.formats.codec import count
from ..models.formats.statements import OpenAIStatement
from ..models.http.reader import Json, Reader
from ..models.protocol import Reply
from ..usage import UNKNOWN, Usage


class UsageReader(Reader):
    statement_kind = OpenAIStatement

    def whole(self, body: Json) -> None:
        self.event(body)
        self.ended = True

    def event(self, event: Json) -> bool:
        self.statement.take(event)
        for choice in event.get("choices") or ():  # For an estimate, if no usage comes.
            self.token(choice.get("text") or "")
        return True

    def reply(self) -> Reply:
        return Reply("", usage=self.statement.usage())


class ImagesReader(UsageReader):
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
