"""One run's guard: its span, its clock, its limits and books, and the steps that it has taken."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from time import monotonic_ns
from typing import Any, Literal, NamedTuple, Protocol

from .. import events
from .._runtime.worker_runs import admit_run
from ..events import Declaration, ErrorType, Labels
from ..messages import ToolCall
from ..models.tab import current_tab
from ..telemetry import listening
from ..usage import NANO, UNKNOWN
from . import reports
from .amounts import ZERO, Amount
from .budget import Budget
from .callbacks import Callbacks
from .failures import Failure
from .hooks import Hook
from .inheritance import find_sponsor
from .ledger import Ledger
from .limits import MS, Breach, Guardrails, before_call, before_turn, fingerprint
from .spans import Expired, Fields, Span
from .steps import RejectionStep, Step, ToolStep, WaitStep
from .waits import Waits


class Used(NamedTuple):
    """What the earlier parts of a resumed run took from its limits, and where its account is."""

    iterations: int = 0
    tool_calls: int = 0
    elapsed_ns: int = 0
    spent: Amount = ZERO
    repeats: tuple[tuple[str, int], ...] = ()
    account_id: str = ""


class Listener(Protocol):
    """Hears a run's text, its tools' starts and its finished steps, as they come."""

    def on_delta(self, text: str) -> None: ...

    def on_tool_start(self, call: ToolCall) -> None: ...

    def on_step(self, step: Step) -> None: ...


@dataclass(slots=True)
class Host:
    """What embeds runs, as Beam does. Set `host` to one, and it covers every run in that context.

    Its `model_hooks` go inside each agent's own. It is given the `scopes`, outermost first.

    With `throttled`, waiting for quota costs a run neither time nor attempts. It is called with
    True when a run begins to wait while no other does, and with False when the last one stops, in
    that run's thread. It must not block or raise. `waits` adds up the time between the two.
    `queued` is called likewise for each wait in a line that new runs would have to join too.
    """

    model_hooks: Sequence[Hook] = ()
    scopes: "list[Scope]" = field(default_factory=list)
    throttled: Callable[[bool], object] | None = None
    queued: Callable[[bool], object] | None = None
    waits: Waits = field(default_factory=Waits)


host: ContextVar[Host | None] = ContextVar("beam_agent.host", default=None)
NOTHING_USED = Used()
_RAISED_BY_USERS = ErrorType.RUNNER_CRASHED, ErrorType.STARTUP_FAILED
_CENTURY_MS = 100 * 365 * 24 * 3600 * 1000
_NO_LIMITS = Guardrails(max_tool_calls=2**31, max_execution_time_ms=_CENTURY_MS)


def note_inner_work(parent: Span, ledger: Ledger) -> None:
    """If a model has started this work, its reply may pass on what the work is charged."""
    if (tab := current_tab.get()) and tab.owner is parent and not tab.closed:
        ledger.given_out = []
        tab.inner_totals += (ledger.given_out,)


class Scope:
    """Holds one run to its limits, and records its steps.

    Making one starts the clock and the run's span, inside whatever run or stage is live.

    `iterations` and `tool_calls` count against the limits, so they include what was `used` before.
    Work that stays in its caller's task, and so can't use `guard`, needs a scope that is `inline`.
    It spends both the `budgets` that its caller passed and the `agents_budgets`.
    `stopped` is a failure that was raised in a user's code, which may have caught it.
    """

    _unmetered = _timed_out = False
    _most_repeats = 0
    stopped: Failure | None = None
    _rejected_by: str | None = None
    _open_waits: tuple[WaitStep, ...] = ()

    def __init__(
        self,
        name: str | None,
        limits: Guardrails,
        budgets: Sequence[Budget] = (),
        labels: Labels | None = None,
        used: Used = NOTHING_USED,
        listener: Listener | None = None,
        inline: bool = False,
        agents_budgets: Sequence[Budget] = (),
    ) -> None:
        admit_run()
        parent = Span.enclosing()
        self.limits, self.used, self.listener = limits, used, listener
        self.iterations, self.tool_calls = used.iterations, used.tool_calls
        self._repeats = None if limits.max_repeats is None else Counter(dict(used.repeats))
        self.trace: list[Step] = []
        self.memos: dict[str, Any] = {}  # What its models have encoded, for their next turns.
        self.started = monotonic_ns()
        self.callbacks = Callbacks(self.started)
        deadline = self.started + limits.max_execution_time_ms * MS - used.elapsed_ns
        self._hard_timeout_ns = max(0, deadline - self.started) + limits.timeout_grace_ms * MS
        self.ledger = Ledger(
            parent.ledger if parent else None,
            name,
            min(deadline, parent.due) if parent else deadline,
            limits.max_total_tokens,
            limits.max_cost_usd,
            (*agents_budgets, *budgets),
            labels,
            used.spent,
            account_id=used.account_id,
            sponsor=find_sponsor(parent, budgets),
        )
        self.ledger.inline = inline
        open_span = Span if inline else Span.isolated
        self.span = open_span(events.RUN, parent, self.ledger, {})
        self.span.before_end = self._close_books
        if parent is not None:
            self.ledger.set_running(True)
            note_inner_work(parent, self.ledger)
        self.host = host.get()
        if self.host is not None:
            self.host.scopes.append(self)

    @staticmethod
    def of_one_call() -> "Scope":
        """Start a run that has no limits but those of the work that it is inside."""
        return Scope(None, _NO_LIMITS, inline=True)

    async def guard(self, work: Callable[[], Awaitable[object]]) -> Failure | None:
        """Await `work()` in a task of its own, and say what went wrong, whatever it does.

        Only cancellation and Ctrl-C raise. Otherwise the caller goes on to `close` the scope.
        """
        try:
            return await self.span.guard(
                partial(self._classified, work), self._hard_timeout_ns / NANO
            )
        except Expired:
            return self.timed_out()

    def timed_out(self) -> Failure:
        self._timed_out = True
        limit, grace = self.limits.max_execution_time_ms, self.limits.timeout_grace_ms
        reason = f"the run was still busy after {limit} ms and {grace} ms of grace"
        if self.limits is _NO_LIMITS:
            reason = "a call was still under way when the run around it had no time left"
        return Failure(ErrorType.EXECUTION_TIMEOUT, reason, retryable=True)

    def stop(self, failure: Failure) -> Failure:
        """Return the first cause for which the run was stopped."""
        with self.ledger.lock:
            self.stopped = self.stopped or failure
        return self.stopped

    def note_unmetered(self) -> None:
        """The work may have spent what we couldn't count, so its totals are not complete."""
        if not self._unmetered:
            self._unmetered = True
            self.ledger.note(UNKNOWN, replayed=False)

    def close(self, status: str, error_type: str | None = None, verified: str = "not_run") -> None:
        """Emit the run's totals and its stop event."""
        counts = self.iterations - self.used.iterations, self.tool_calls - self.used.tool_calls
        self.span.stop(reports.run_stop, (*counts, status, verified, error_type))

    def used_so_far(self) -> Used:
        elapsed_ns = monotonic_ns() - self._origin()
        spent = self.used.spent.plus(Amount.charged_for(self.ledger.usage()))
        if self.ledger.account:  # It also has what was spent while the run was suspended.
            spent = spent.greater(self.ledger.account.spent)
        repeats = tuple((self._repeats or {}).items())
        return Used(self.iterations, self.tool_calls, elapsed_ns, spent, repeats)

    def elapsed_ms(self) -> float:
        return (monotonic_ns() - self.started) / MS

    def time_left_s(self) -> float:
        return (self.ledger.deadline - monotonic_ns()) / NANO

    def seconds_to_timeout(self) -> float:
        return self.time_left_s() + self.limits.timeout_grace_ms / 1000

    @property
    def patient(self) -> bool:
        """Whether its host lets it wait for quota without using up its time."""
        return self.host is not None and self.host.throttled is not None

    @contextmanager
    def waiting(self, reason: Literal["retry", "rate_limit", "budget"]) -> Iterator[None]:
        """Record the block as a step. In a patient run, a wait for quota stops the clocks."""
        self.span.check_live()
        step = WaitStep(self.iterations, reason, self.elapsed_ms())
        self._open_waits += (step,)
        if stops_clocks := reason == "rate_limit" and self.patient:
            self._note_wait(True)
        try:
            yield
        finally:
            if stops_clocks:
                self._note_wait(False)
            if self.span.live:
                self._open_waits = tuple(each for each in self._open_waits if each is not step)
                step.duration_ms = self.elapsed_ms() - step.started_ms
                if reason != "budget" or step.duration_ms >= 1:  # Less is just a store's answer.
                    self.record(step)

    def record(self, step: Step) -> None:
        self.trace.append(step)
        if self.listener:
            self.listener.on_step(step)

    def point(self, event: Declaration, measurements: Fields, **metadata: Any) -> None:
        self.span.check_live()
        self.span.point(event, measurements, {"iteration": self.iterations, **metadata})

    def count_repeat(self, call: ToolCall, result: str) -> None:
        """Note a tool call's result, for `max_repeats`."""
        if self._repeats is not None:
            key = fingerprint(call, result)
            self._most_repeats = max(self._most_repeats, self._repeats[key])
            self._repeats[key] += 1

    def check_limits(self, phase: str) -> None:
        """Raise unless the limits leave room for another model turn."""
        if self.stopped:
            raise self.stopped
        if breach := before_turn(self.limits, self.iterations, self._most_repeats):
            raise self.reject(breach, phase)
        self.check_time(phase)
        self.check_spending(phase)

    def check_call(self, ahead: int) -> None:
        """Raise unless a tool call may run once the `ahead` others of its reply have."""
        if breach := before_call(self.limits, self.tool_calls + ahead):
            raise self.reject(breach, "before_tool")

    def check_time(self, phase: str) -> None:
        if (now := monotonic_ns()) >= self.ledger.deadline:
            origin = self._origin()
            limit = max(0, int(self.ledger.deadline) - origin)
            breach = Breach("max_execution_time", (now - origin) // MS, limit // MS)
            raise self.reject(breach, phase)

    def check_spending(self, phase: str) -> None:
        if self.ledger.limits and (breach := self.ledger.breach()):
            raise self.reject(breach, phase)

    def reject(self, breach: Breach, phase: str, check: str | None = None) -> Failure:
        """Report a breach, and return the failure to raise for it.

        Calls that are under way together may each meet the limit, which is reported only once.
        """
        guardrail, observed, limit, budget, budget_key, *_ = breach
        unit, error_type = events.GUARDRAILS[guardrail]
        cause: Fields = {"check": check, "budget": budget, "budget_key": budget_key}
        cause |= {"guardrail": guardrail, "phase": phase}
        amounts: Fields = {"observed": observed, "limit": limit}
        self.span.check_live()
        if guardrail != self._rejected_by:
            self._rejected_by = guardrail
            self.point(events.GUARDRAIL_REJECTED, amounts, unit=unit, **cause)
            self.record(RejectionStep(self.iterations, **amounts, **cause))
        failure = Failure(error_type, str(breach), retryable=guardrail == "max_execution_time")
        failure.breach = breach
        return failure

    def refuse_above(self, failure: Failure) -> None:
        """A run of one call has no result, so the work around it has to learn why it stopped."""
        if failure.error_type in events.GUARDRAIL_ERRORS:
            steps = reversed(self.trace)
            failure.rejection = next((s for s in steps if isinstance(s, RejectionStep)), None)
        if parent := self.ledger.parent:
            parent.refusal = parent.refusal or failure

    def time_unfinished_calls(self) -> None:
        """Give each tool call and wait that the run's end cut short the time that it had taken."""
        waits, self._open_waits = self._open_waits, ()
        for wait in waits:
            wait.duration_ms = self.elapsed_ms() - wait.started_ms
            self.trace.append(wait)
        for step in self.trace:
            if type(step) is ToolStep and step.error_type == "interrupted" and not step.duration_ms:
                step.duration_ms = self.elapsed_ms() - step.started_ms

    def _origin(self) -> int:
        """Return when the run would have begun, had it used its time in one piece until now."""
        waited_ns = self.ledger.waits.total_ns() if self.ledger.waits else 0
        return self.started - self.used.elapsed_ns + waited_ns

    def _note_wait(self, waiting: bool) -> None:
        """The wait is also one of each tool call, stage and run that this run is inside."""
        assert self.host is not None
        for span in self.span.lineage():
            for timed in (span, span.ledger):
                with span.ledger.lock:
                    waits = timed.waits = timed.waits or Waits()
                waits.change(waiting)
        self.host.waits.change(waiting, self.host.throttled)

    async def _classified(self, work: Callable[[], Awaitable[object]]) -> Failure | None:
        try:
            await work()
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            self.span.check_live()
            if isinstance(error, Failure):
                refusal = self.ledger.refusal
                if refusal and refusal.rejection and error.error_type in _RAISED_BY_USERS:
                    self.record(refusal.rejection)  # Their code raised since its call was refused.
                    return refusal
                return error.with_traceback(None)
            self.span.abandon_children()  # Nothing foresaw it, so a span may still be open.
            return Failure.of(error, ErrorType.RUNNER_CRASHED, "the run crashed")
        return None

    def _close_books(self) -> None:
        self.memos.clear()
        if self.ledger.parent is not None:
            self.ledger.set_running(False)
        if self.span.abandoned:
            self.time_unfinished_calls()
        if listening(events.USAGE_RECORDED.name):
            totals = reports.own_totals(self.trace, self._unmetered, self.callbacks)
            if self.ledger.inline:  # Another library runs its tools, out of our sight.
                del totals["tool_time"]
            if self._timed_out:
                totals["time_limit"] = round(self.limits.max_execution_time_ms * MS)
                totals["timeout_grace"] = round(self.limits.timeout_grace_ms * MS)
            self.span.point(events.USAGE_RECORDED, totals, {})
