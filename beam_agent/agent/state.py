"""Everything that one run has done so far, and the `Run` that this amounts to."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from .. import events
from .._text import clip, describe, format_traceback
from ..events import Declaration, ErrorType
from ..guard.ledger import Ledger
from ..guard.limits import Breach, Guardrails, before_turn, digest, fingerprint, to_nano
from ..guard.spans import Abandoned, Fields, Span
from ..guard.steps import RejectionStep, Step, ToolStep, VerificationStep
from ..messages import Message, ToolCall
from ..models.policies import Route
from ..models.tokens import Estimator
from ..telemetry import listening, unique_id
from ..tools.tool import Outcome, Toolbox, render
from ..usage import NANO
from . import reports
from .run import Checkpoint, PendingCall, Run

if TYPE_CHECKING:
    from .agent import Agent
    from .resume import Answer

MS = 1_000_000
FRESH = Checkpoint()


class Failure(Exception):
    """Ends a run, with its classification and a readable cause."""

    def __init__(self, error_type: ErrorType, reason: str, cause: BaseException | None = None):
        self.error_type = error_type
        self.reason = f"{reason}: {describe(cause)}" if cause is not None else reason
        self.traceback = None if cause is None else format_traceback(cause)

    @staticmethod
    def caused_by(error: BaseException, error_type: ErrorType, reason: str) -> BaseException:
        """Classify what escaped from a user's code. Ctrl-C belongs to the caller, and passes."""
        if isinstance(error, Failure | KeyboardInterrupt | GeneratorExit):
            return error
        return Failure(error_type, reason, error)


@dataclass(slots=True, eq=False, repr=False)
class RunState:
    """`context` is what the model sees. `calls` are the newest reply's, until they are answered."""

    agent: "Agent"
    history: list[Message]
    prior: Checkpoint = FRESH

    goal: Message | None = None
    deps: Any = None
    can_suspend: bool = True
    listener: Callable[[Any], None] | None = None
    folded_away: int = 0  # Messages of the conversation that came before the history.

    new_messages: list[Message] = field(default_factory=list)
    trace: list[Step] = field(default_factory=list)
    calls: Sequence[ToolCall] = ()
    outcomes: dict[str, ToolStep] = field(default_factory=dict)
    answers: "dict[str, Answer] | None" = None
    pending: tuple[PendingCall, ...] = ()
    compressed: bool = False
    answer: str | None = None
    output: Any = None
    verification: VerificationStep | None = None
    repeats: Counter[str] | None = None
    most_repeats: int = 0
    on_interrupt: Callable[[], None] | None = None
    _estimator: Estimator | None = None

    limits: Guardrails = field(init=False)
    routes: list[Route] = field(init=False)
    tools: Toolbox = field(init=False)
    context: list[Message] = field(init=False)
    call_ids: set[str] = field(init=False)
    key: str = field(init=False)
    iteration: int = field(init=False)
    tool_calls: int = field(init=False)
    output_retries: int = field(init=False)
    started: int = field(init=False)
    ledger: Ledger = field(init=False)
    span: Span = field(init=False)

    def __post_init__(self) -> None:
        agent, prior = self.agent, self.prior
        self.limits, self.routes, self.tools = agent.guardrails, agent._routes, agent._tools
        self.context = [*agent._preamble, *self.history]
        self.call_ids = {call.id for message in self.history for call in message.tool_calls}
        self.key, self.output_retries = prior.key, prior.output_retries
        self.iteration, self.tool_calls = prior.iterations, prior.tool_calls

    def open(self) -> float:
        """Start the clock and the run's span. Return the seconds until the hard timeout."""
        limits, prior, parent = self.limits, self.prior, Span.enclosing()
        time_left = limits.max_execution_time_ms * MS - prior.elapsed_ns
        self.started = monotonic_ns()
        self.ledger = ledger = Ledger(
            parent.ledger if parent else None,
            self.agent.name,
            min(self.started + time_left, parent.due) if parent else self.started + time_left,
            limits.max_total_tokens,
            to_nano(limits.max_cost_usd),
            self.agent.budget,
        )
        ledger.tokens, ledger.cost = prior.tokens, prior.cost
        if limits.max_repeats is not None:
            self.repeats = Counter(dict(prior.repeats))
        self.span = Span.isolated(events.RUN, parent, ledger, {})
        self.span.before_end = self._close_books
        if ledger.parent is not None:
            ledger.parent.runs_inside.add(ledger)
        return (max(0, time_left) + limits.timeout_grace_ms * MS) / NANO

    def _close_books(self) -> None:
        self.interrupt()
        if self.ledger.parent is not None:
            self.ledger.parent.runs_inside.discard(self.ledger)
        if listening(events.USAGE_RECORDED.name):
            totals = reports.own_totals([*self.trace, *self.outcomes.values()])
            self.span.point(events.USAGE_RECORDED, totals, {})

    def elapsed_ms(self) -> float:
        return (monotonic_ns() - self.started) / MS

    def time_left_s(self) -> float:
        return (self.ledger.deadline - monotonic_ns()) / NANO

    def add(self, message: Message) -> None:
        self.new_messages.append(message)
        self.context.append(message)

    def record(self, step: Step) -> None:
        self.trace.append(step)
        if self.listener:
            self.listener(step)

    def point(self, event: Declaration, measurements: Fields, **metadata: Any) -> None:
        self.check_wanted()
        self.span.point(event, measurements, {"iteration": self.iteration, **metadata})

    def estimator(self) -> Estimator:
        if self._estimator is None:
            self._estimator = Estimator(self.tools.specs)
        return self._estimator

    def prompt_tokens(self) -> int:
        return self.estimator().estimate(self.context)

    def idempotency_key(self, call: ToolCall) -> str:
        """Return a key that a resumed or replayed run gives to the same call, and to no other."""
        if self.answers and call.id in self.answers:
            return self.answers[call.id].pending.idempotency_key
        self.key = self.key or unique_id()
        return digest(self.key, self.iteration, self.calls.index(call), fingerprint(call, ""))

    def render(self, result: object) -> Outcome:
        """Turn what a tool returned into what the model reads."""
        return render(result)

    def succeeded(self) -> set[str]:
        steps = (step for step in self.trace if isinstance(step, ToolStep))
        return {*self.prior.succeeded, *(step.call.name for step in steps if not step.error_type)}

    def interrupt(self) -> None:
        """Bill the attempt in flight, if any. Both the caller and the abandoned task may ask."""
        bill, self.on_interrupt = self.on_interrupt, None
        if bill is not None:
            bill()

    def check_wanted(self) -> None:
        if self.span.state != "open":
            self.interrupt()
            raise Abandoned

    def check_limits(self, phase: str) -> None:
        """Raise unless the limits leave room for another model turn."""
        if breach := before_turn(self.limits, self.iteration, self.most_repeats):
            raise self.reject(breach, phase)
        if self.ledger.capped or monotonic_ns() >= self.ledger.deadline:
            self.check_time(phase)
            self.check_spending(phase)

    def check_time(self, phase: str) -> None:
        if (now := monotonic_ns()) >= self.ledger.deadline:
            origin = self.started - self.prior.elapsed_ns
            limit = max(0, int(self.ledger.deadline) - origin)
            raise self.reject(
                Breach("max_execution_time", (now - origin) // MS, limit // MS), phase
            )

    def check_spending(self, phase: str) -> None:
        if self.ledger.capped and (breach := self.ledger.breach()):
            raise self.reject(breach, phase)

    def reject(self, breach: Breach, phase: str, error_type: ErrorType | None = None) -> Failure:
        """Report a breach, and return the failure to raise for it."""
        guardrail, observed, limit = breach
        unit, usual_type = events.GUARDRAILS[guardrail]
        measurements = {"observed": observed, "limit": limit}
        self.point(
            events.GUARDRAIL_REJECTED, measurements, guardrail=guardrail, phase=phase, unit=unit
        )
        self.record(RejectionStep(self.iteration, guardrail, phase, observed, limit))
        return Failure(error_type or usual_type, str(breach))

    def close_calls(self, ending: str | None = None) -> None:
        """Answer the open calls in their order. With an `ending`, also those that never ran."""
        for call in self.calls:
            step = self.outcomes.get(call.id)
            if step is not None:
                if step.error_type == "interrupted":
                    step.duration_ms = self.elapsed_ms() - step.started_ms
                    step.result = f"Error: the run ended ({ending}) before this call returned."
                self.record(step)
                self._count_repeat(step)
            elif not ending:
                continue
            result = (
                step.result if step else f"Error: the run ended ({ending}) before this call ran."
            )
            self.add(Message("tool", clip(result, self.limits.max_tool_result_chars), (), call.id))
        self.calls = ()
        self.outcomes.clear()

    def _count_repeat(self, step: ToolStep) -> None:
        if self.repeats is not None:
            key = fingerprint(step.call, step.result)
            self.most_repeats = max(self.most_repeats, self.repeats[key])
            self.repeats[key] += 1

    def to_run(self, failure: Failure | None = None) -> Run:
        run = Run(
            "finished" if self.answer is not None else "failed",
            self.verification.status if self.verification else "not_run",
            self.answer,
            self.output,
            failure.error_type if failure else None,
            failure.reason if failure else None,
            self.iteration - self.prior.iterations,
            self.tool_calls - self.prior.tool_calls,
            self.ledger.usage(),
            self.elapsed_ms(),
            self.history,
            self.new_messages.copy(),
            self.trace.copy(),
            self._conversation() if self.compressed else None,
            failure.traceback if failure else None,
        )
        if self.pending and not failure:
            run.execution_status, run.pending = "suspended", self.pending
            run.checkpoint = self._checkpoint()
        return run

    def _conversation(self) -> list[Message]:
        return [message for message in self.context if message not in self.agent._preamble]

    def _checkpoint(self) -> Checkpoint:
        positions = (i for i, message in enumerate(self._conversation()) if message is self.goal)
        return Checkpoint(
            self.key,
            next(positions, None),
            self.iteration,
            self.tool_calls,
            self.prior.elapsed_ns + monotonic_ns() - self.started,
            self.ledger.tokens,
            self.ledger.cost,
            self.output_retries,
            tuple(sorted(self.succeeded())),
            tuple((self.repeats or {}).items()),
        )
