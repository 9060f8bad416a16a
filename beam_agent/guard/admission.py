"""Letting an attempt through to a model: past its circuit, its quotas and the run's budgets."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from .. import events
from ..events import ErrorType
from ..messages import Message
from ..models.policies import Route
from ..models.protocol import ModelError, Request
from ..models.quotas.limiter import Limiter
from ..models.quotas.line import Line, Ticket
from ..models.quotas.throttle import PATIENCE_S, Throttle, patience_s
from ..models.tokens import Estimator
from ..usage import NANO
from .amounts import Amount
from .attempt import Attempt
from .failures import Failure
from .scope import Scope
from .spans import Fields

_WAIT_BEFORE_FALLBACK_S = 1.0
_MOST_REFUSALS = 20
_SURELY_LARGER = 1.5  # A prompt's size is only an estimate, which leans high.


@dataclass(slots=True, eq=False)
class Admission:
    """Sends one request's attempts to one model, and waits between them.

    `_last` says that no fallback follows. `_failures` counts those that use up `Retry`'s attempts,
    and `_refusals` those that a bulk job waits out instead. `_retry_of` is for its tickets.
    """

    _scope: Scope
    route: Route
    _request: Request
    _estimator: Estimator
    _last: bool
    _failures: int = 0
    _refusals: int = 0
    _first_refused: float = 0.0
    _retry_of: int = 0

    async def send(self, attempt: Attempt, wanted: int) -> Message:
        """Send the attempt when it may go. Its reply is expected to need `wanted` tokens."""
        route, turn, metadata = self.route, Ticket(retry_of=self._retry_of), attempt.metadata
        probe = bool(route.breaker) and self._pass_circuit(metadata)
        counted: list[tuple[Limiter, Ticket]] = []
        try:
            if not route.throttle.join(turn):
                await self._queue(route.throttle, turn, metadata)
            if route.rate_limits:
                turn = await self._pass_limits(turn, counted, metadata)
            if self._scope.ledger.allowances:
                await attempt.reserve(wanted)
            if route.breaker and not probe:  # It may have opened meanwhile.
                probe = self._pass_circuit(metadata)
            try:
                message = await attempt.send()
            except ModelError as error:
                self._learn_from(error, turn, probe, metadata)
                raise
            route.throttle.accepted()
            if route.breaker:
                self._note_circuit(route.breaker.record(True, probe), metadata)
        except Exception:
            await attempt.close()
            raise
        finally:
            attempt.release()
            if counted:
                _settle(counted, _tokens_used(attempt))
        if self._scope.ledger.allowances:
            await attempt.close()
        return message

    def has_attempts_left(self) -> bool:
        """Count a failure that needs no wait, and say whether to try again."""
        self._failures += 1
        return self._failures < self.route.retry.max_attempts

    async def back_off(self, error: ModelError, metadata: Fields) -> bool:
        """Wait before the next attempt after `error`. Return False if there is to be none."""
        scope, refusal = self._scope, _is_refusal(error)
        if refusal and self._waits_out_refusals:
            delay = self._delay_after_refusal(error)
        else:
            self._failures += 1
            delay = self.route.retry.delay(error, self._failures)
            delay = delay if delay is not None and delay < scope.time_left_s() else None
        if delay is None:
            return False
        measured = {"delay": round(delay * NANO)}
        if for_quota := refusal and scope.patient:
            scope.point(events.THROTTLED, measured, cause="provider", **metadata)
        else:
            scope.point(events.RETRIED, measured, error_type=error.kind, **metadata)
        with scope.waiting("rate_limit" if for_quota else "retry"):
            await asyncio.sleep(delay)
        return True

    @property
    def _waits_out_refusals(self) -> bool:
        return self._last and self._scope.patient

    def _delay_after_refusal(self, error: ModelError) -> float | None:
        """The provider may go on refusing this one request while it accepts others."""
        now, told = monotonic(), _told(error)
        self._refusals, self._first_refused = self._refusals + 1, self._first_refused or now
        lasted = self._refusals >= _MOST_REFUSALS and now - self._first_refused >= patience_s(told)
        if lasted or self.route.throttle.hopeless_for_s():
            return None
        if told is not None and told <= PATIENCE_S:
            return told
        # A provider may ask for hours by mistake, so give up only if it does so on a later refusal.
        return self.route.retry.backoff(self._refusals) if not told or self._refusals == 1 else None

    def _learn_from(self, error: ModelError, turn: Ticket, probe: bool, metadata: Fields) -> None:
        throttle, breaker = self.route.throttle, self.route.breaker
        refusal = _asks_to_slow_down(error)
        limit = throttle.token_limit if error.kind == "rate_limited" else None
        oversized = limit and (prompt := self._prompt()) > limit * _SURELY_LARGER
        if breaker:
            healthy = not error.transient or (refusal and self._waits_out_refusals)
            self._note_circuit(breaker.record(healthy, probe), metadata)
        if limit and oversized:
            raise _too_large(prompt, limit, "the provider's limit") from None
        if refusal:
            throttle.refused(turn, _told(error))
            self._retry_of = self._retry_of or turn.number

    async def _pass_limits(
        self, turn: Ticket, counted: list[tuple[Limiter, Ticket]], metadata: Fields
    ) -> Ticket:
        """Wait under each `RateLimit`.

        This comes after the provider's quota, in whose line spaced attempts would bunch up again.
        """
        route = self.route
        prompt = self._prompt() if any(limit.tokens for limit in route.rate_limits) else 0
        cap = self._request.max_output_tokens or getattr(route.model, "max_output_tokens", None)
        while True:
            for limit in route.rate_limits:
                if limit.tokens and prompt > limit.tokens:
                    raise _too_large(prompt, limit.tokens, "its RateLimit")
                counted.append((limit.limiter, ticket := Ticket(prompt, cap)))
                if not limit.limiter.join(ticket):
                    await self._queue(limit.limiter, ticket, metadata)
            if not route.throttle.overtaken(turn):
                turn.at = monotonic()
                return turn
            _settle(counted, 0)
            if not route.throttle.join(turn := Ticket(retry_of=self._retry_of)):
                await self._queue(route.throttle, turn, metadata)

    async def _queue(self, line: Line, ticket: Ticket, metadata: Fields) -> None:
        """Wait for the ticket's turn, and give up as soon as that looks too far off."""
        scope, announced = self._scope, False
        cause = "provider" if isinstance(line, Throttle) else "rate_limit"
        latest = math.inf
        if isinstance(line, Throttle) and not self._last:
            latest = monotonic() + _WAIT_BEFORE_FALLBACK_S
        try:
            expected_s, patience = self._look_ahead(line, ticket, latest)
            with scope.waiting("rate_limit"), _in_line(scope):
                while not (ticket.number or ticket.error):
                    if expected_s and not announced:  # A store has yet to say how long it is.
                        announced, delay = True, round(expected_s * NANO)
                        scope.point(events.THROTTLED, {"delay": delay}, cause=cause, **metadata)
                    await line.wait(ticket, patience)
                    expected_s, patience = self._look_ahead(line, ticket, latest)
        finally:
            line.leave(ticket)
        if ticket.error:
            raise Failure.of(ticket.error, ErrorType.RUNNER_CRASHED, "the rate limit failed")

    def _look_ahead(self, line: Line, ticket: Ticket, latest: float) -> tuple[float, float]:
        """Return how long the wait seems to be and how long it may be, or raise."""
        if ticket.number or ticket.error:
            return 0.0, 0.0
        expected_s = line.expected_s(ticket)
        if self._waits_out_refusals:
            if isinstance(line, Throttle) and (seconds := line.hopeless_for_s()):
                raise _no_room(f"the provider has refused every request for {seconds:.0f} s")
            return expected_s, math.inf
        patience = min(self._scope.time_left_s(), latest - monotonic())
        if expected_s >= patience:
            whose = "the provider's quota" if isinstance(line, Throttle) else "the rate limit"
            raise _no_room(f"no slot is free in time under {whose}", expected_s)
        return expected_s, patience

    def _prompt(self) -> int:
        return self._estimator.estimate(self._request.messages, self._request.tools)

    def _pass_circuit(self, metadata: Fields) -> bool:
        """Raise if the circuit is open. Return True if this attempt is its probe."""
        assert self.route.breaker is not None
        return self._note_circuit(self.route.breaker.allow(), metadata)

    def _note_circuit(self, change: str | None, metadata: Fields) -> bool:
        if change:
            self._scope.span.point(events.CIRCUIT_CHANGED, {}, {**metadata, "state": change})
        return bool(change)


@contextmanager
def _in_line(scope: Scope) -> Iterator[None]:
    tell = (scope.host and scope.host.queued) or (lambda begins: None)
    tell(True)
    try:
        yield
    finally:
        tell(False)


def _settle(counted: list[tuple[Limiter, Ticket]], used: int) -> None:
    while counted:
        limiter, ticket = counted.pop()
        if ticket.tokens:
            limiter.settle(ticket, used)


def _tokens_used(attempt: Attempt) -> int:
    step = getattr(attempt, "step", None)  # It has none unless it was sent.
    return Amount.charged_for(step.usage).tokens if step and step.usage else 0


def _asks_to_slow_down(error: ModelError) -> bool:
    """Some providers and gateways throttle with a 503 or a 529 that says how long to wait."""
    return error.kind == "rate_limited" or (error.kind == "server_error" and bool(_told(error)))


def _is_refusal(error: ModelError) -> bool:
    return _asks_to_slow_down(error) and error.retry is not False


def _told(error: ModelError) -> float | None:
    told = error.retry_after
    return told if told is not None and told >= 0 else None


def _no_room(message: str, wait_s: float | None = None) -> ModelError:
    """Return an error that isn't retried now, though a later run may find quota."""
    return ModelError("rate_limited", message, retry_after=wait_s, retry=False)


def _too_large(prompt: int, limit: float, whose: str) -> ModelError:
    """No wait would help, but a shorter context or another model may."""
    size = f"a prompt of about {prompt} tokens is more than {whose} of {limit:.0f} tokens"
    return ModelError("context_overflow", size)
