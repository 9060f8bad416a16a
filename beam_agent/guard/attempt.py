"""One attempt to call a model: the one place where a call is reserved, billed and settled.

Billing is part of ending the attempt's span, and a span ends exactly once, whether the model
replies or raises, or the run is cancelled or times out around it.
"""

import asyncio
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from time import monotonic_ns

from .. import events
from .._text import one_line
from ..events import ErrorType
from ..messages import Message
from ..models.policies import Route
from ..models.prices import Pricer, Prices, known_prices
from ..models.protocol import ModelError, Progress, Reply, Request
from ..models.tokens import Estimator, delta_tokens, message_tokens
from ..usage import Usage
from . import replies, reports
from .accounts import Account, Claim
from .amounts import ZERO, Amount, Grant, Quote
from .failures import Failure, blame
from .limits import MS, Breach
from .scope import Scope
from .spans import Fields, Span
from .steps import ModelStep, WaitStep

ASSUMED_OUTPUT_TOKENS = 4096
"""The room held for a model with no cap of its own, until it has written a longer reply."""
LONGEST_OUTPUT_TOKENS = 2**17
"""With this much room, such a model is sent no cap, since servers refuse one past its ability."""

_STORE_PATIENCE_S = 1.0
_UNKNOWN = Usage()
_sending: "ContextVar[Attempt | None]" = ContextVar("beam_agent.attempt", default=None)


@dataclass(slots=True, eq=False)
class Attempt:
    """After `send` or `replay`, its `step` is in the trace."""

    _scope: Scope
    _route: Route
    _request: Request
    labels: Fields
    _estimator: Estimator
    step: ModelStep = field(init=False)
    _span: Span = field(init=False)
    _message: Message | None = None
    _breach: Breach | None = None
    _cap: int | None = None
    _usage: Usage | None = _UNKNOWN
    _progress: Progress | None = None
    _claims: dict[Account, Claim] | None = None
    _storing: tuple["Future[None]", ...] = ()
    _streamed_tokens: int = 0

    async def reserve(self) -> None:
        """Hold room under every limit and budget, or end the run. Follow it with `release`."""
        scope, ledger = self._scope, self._scope.ledger
        if not (allowances := ledger.allowances):
            return
        if outer := _sending.get():  # A model that runs an agent would wait for its own hold.
            outer.release()
        own_cap = getattr(self._route.model, "max_output_tokens", None) or LONGEST_OUTPUT_TOKENS
        cap = min(own_cap, self._request.max_output_tokens or own_cap)
        quote = self._quote(cap, max(account.longest_reply for account, _ in allowances))
        lapses = ledger.deadline + scope.limits.timeout_grace_ms * MS
        self._claims = {}
        for account, limit in allowances:
            claim = self._claims[account] = Claim(quote, limit, lapses)
            account.submit(claim)
            if claim.verdict is None:
                await self._wait_for(claim)
            if isinstance(claim.verdict, Breach):
                raise scope.reject(claim.verdict, "before_step")
            if isinstance(claim.verdict, BaseException):
                raise Failure.of(claim.verdict, ErrorType.RUNNER_CRASHED, "the budget failed")
            if isinstance(claim.verdict, Grant) and claim.verdict.room < cap:
                cap = self._cap = claim.verdict.room
                self._breach = claim.verdict.breach

    async def send(self) -> Message:
        """Return the model's reply. Raise its `ModelError`, or `Failure` for anything worse."""
        given, route = self._request, self._route
        self._progress = Progress()
        on_delta = given.on_delta and self._on_delta
        cap = self._cap or given.max_output_tokens
        request = Request(given.messages, given.tools, on_delta, cap, route.binding, self._progress)
        self._open()
        sending = _sending.set(self) if self._claims else None
        try:
            reply = await route.model.chat(request)
        except ModelError as error:
            self._fail(error.kind.value, error.usage, one_line(str(error)))
            raise
        except BaseException as error:
            raised = blame(error, ErrorType.EXECUTION_FAILED, f"{route.name} raised")
            if self._span.live and isinstance(raised, Failure):
                self.step.error_type = "exception"
            self._span.fail(error)
            raise raised from None
        finally:
            if sending:
                _sending.set(None)
        return self._take(reply)

    def replay(self, reply: Reply) -> None:
        """Count a reply that cost nothing towards the run's own limits, and no budget."""
        self._open()
        self.step.replayed = True
        self._take(reply)

    def release(self) -> None:
        """Free whatever room is still held, as it is for a call that was never sent."""
        if self._claims:
            with self._scope.ledger.lock:  # The span may be ending in another thread.
                while self._claims:
                    account, claim = self._claims.popitem()
                    account.settle(claim, ZERO)

    async def stored(self) -> None:
        """Wait for the charge to reach its stores, but briefly: the accounts keep trying alone."""
        for storing in self._storing:
            patience_s = min(_STORE_PATIENCE_S, self._scope.time_left_s() / 2)
            await asyncio.wait([asyncio.wrap_future(storing)], timeout=patience_s)

    def cut_by(self) -> Breach | None:
        """Return the limit that ended an unfinished reply, unless the model's own did."""
        written = (self.step.usage or _UNKNOWN).output_tokens
        if self._cap and (written is None or written >= self._cap / 2):
            return self._breach
        return self._scope.ledger.breach()

    def _quote(self, cap: int, longest_reply: int) -> Quote:
        prompt = self._estimator.estimate(self._request.messages, self._request.tools)
        cost = per_million = 0
        if prices := self._prices():
            cost = prices.cost(Usage(prompt, 0))
            per_million = prices.cost(Usage(prompt, 10**6)) - cost
        least = min(cap, getattr(self._route.model, "min_output_tokens", 1))
        expected = cap
        if cap == LONGEST_OUTPUT_TOKENS:
            expected = min(cap, max(ASSUMED_OUTPUT_TOKENS, longest_reply, least))
        return Quote(Amount(prompt, cost), per_million / 10**6, least, expected)

    async def _wait_for(self, claim: Claim) -> None:
        scope = self._scope
        wait = WaitStep(scope.iterations, "budget", scope.elapsed_ms())
        claim.waiter = asyncio.get_running_loop().create_future()
        while claim.verdict is None and (seconds := scope.time_left_s()) > 0:
            await asyncio.wait([claim.waiter], timeout=seconds)
        wait.duration_ms = scope.elapsed_ms() - wait.started_ms
        scope.span.check_live()
        if wait.duration_ms >= 1:
            scope.record(wait)
        scope.check_time("before_step")

    def _open(self) -> None:
        scope, labels = self._scope, self.labels
        self.step = ModelStep(labels["iteration"], labels["attempt"], self._route.name, 0.0)
        self._span = Span(events.MODEL, scope.span, scope.ledger, labels, self._bill)
        self.step.started_ms = (self._span.started - scope.started) / MS

    def _on_delta(self, text: str) -> None:
        if text and self._span.state == "open" and self._request.on_delta:
            if not self._streamed_tokens:
                self.step.time_to_first_token_ms = (monotonic_ns() - self._span.started) / MS
            self._streamed_tokens += delta_tokens(text)
            self._request.on_delta(text)

    def _take(self, reply: Reply) -> Message:
        self._span.check_live()
        try:
            self._message = replies.to_message(reply)
        except (TypeError, ValueError) as error:
            usage = getattr(reply, "usage", None)
            self._fail("unexpected_result", usage if isinstance(usage, Usage) else _UNKNOWN, None)
            raise replies.malformed(self._route.name, error) from None
        step = self.step
        if isinstance(reply.time_to_first_token, float) and not step.replayed:
            step.time_to_first_token_ms = reply.time_to_first_token * 1000
        step.finish_reason = replies.finish_reason(reply)
        step.error_type = "truncated" if step.finish_reason in replies.CUT_OFF else None
        self._usage = reply.usage or _UNKNOWN
        self._span.stop(reports.model_stop, step)
        return self._message

    def _fail(self, error_type: str, usage: Usage | None, error: str | None) -> None:
        self._span.check_live()
        arrived = self._streamed_tokens or (self._progress and self._progress.output_tokens)
        self.step.error_type, self.step.error = error_type, error
        self._usage = usage or (_UNKNOWN if arrived else None)
        self._span.stop(reports.model_stop, self.step)

    def _bill(self) -> Fields | None:
        """Charge the run, its ancestors and their budgets. Return what an escape's event shows."""
        scope, step, ledger = self._scope, self.step, self._scope.ledger
        step.duration_ms = scope.elapsed_ms() - step.started_ms
        if self._usage is not None:
            usage = step.usage = self._completed(self._usage)
            ledger.note(usage, step.replayed)
            if ledger.allowances:
                self._settle(usage)
            if usage.input_tokens and (ledger.allowances or scope.limits.max_context_tokens):
                request = self._request
                self._estimator.correct(request.messages, request.tools, usage.input_tokens)
        self.release()
        scope.trace.append(step)
        if self._message is not None:
            return None  # The turn announces the step, once the hooks have had their say.
        if scope.listener:
            scope.listener.on_step(step)
        return reports.usage_fields(step.usage) if step.usage else None

    def _completed(self, usage: Usage) -> Usage:
        """Add the cost, and an estimate for whatever the provider didn't report."""
        progress, prices = self._progress, self._prices()
        if usage is _UNKNOWN and progress and progress.usage:
            usage = progress.usage
        given, made = usage.input_tokens, usage.output_tokens
        if given is not None and made is not None:
            # The user's own prices come before a reported cost, and listed ones after it.
            own = isinstance(prices, Prices) and not self.step.replayed
            if prices is None or not (own or usage.cost_nano_usd is None):
                return usage
            return replace(usage, cost_nano_usd=prices.cost(usage))
        if given is None:
            given = self._estimator.estimate(self._request.messages, self._request.tools)
        if made is None:
            whole = message_tokens(self._message) if self._message else 0
            made = max(whole, self._streamed_tokens, progress.output_tokens if progress else 0)
        likely = replace(usage, input_tokens=given, output_tokens=made)
        cost = prices.cost(likely) if prices and usage.cost_nano_usd is None else None
        tokens = given + made - (usage.total_tokens or 0)
        return replace(usage, estimated_tokens=tokens, estimated_cost_nano_usd=cost)

    def _settle(self, usage: Usage) -> None:
        ledger, amount = self._scope.ledger, Amount.charged_for(usage)
        for account, _ in ledger.limits if self.step.replayed else ledger.allowances:
            account.longest_reply = max(account.longest_reply, usage.output_tokens or 0)
            claim = self._claims.pop(account, None) if self._claims else None
            if storing := account.settle(claim, amount):
                self._storing += (storing,)

    def _prices(self) -> Pricer | None:
        prices = self._route.prices
        if not isinstance(prices, Prices) and self._progress and self._progress.prices:
            return self._progress.prices
        return prices and known_prices(prices)
