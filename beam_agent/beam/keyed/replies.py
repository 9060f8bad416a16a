"""The model hook that gives a retried activation the replies that it had the first time."""

from hashlib import blake2b
from typing import Any

from pydantic_core import to_json

from ...guard.hooks import Proceed
from ...guard.turn import ModelContext
from ...models.protocol import Reply, Request
from ..values import adapter
from .replay import Replay


async def replay_reply(
    replay: Replay, request: Request, proceed: Proceed, context: ModelContext[Any]
) -> Reply:
    async def ask() -> bytes:
        return to_json(await proceed(request), fallback=repr)

    question = to_json([context.model, request.messages, request.tools], fallback=repr)
    stored = await replay.recall(blake2b(question).hexdigest(), ask)
    # Decoded the first time too, so that a replay has the same content as the original.
    reply: Reply = adapter(Reply).validate_json(stored)
    return reply
