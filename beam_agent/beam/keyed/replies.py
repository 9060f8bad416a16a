"""Gives a retried activation the model replies that it had the first time."""

import functools
from hashlib import blake2b
from time import monotonic_ns

from pydantic import TypeAdapter
from pydantic_core import to_json

from ...guard.replies import finish_reason, to_message
from ...messages import ToolCall
from ...models.policies import Route
from ...models.protocol import Reply, Request
from ..meter import ModelCall, Wrapper
from .replay import Replay


def replaying(routes: list[Route], replay: Replay, calls: list[ModelCall]) -> list[Route]:
    """Each hit is added to `calls`."""
    # Under the first model's name, so that a fallback's reply is found before any call.
    return [r._replace(model=_Replaying(r, calls, replay, routes[0].name)) for r in routes]


class _Malformed(Exception):
    """Carries a reply past the cache, for the loop to classify."""


class _Replaying(Wrapper):
    def __init__(self, route: Route, calls: list[ModelCall], replay: Replay, asked_of: str) -> None:
        super().__init__(route.model, route.name, calls)
        self._replay = replay
        self._asked_of = asked_of

    async def can_replay(self, request: Request) -> bool:
        return await self._replay.knows(self._question(request))

    async def chat(self, request: Request) -> Reply:
        started, asked = monotonic_ns(), False

        async def ask() -> bytes:
            nonlocal asked
            asked, reply = True, await self._model.chat(request)
            try:
                return _encode(reply)
            except (TypeError, ValueError):
                raise _Malformed(reply) from None

        try:
            stored = await self._replay.recall(self._question(request), ask)
        except _Malformed as malformed:
            return malformed.args[0]  # type: ignore[no-any-return]
        # Decoded the first time too, so that a replay has the same content as the original.
        reply = _adapter().validate_json(stored)
        if not asked:
            reply.replayed, reply.time_to_first_token = True, None
            self._calls.append(ModelCall(self.name, started, monotonic_ns(), cache_hit=True))
        return reply

    def _question(self, request: Request) -> str:
        asked = to_json([self._asked_of, request.messages, request.tools], fallback=repr)
        return blake2b(asked).hexdigest()


def _encode(reply: Reply) -> bytes:
    message = to_message(reply, 0, set())
    # Ids that the model left out are the loop's to make, from the reply's true position.
    calls = [
        ToolCall(made.id if given.id else "", made.name, made.arguments)
        for given, made in zip(reply.tool_calls or (), message.tool_calls, strict=True)
    ]
    plain = Reply(message.content, calls, reply.usage, finish_reason(reply), reply.provider_data)
    if isinstance(reply.time_to_first_token, float):
        plain.time_to_first_token = reply.time_to_first_token
    return to_json(plain, fallback=repr)


@functools.cache
def _adapter() -> TypeAdapter[Reply]:
    return TypeAdapter(Reply)
