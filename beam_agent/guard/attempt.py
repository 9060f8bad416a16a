"""One attempt to call a model: the one place where a call is reserved, billed and settled.

Billing is part of ending the attempt's span, and a span ends exactly once, whether the model
replies or raises, or the run is cancelled or times out around it.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from time import monotonic_ns

from .. import events
from .._text import one_line
from ..events import ErrorType
from ..messages import Message
from ..models.policies import Route
from ..models.prices import Prices, Receipt, bill, unpriced
from ..models.protocol import ModelError, Reply, Request
from ..models.refusals import about_files
from ..models.tab import Progress, Tab, current_tab
from ..models.text_tokens import pieces_tokens
from ..models.tokens import Estimator, message_tokens
from ..usage import NOTHING, UNKNOWN, Usage, priced, total
from . import replies, reports
from .amounts import Amount
from .failures import Failure, blame
from .holds import Holds
from .limits import MS, Breach
from .reservation import Reservation
from .scope import Scope
from .spans import Fields, Span
from .steps import ModelStep

STREAMS_SHARE = 16_384
"""Under a tight budget that calls share, a reply that outgrows its share is asked for again. A
stream can't be, so it holds more."""

_SHARE_GROWTH = 8
_NO_RECEIPT = Receipt()
_sending: ContextVar[Holds | None] = ContextVar("beam_agent.attempt", default=None)


@dataclass(slots=True, eq=False)
class Attempt:
    """One call of a model's `chat`. After `send` or `replay`, its `step` is in the trace.

    `_usage` is what the model has reported. That is unknown until it does, and None if its error
    says that nothing was billed. It has `_holds` if limits on spending apply.
    """

    _scope: Scope
    route: Route
    _request: Request
    metadata: Fields
    _estimator: Estimator
    step: ModelStep = field(init=False)
    _span: Span = field(init=False)
    _message: Message | None = None
    _usage: Usage | None = UNKNOWN
    _tab: Tab | None = None
    _holds: Holds | None = None
    _streamed: list[str] = field(default_factory=list)

    @property
    def cap(self) -> int | None:
        """The most that limits let the reply have."""
        return self._holds.cap if self._holds else None

    async def reserve(self, wanted: int) -> None:
        """Hold room under every limit and budget, or end the run. Follow it with `release`.

        The reply is expected to need at least `wanted` tokens.
        """
        if not self._scope.ledger.allowances:
            return
        if outer := _sending.get():  # A model that runs an agent would wait for its own hold.
            outer.release()
        self._holds = Holds(
            self._scope, self.route, self._request, self._estimator, self._completed, wanted
        )
        await self._holds.reserve()

    async def send(self) -> Message:
        """Return the model's reply. Raise its `ModelError`, or `Failure` for anything worse."""
        given, route, holds = self._request, self.route, self._holds
        on_delta = given.on_delta and self._on_delta
        cap = (holds and holds.cap) or given.max_output_tokens
        request = Request(
            given.messages,
            given.tools,
            on_delta,
            cap,
            route.binding,
            given.output,
            given.tool_choice,
            given.provider_tools,
        )
        self._open()
        outer_tab = current_tab.get()
        self._tab = Tab(self._scope.span, self._scope.memos, meter=holds)
        current_tab.set(self._tab)
        if holds:
            outer_holds = _sending.get()
            _sending.set(holds)
        try:
            try:
                reply = await route.model.chat(request)
            finally:
                if holds and holds.refusal:  # Whatever a wrapper made of it.
                    raise holds.refusal
        except ModelError as caught:
            failed = about_files(caught, given.messages)
            self._fail(failed.kind.value, failed.usage, one_line(str(failed)))
            raise failed from failed.__cause__
        except BaseException as error:
            if holds and error is holds.refusal:
                self._fail("truncated", None, None)
                raise
            raised = blame(error, ErrorType.EXECUTION_FAILED, f"{route.name} raised")
            if self._span.live and isinstance(raised, Failure):
                self.step.error_type = "exception"
            self._span.fail(error)
            raise raised from None
        finally:
            current_tab.set(outer_tab)
            if holds:
                _sending.set(outer_holds)
        return self._take(reply)

    def replay(self, reply: Reply) -> None:
        """Count a reply that cost nothing towards the run's own limits, and no budget."""
        self.metadata = {**self.metadata, "replayed": True}
        self._open()
        self.step.replayed = True
        self._take(reply)

    def release(self) -> None:
        """Free whatever room is still held, as it is for a call that was never sent."""
        if self._holds:
            self._holds.release()

    async def close(self) -> None:
        """`release`, and give the stores a moment. A hold that outlives its process is charged."""
        if self._holds:
            self._holds.release()
            await self._holds.stored()

    def cut_by(self) -> Breach | None:
        """Return the limit that cut the reply off, if one did."""
        if self._holds and self._holds.breach and self._hit_the_cap():
            return self._holds.breach
        return self._scope.ledger.breach() if self.step.finish_reason == "length" else None

    def larger_share(self) -> int:
        """Return the room to ask again with, if only its share has cut the reply off, or else 0."""
        if self._holds is None or self._holds.breach or not self._hit_the_cap():
            return 0
        return (self.cap or 0) * _SHARE_GROWTH

    def _hit_the_cap(self) -> bool:
        """A much shorter reply was cut off by something else, such as the context's end."""
        if not self.cap or self.step.finish_reason != "length":
            return False
        written = (self.step.usage or UNKNOWN).output_tokens
        repeated = self._tab is not None and len(self._tab.requests) > 1
        return written is None or written >= self.cap / 2 or repeated

    def _open(self) -> None:
        scope, metadata = self._scope, self.metadata
        self.step = ModelStep(metadata["iteration"], metadata["attempt"], self.route.name, 0.0)
        if server := getattr(self.route.binding, "server", None):
            metadata = {**metadata, **server}
        self._span = Span(events.MODEL, scope.span, scope.ledger, metadata, self._bill)
        self.step.started_ms = (self._span.started - scope.started) / MS

    def _on_delta(self, text: str) -> None:
        if text and self._span.state == "open" and self._request.on_delta:
            if not isinstance(text, str):
                raise TypeError(f"a delta is text, not {type(text).__name__}")
            if not self._streamed:
                self.step.time_to_first_token_ms = (monotonic_ns() - self._span.started) / MS
            self._streamed.append(text)
            self._request.on_delta(text)

    def _take(self, reply: Reply) -> Message:
        self._span.check_live()
        try:
            self._message = replies.to_message(reply)
        except (TypeError, ValueError) as error:
            usage = getattr(reply, "usage", None)
            self._fail("unexpected_result", usage if isinstance(usage, Usage) else UNKNOWN, None)
            raise replies.malformed(self.route.name, error) from None
        step = self.step
        if isinstance(reply.time_to_first_token, float) and not step.replayed:
            step.time_to_first_token_ms = reply.time_to_first_token * 1000
        step.finish_reason = replies.finish_reason(reply)
        step.error_type = "truncated" if step.finish_reason in replies.CUT_OFF else None
        self._usage = reply.usage or UNKNOWN
        self._span.stop(reports.model_stop, (step, self._tab, self.cap))
        return self._message

    def _fail(self, error_type: str, usage: Usage | None, error: str | None) -> None:
        self._span.check_live()
        self.step.error_type, self.step.error = error_type, error
        self._usage = usage or (UNKNOWN if self._streamed else None)
        self._span.stop(reports.model_stop, (self.step, self._tab, self.cap))

    def _bill(self) -> Fields | None:
        """Charge the run, its ancestors and their budgets. Return what an escape's event shows."""
        scope, step, ledger = self._scope, self.step, self._scope.ledger
        step.duration_ms = scope.elapsed_ms() - step.started_ms
        if tab := self._tab:
            if tab.inner_totals and _passes_on(self._usage, tab.inner_totals):
                self._usage = NOTHING
            tab.close()
        if usage := self._billed_usage():
            step.usage = usage
            ledger.note(usage, step.replayed)
            if ledger.allowances:
                self._settle(usage)
            if usage.input_tokens and (ledger.allowances or scope.limits.max_context_tokens):
                self._correct_estimate(usage.input_tokens)
        self.release()
        scope.trace.append(step)
        if self._message is not None:
            return None  # The turn announces the step, once the hooks have had their say.
        if scope.listener:
            scope.listener.on_step(step)
        return reports.usage_fields(step.usage) if step.usage else None

    def _correct_estimate(self, size: int) -> None:
        """The `size` of an attempt with several requests is the sum of their prompts.

        What a wrapper added is left out, since it is estimated when it is added again.
        """
        if self._tab and len(self._tab.requests) > 1:
            size = next(
                filter(None, (each.usage.input_tokens for each in self._tab.requests)), size
            )
        if (size := size - (self._holds.added if self._holds else 0)) > 0:
            self._estimator.correct(self._request.messages, self._request.tools, size)

    def _billed_usage(self) -> Usage | None:
        """Trust the model's word, unless the requests that were really sent say more."""
        said = self._usage
        if not (self._tab and self._tab.requests):  # None of our own models took part.
            return said and self._completed(said, None)
        sent = [each for each in self._tab.requests if each.usage is not NOTHING]
        if not sent:
            replied = said and (said.complete or self._message)
            return self._completed(said, None) if said and replied else None
        known = sent[0].usage.total_tokens or 0
        if len(sent) == 1 and said and said.complete and (said.total_tokens or 0) >= known:
            return self._completed(said, sent[0])
        return total([self._completed(each.usage, each) for each in sent])

    def _completed(self, usage: Usage, progress: Progress | None) -> Usage:
        """Add the cost, and an estimate for whatever the provider didn't report."""
        prices = self.route.prices_of(progress.prices if progress else None)
        receipt = progress.receipt if progress else _NO_RECEIPT
        given, made = usage.input_tokens, usage.output_tokens
        if given is not None and made is not None:
            # The user's own prices come before a reported cost, and listed ones after it.
            own = isinstance(prices, Prices) and not self.step.replayed
            cost = bill(prices, usage, receipt) if prices else None
            if cost is None or not (own or usage.cost_nano_usd is None):
                return usage
            if prices and (extra := unpriced(prices, usage, receipt)):
                usage = replace(usage, estimated_cost_nano_usd=extra, partial=True)
            return priced(usage, cost)
        if given is None:
            given = progress.prompt if progress else None
        if given is None:
            given = self._estimator.estimate(self._request.messages, self._request.tools)
        if made is None:
            whole = message_tokens(self._message) if self._message else 0
            made = max(whole, pieces_tokens(self._streamed), progress.written() if progress else 0)
        likely = replace(usage, input_tokens=given, output_tokens=made)
        cost = bill(prices, likely, receipt) if prices and usage.cost_nano_usd is None else None
        if prices and cost is not None:
            cost += unpriced(prices, likely, receipt)
        tokens = given + made - (usage.total_tokens or 0) + (usage.estimated_tokens or 0)
        return replace(usage, estimated_tokens=tokens, estimated_cost_nano_usd=cost)

    def _settle(self, usage: Usage) -> None:
        if self._holds:
            self._holds.settle(usage)
        else:  # A replay reserved nothing, and counts towards no budget.
            room = Reservation(self._scope, self._scope.ledger.limits)
            room.settle(Amount.charged_for(usage), usage.output_tokens or 0)


def attempt_metadata(route: Route, iteration: int, number: int) -> Fields:
    return {
        "iteration": iteration,
        "attempt": number,
        "model": route.name,
        "provider": route.provider,
    }


def stream_outgrew_its_share() -> Failure:
    reason = "a stream outgrew its share of a budget that is nearly spent; give it an output cap"
    return Failure(ErrorType.EXECUTION_FAILED, reason, retryable=True)


def _passes_on(said: Usage | None, runs: Sequence[list[Usage]]) -> bool:
    """Say whether a model's usage is only that of one of its runs, or the sum for several.

    Equal counts don't show the former, since a call of its own may well be as long as a run's.
    """
    if said is None or not (said.total_tokens or said.estimated_tokens):
        return False
    if any(said is usage for given_out in runs for usage in given_out):
        return True
    ended = [given_out[-1] for given_out in runs if given_out]
    return len(ended) > 1 and said == total(ended)
