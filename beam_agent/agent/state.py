"""Everything that one run has done so far. Nothing outside this package sees it."""

from collections.abc import Sequence
from typing import Any

from ..guard.failures import Failure
from ..guard.limits import Guardrails
from ..guard.scope import Scope
from ..guard.steps import ToolStep, VerificationStep
from ..messages import ToolCall
from ..models.tokens import Estimator
from ..telemetry import unique_id
from ..tools.gate import Answer, PendingCall, Suspendable
from .effects import ran_in
from .kept_budgets import titles
from .options import RunOptions, check_option
from .run import Checkpoint, Delegation, Run, run_in
from .settings import Settings
from .transcript import Transcript


class RunState:
    """One run's settings and progress, which the loop's steps read and change.

    `calls` are the newest reply's tool calls, until they are answered. By their ids, `steps` has
    those that have started, `answers` what came from outside, and `delegations` those whose
    sub-agents are suspended.
    """

    scope: Scope
    started_early = False

    def __init__(
        self, agent: Settings, options: RunOptions, transcript: Transcript, prior: Checkpoint
    ) -> None:
        self.agent, self.options, self.transcript, self.prior = agent, options, transcript, prior
        self.limits: Guardrails = check_option("guardrails", options.guardrails) or agent.guardrails
        self.routes = agent._routes if options.model is None else agent._routes_for(options.model)
        self.budgets = check_option("budget", options.budget) or ()
        self.labels = check_option("labels", options.labels)
        check_option("instructions", options.instructions)
        self.own_instructions: str | None = None
        self.tools, self.estimator = agent._tools, Estimator(self.routes[0].name)
        self.key = prior.key or options.idempotency_key or ""
        self.calls: Sequence[ToolCall] = ()
        self.steps: dict[str, ToolStep] = {}
        self.answers: dict[str, Answer] = {}
        self.pending: tuple[PendingCall, ...] = ()
        self.output_retries = prior.output_retries
        self.repairs = prior.repairs
        self.delegations: dict[str, Delegation] = {}
        self.answer: str | None = None
        self.output: Any = None
        self.verification: VerificationStep | None = None

    def prepare_answers(self) -> None:
        """Pick up the suspended sub-agents. Raise unless each call that was let through can run."""
        for id, answer in self.answers.items():
            tool = self.tools.get(name := answer.pending.name)
            if resumption := answer.resumption:
                if tool is None or not isinstance(tool.function, Suspendable):
                    raise ValueError(f"this agent has no sub-agent {name!r} for the waiting call")
                prepared = tool.function.pick_up(resumption, self.options.deps)
                self.answers[id] = Answer(answer.pending, resumption._replace(prepared=prepared))
            elif answer.approves and tool is None:
                raise ValueError(f"this agent has no tool {name!r} for the approved call")

    def run_key(self) -> str:
        self.key = self.key or unique_id()
        return self.key

    def prompt_tokens(self) -> int:
        return self.estimator.estimate(self.transcript.context, self.tools.specs)

    def succeeded(self) -> set[str]:
        steps = (step for step in self.scope.trace if isinstance(step, ToolStep))
        return {*self.prior.succeeded, *(step.call.name for step in steps if not step.error_type)}

    def _failed(self) -> set[str]:
        steps = (step for step in self.scope.trace if isinstance(step, ToolStep))
        ended = (step for step in steps if step.call.id not in self.delegations)
        return ran_in(ended).union(self.prior.failed) - self.succeeded()

    def to_run(self, failure: Failure | None = None) -> Run:
        run, transcript = run_in(self.scope, failure), self.transcript
        run.history, run.new_messages = transcript.history, transcript.new_messages.copy()
        if transcript.compressed:
            run.compressed = transcript.conversation()
        if self.answer is not None:
            run.execution_status, run.answer, run.output = "finished", self.answer, self.output
        if self.verification and not self.pending:
            run.verification_status = self.verification.status
        if self.pending:
            run.execution_status, run.pending = "suspended", self.pending
            run.checkpoint = self._checkpoint()
        return run

    def _checkpoint(self) -> Checkpoint:
        used, model = self.scope.used_so_far(), self.options.model
        has_own_model = (
            model is not None and self.routes[0].model is not self.agent._routes[0].model
        )
        return Checkpoint(
            key=self.key,
            goal_index=self.transcript.goal_index(),
            iterations=used.iterations,
            tool_calls=used.tool_calls - len(self.delegations),  # They count when they end.
            elapsed_ns=used.elapsed_ns,
            tokens=used.spent.tokens,
            cost=used.spent.cost,
            output_retries=self.output_retries,
            succeeded=tuple(sorted(self.succeeded())),
            failed=tuple(sorted(self._failed())),
            repeats=used.repeats,
            model=(model if isinstance(model, str) else "") if has_own_model else None,
            instructions=self.own_instructions,
            guardrails=self.options.guardrails,
            budgets=tuple(titles(self.scope.ledger.budgets, self.agent._budgets).elements()),
            labels=tuple((self.scope.ledger.labels or {}).items()),
            repairs=self.repairs,
            delegations=tuple(self.delegations.values()),
            account_id=unique_id() if self.scope.ledger.account else "",
        )
