"""An agent, and the ways to run it."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._checks import check_label
from .._runtime.bridge import run_sync
from ..messages import Message, check_transcript
from ..tools.context import ToolContext
from ..tools.tool import Tool, ToolError
from .execution import Execution
from .options import RunOptions
from .resume import resumed_state
from .run import Checkpoint, Run, RunError
from .settings import Settings
from .state import RunState
from .streaming import StreamItem, stream
from .transcript import Transcript

_FRESH = Checkpoint()


@dataclass(frozen=True, eq=False)
class Agent(Settings):
    """A model, its tools and its limits. Immutable: tasks, threads and loops may all share one."""

    async def run(
        self,
        goal: str,
        *,
        history: Iterable[Message] | None = None,
        deps: Any = None,
        idempotency_key: str | None = None,
    ) -> Run:
        """Work towards `goal`. A failure is returned; only cancellation and misuse raise.

        `deps` goes to tools that ask for a `ToolContext`. Their keys derive from
        `idempotency_key`, so a repeated request that makes the same calls gets the same keys.
        """
        return await self.prepare(goal, history, RunOptions(deps, idempotency_key)).run()

    def run_sync(self, goal: str, **options: Any) -> Run:
        """`run`, for synchronous code. It works inside a running event loop too."""
        return run_sync(partial(self.run, goal, **options))

    def stream(
        self,
        goal: str,
        *,
        history: Iterable[Message] | None = None,
        deps: Any = None,
        idempotency_key: str | None = None,
    ) -> AsyncGenerator[StreamItem, None]:
        """`run`, yielding text deltas and steps as they come, and the `Run` last.

        Leaving early cancels the run.
        """
        return stream(self.prepare(goal, history, RunOptions(deps, idempotency_key)).run)

    async def resume(self, run: Run, answers: Mapping[str, Any], *, deps: Any = None) -> Run:
        """Go on with a suspended run, under what is left of its limits.

        `answers` has an entry for each pending call's id: True, False or `Rejected("why")` for an
        approval; the value, a `ToolError` or `Rejected` for a result.
        """
        return await self.prepare_resume(run, answers, RunOptions(deps)).run()

    def prepare(
        self, goal: str, history: Iterable[Message] | None, options: RunOptions
    ) -> Execution:
        """Check a run's input, and return it ready to go. This is how to embed the runner."""
        if not isinstance(goal, str):
            raise TypeError(f"a goal is a string, not {type(goal).__name__}")
        if options.idempotency_key is not None:
            check_label("idempotency_key", options.idempotency_key)
        messages = [] if history is None else list(history)
        if messages:
            check_transcript(messages)
        transcript = Transcript(self._preamble, messages, options.earlier_messages)
        added = transcript.add(Message("user", goal))
        transcript.goal = options.task or added
        return Execution(RunState(self, options, transcript, _FRESH))

    def prepare_resume(
        self, run: Run, answers: Mapping[str, Any], options: RunOptions
    ) -> Execution:
        """`prepare`, for a suspended run."""
        return Execution(resumed_state(self, run, answers, options))

    def as_tool(self, name: str | None = None, description: str | None = None) -> Tool:
        """Return a tool that hands a goal to this agent, within what the calling run has left."""
        if not (name := name or self.name):
            raise ValueError("as_tool needs a name: give one to it, or to the agent")
        description = description or f"Hand a task to the {name} agent, and get its answer."
        return Tool(self._delegate, name=name, description=description)

    async def _delegate(self, goal: str, context: ToolContext[Any]) -> Any:
        """Run as another agent's tool.

        Args:
            goal: The whole task. The agent sees nothing else of this conversation.
        """
        options = RunOptions(context.deps, context.idempotency_key, can_suspend=False)
        run = await self.prepare(goal, None, options).run()
        try:
            run.raise_for_error()
        except RunError as error:
            # The cause goes in the trace: it is for the developer, and not for a model's eyes.
            raise ToolError(f"the agent failed ({run.error_type})") from error
        return run.answer if self.output_type is None else run.output
