"""Stands between an activation and its models, to replay their replies and measure the calls."""

import functools
from dataclasses import dataclass
from hashlib import blake2b
from time import monotonic_ns
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from ...agent.replies import finish_reason, to_message
from ...messages import ToolCall
from ...models.policies import Route
from ...models.protocol import ModelError, Reply, Request
from ...usage import Usage
from .replay import Replay


@dataclass(slots=True)
class ModelCall:
    """One attempt, on the `monotonic_ns` clock. `usage` is what it was billed for."""

    model: str
    started: int
    ended: int | None = None
    cache_hit: bool = True
    usage: Usage | None = None
    error_type: str | None = None


class Meter:
    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.calls: list[ModelCall] = []

    def wrap(self, routes: list[Route]) -> list[Route]:
        # Under the first model's name, so that a fallback's reply is found before any call.
        return [route._replace(model=_Metered(self, route, routes[0].name)) for route in routes]


class _Malformed(Exception):
    """Carries a reply past the cache, for the loop to classify."""


class _Metered:
    def __init__(self, meter: Meter, route: Route, asked_of: str) -> None:
        self.name = route.name
        self._meter = meter
        self._model = route.model
        self._asked_of = asked_of

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def chat(self, request: Request) -> Reply:
        call = ModelCall(self.name, monotonic_ns())
        asked = to_json([self._asked_of, request.messages, request.tools], fallback=repr)
        try:
            ask = functools.partial(self._ask, request, call)
            stored = await self._meter.replay.recall(blake2b(asked).hexdigest(), ask)
        except _Malformed as malformed:
            return malformed.args[0]  # type: ignore[no-any-return]
        if call.cache_hit:
            call.ended = monotonic_ns()
            self._meter.calls.append(call)
        # Decoded the first time too, so that a replay can't be told from the original.
        return _adapter().validate_json(stored)

    async def _ask(self, request: Request, call: ModelCall) -> bytes:
        call.started, call.cache_hit, call.error_type = monotonic_ns(), False, "exception"
        self._meter.calls.append(call)
        try:
            reply = await self._model.chat(request)
        except ModelError as error:
            call.error_type, call.usage = error.kind.value, error.usage
            raise
        finally:
            call.ended = monotonic_ns()
        try:
            stored = _encode(reply)
        except (TypeError, ValueError):
            call.error_type = "unexpected_result"
            raise _Malformed(reply) from None
        call.error_type, call.usage = None, reply.usage
        return stored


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
