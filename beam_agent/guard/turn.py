"""One model turn: its hooks, and inside them its attempts, retries, waits and fallbacks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Generic, Literal, TypeVar

from .. import events
from .._text import encodable, one_line
from ..events import ErrorType
from ..messages import Message
from ..models.policies import Route
from ..models.prices import find_prices
from ..models.protocol import ModelError, Reply, Request, ToolSpec
from ..models.tokens import Estimator
from . import replies
from .attempt import Attempt
from .budget import check_spendable
from .failures import Failure, Rejected, blame
from .hooks import Hook, chain
from .limits import MS, Breach
from .scope import Scope
from .spans import Fields
from .steps import ModelStep, WaitStep

_Deps = TypeVar("_Deps")
Shrink = Callable[[], Awaitable[Sequence[Message] | None]]
"""Returns a smaller context for a model that has found one too long, or None if there is none."""


@dataclass(frozen=True, slots=True)
class ModelContext(Generic[_Deps]):
    """A model hook's third argument. `model` names the first model, and `iteration` the turn."""

    deps: _Deps
    model: str
    iteration: int


class Refusal(Failure):
    """A model hook's `Rejected`: of the reply if it had one, and otherwise `of_request`."""

    of_request = False


async def start_routes(scope: Scope, routes: Sequence[Route]) -> list[Route]:
    """Read credentials and find prices. Raise if a limit on spending couldn't be held."""
    ledger, routes = scope.ledger, [route.start_run() for route in routes]
    needed = bool(ledger.allowances) and ledger.limits_cost()
    check_spendable(ledger.budgets)
    for route in routes:
        # Unless a limit rests on it, the price list is not worth a run's whole time.
        if route.binding or needed:
            found = await find_prices(route.prices, None if needed else scope.time_left_s() / 4)
            if needed and found is None:
                raise LookupError(
                    f"a cost limit needs a price for {route.name!r}; give the model `prices`"
                )
    return routes


class Turn:
    """`ask` returns the reply as the hooks leave it. Pass it to `conclude` once it is kept."""

    _attempts = _failures = _fallen_back = 0
    _last: Attempt | None = None
    _stopped: Failure | None = None
    _smaller: Sequence[Message] | None = None

    def __init__(
        self,
        scope: Scope,
        routes: Sequence[Route],
        estimator: Estimator,
        hooks: Sequence[Hook] = (),
        deps: Any = None,
        shrink: Shrink | None = None,
    ) -> None:
        scope.iterations += 1
        self._scope, self._routes, self._estimator = scope, routes, estimator
        self._hooks = (*hooks, *scope.host.model_hooks) if scope.host else hooks
        self._iteration, self._deps, self._shrink = scope.iterations, deps, shrink

    async def ask(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> Message:
        listener = self._scope.listener
        while True:
            request = Request(list(messages), tools, listener.on_delta if listener else None)
            try:
                if self._hooks:
                    return await self._through_hooks(request)
                await self._ask_routes(request)
                assert self._last and self._last.message
                return self._last.message
            except ModelError as error:
                if self._smaller is None:
                    tries = f" after {self._attempts} attempts" if self._attempts > 1 else ""
                    reason = f"{self._routes[self._fallen_back].name} failed{tries}: {error}"
                    raise Failure(ErrorType.EXECUTION_FAILED, one_line(reason)) from None
            # From the top, so that the hooks see the smaller context too.
            messages, self._smaller = self._smaller, None

    def conclude(self, message: Message) -> ModelStep:
        """Put the reply on its step, and return that. Raise if the reply was cut off."""
        attempt = self._last
        assert attempt is not None
        attempt.step.message = message
        self._announce()
        if not (cause := replies.CUT_OFF.get(attempt.step.finish_reason or "")):
            return attempt.step
        if attempt.step.finish_reason == "length" and (breach := attempt.cut_by()):
            raise self._scope.reject(breach, "after_step")
        raise Failure(ErrorType.EXECUTION_FAILED, f"the reply was cut off by {cause}")

    def _announce(self) -> None:
        attempt, self._last = self._last, None
        if attempt and self._scope.listener:
            self._scope.listener.on_step(attempt.step)

    async def _through_hooks(self, request: Request) -> Message:
        context = ModelContext(self._deps, self._routes[0].name, self._iteration)
        hooked = chain(self._hooks, self._proceed, context, partial(self._review, request))
        try:
            reply = await hooked(request)
        except BaseException as error:
            self._announce()
            if isinstance(error, ModelError) and not self._stopped:
                raise
            raised = blame(error, ErrorType.RUNNER_CRASHED, "a model hook raised")
            raise (isinstance(raised, Failure) and self._stopped) or raised from None
        self._smaller = None
        return replies.to_message(reply)

    async def _proceed(self, request: Request) -> Reply:
        if self._stopped:
            raise self._stopped
        self._announce()
        self._failures = self._fallen_back = 0
        try:
            reply = await self._ask_routes(request)
        except Failure as failure:
            if failure.error_type in events.GUARDRAIL_ERRORS:
                self._stopped = failure
            raise
        assert self._last and self._last.message
        step, message = self._last.step, self._last.message
        calls, data, first = message.tool_calls, message.provider_data, reply.time_to_first_token
        return Reply(message.content, calls, step.usage, step.finish_reason, data, first)

    def _review(self, request: Request, hook: Hook, reply: Any, proceeded: bool) -> Any:
        self._scope.span.check_live()
        if isinstance(reply, Rejected) and not self._stopped:
            self._announce()
            phase = "after_step" if proceeded else "before_step"
            self._scope.reject(Breach("check", 1, 0), phase, hook.name)
            reason = encodable(f"{hook.name} rejected it: {reply.reason}".rstrip(": "))
            self._stopped = Refusal(ErrorType.CHECK_FAILED, reason)
            self._stopped.of_request = not proceeded
        if self._stopped:  # A hook may stand in for a failed model, but not for a guardrail.
            raise self._stopped
        try:
            replies.to_message(reply)
        except (TypeError, ValueError) as error:
            raise replies.malformed(f"the hook {hook.name}", error) from None
        if not proceeded or self._last is None:
            self._announce()
            self._last = self._attempt(self._routes[0], request)
            self._last.replay(reply)
        return reply

    def _attempt(self, route: Route, request: Request) -> Attempt:
        self._attempts += 1
        labels = {
            "iteration": self._iteration,
            "attempt": self._attempts,
            "model": route.name,
            "provider": route.provider,
        }
        return Attempt(self._scope, route, request, labels, self._estimator)

    async def _ask_routes(self, request: Request) -> Reply:
        scope = self._scope
        while True:
            route = self._routes[self._fallen_back]
            attempt = self._attempt(route, request)
            try:
                if route.breaker or route.rate_limits or scope.ledger.allowances:
                    reply = await self._send_when_allowed(route, attempt)
                else:
                    reply = await attempt.send()
            except ModelError as error:
                if not await self._recover(route, error, attempt.labels):
                    raise
                scope.check_time("before_step")
            else:
                self._last = attempt
                return reply

    async def _recover(self, route: Route, error: ModelError, labels: Fields) -> bool:
        """Get ready for another attempt with the same request, or return False."""
        labels = {**labels, "error_type": error.kind}
        if error.kind == "context_overflow" and self._shrink:
            self._smaller = await self._shrink()
            if self._smaller is not None:
                self._scope.point(events.RETRIED, {"delay": 0}, **labels)
                self._scope.check_time("before_step")
                return False
        self._failures += 1
        delay = route.retry.delay(error, self._failures)
        if delay is not None and delay < self._scope.time_left_s():
            await self._wait("retry", delay, labels)
        elif self._fallen_back + 1 < len(self._routes):
            self._failures, self._fallen_back = 0, self._fallen_back + 1
            fallback = self._routes[self._fallen_back].name
            self._scope.point(events.FELL_BACK, {}, fallback=fallback, **labels)
        else:
            return False
        return True

    async def _send_when_allowed(self, route: Route, attempt: Attempt) -> Reply:
        def note(change: str | None) -> bool:
            if change:
                self._scope.span.point(events.CIRCUIT_CHANGED, {}, {**labels, "state": change})
            return bool(change)

        breaker, labels = route.breaker, attempt.labels
        probe = note(breaker.admit() if breaker else None)
        for rate_limit in route.rate_limits:
            delay = rate_limit.book(self._scope.time_left_s())
            if delay is None:
                raise ModelError(
                    "rate_limited", "no slot is free in time", retry_after=float("inf")
                )
            if delay:
                start = monotonic() + delay
                try:
                    await self._wait("rate_limit", delay, labels)
                except asyncio.CancelledError:
                    rate_limit.release(start)
                    raise
        try:
            await attempt.reserve()
            if breaker and not probe:  # It may have opened meanwhile.
                probe = note(breaker.admit())
            try:
                reply = await attempt.send()
            except ModelError as error:
                note(breaker.record(not error.transient, probe) if breaker else None)
                raise
            note(breaker.record(True, probe) if breaker else None)
        finally:
            attempt.release()
        await attempt.stored()
        return reply

    async def _wait(
        self, reason: Literal["retry", "rate_limit"], seconds: float, labels: Fields
    ) -> None:
        scope = self._scope
        event = events.RETRIED if reason == "retry" else events.THROTTLED
        scope.point(event, {"delay": round(seconds * 1000 * MS)}, **labels)
        step = WaitStep(self._iteration, reason, scope.elapsed_ms())
        await asyncio.sleep(seconds)
        step.duration_ms = scope.elapsed_ms() - step.started_ms
        scope.record(step)
