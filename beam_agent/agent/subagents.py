"""An agent as another's tool. What it waits for, its parent waits for."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, cast

from ..guard.inheritance import inherited_budgets
from ..tools.context import ToolContext
from ..tools.gate import Resumption, Suspendable, Suspended
from ..tools.tool import ToolError
from .effects import ran_in, ran_or_approved, with_effects
from .execution import Execution
from .kept_budgets import titles
from .options import RunOptions
from .run import Run, RunError

failed_sub_agents: ContextVar[list[Run] | None] = ContextVar("beam_agent.failed", default=None)
"""Set this to a list to hear of these runs. Otherwise only the model that called one is told."""


@dataclass(frozen=True, eq=False)
class SubAgent(Suspendable):
    """The function of the tool that `Agent.as_tool` returns."""

    prepare: Callable[[str, None, RunOptions], Execution]
    prepare_resume: Callable[[Run, Mapping[str, Any], RunOptions], Execution]
    is_typed: bool

    async def __call__(self, goal: str, context: ToolContext[Any]) -> Any:
        """Run where nobody could resume it: in a stage, or called by a function of the user's.

        Args:
            goal: The whole task. The agent sees nothing else of this conversation.
        """
        options = RunOptions(context.deps, context.idempotency_key, can_suspend=False)
        return self._result(await self.prepare(goal, None, options).run())

    async def go_on(self, resumption: Resumption | None, /, **arguments: Any) -> Any:
        context = arguments["context"]
        if resumption is None:
            options = RunOptions(context.deps, context.idempotency_key)
            run = await self.prepare(arguments["goal"], None, options).run()
        else:
            run = await cast(Execution, resumption.prepared).run()
        if run.checkpoint is None:
            if not run.ok and (failed := failed_sub_agents.get()) is not None:
                failed.append(run)
            return self._result(run, resumption)
        # What it inherited is its parent's to keep, and it will inherit that again.
        own = Counter(run.checkpoint.budgets) - titles(inherited_budgets())
        checkpoint = replace(run.checkpoint, labels=(), budgets=tuple(own.elements()))
        return Suspended(
            Run("suspended", history=run.context, pending=run.pending, checkpoint=checkpoint)
        )

    def pick_up(self, resumption: Resumption, deps: Any) -> Execution:
        return self.prepare_resume(resumption.saved, resumption.answers, RunOptions(deps))

    def _result(self, run: Run, resumption: Resumption | None = None) -> Any:
        try:
            run.raise_for_error()
        except RunError as error:
            earlier = ran_or_approved(resumption.saved, resumption.answers) if resumption else set()
            told = with_effects(f"the agent failed ({run.error_type})", earlier | ran_in(run.trace))
            # The cause goes in the trace: it is for the developer, and not for a model's eyes.
            raise ToolError(told) from error
        return run.output if self.is_typed else run.answer
