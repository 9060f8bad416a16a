"""The configuration that runs are made from."""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from .._checks import check_label
from .._runtime.bridge import run_sync
from ..guard.budget import Budget
from ..guard.limits import Guardrails
from ..messages import Message, check_transcript
from ..models.policies import Policy, Route, plan_routes
from ..models.protocol import Model
from ..tools.tool import Tool, Toolbox, ToolContext, ToolError, Toolset
from .compression import Compressor
from .loop import execute
from .resume import resumed_state
from .run import Run, RunError
from .state import RunState
from .streaming import StreamItem, stream

if TYPE_CHECKING:
    from .output import OutputType

Verifier = Callable[[Run], Any]
"""Returns True, False or `Rejected("why")`. It may be async."""


@dataclass(frozen=True, eq=False)
class Agent:
    """A model, its tools and its limits. Immutable: tasks, threads and loops may all share one."""

    model: Model | str
    _: KW_ONLY
    tools: Sequence[Callable[..., Any] | Toolset] = ()
    instructions: str | None = field(default=None, repr=False)
    name: str | None = None
    guardrails: Guardrails = field(default_factory=Guardrails)
    required_tools: Sequence[str] = ()
    verifier: Verifier | None = None
    output_type: Any = None
    compressor: Compressor | Literal["fold"] | None = "fold"
    on_unknown_tool: Literal["fail", "retry"] = "fail"
    policies: Sequence[Policy] = ()
    budget: Budget | None = None

    _routes: list[Route] = field(init=False, repr=False)
    _tools: Toolbox = field(init=False, repr=False)
    _toolsets: list[Toolset] = field(init=False, repr=False)
    _output: "OutputType | None" = field(init=False, repr=False)
    _preamble: tuple[Message, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check()
        put = partial(object.__setattr__, self)
        for name in _LISTS:
            put(name, tuple(getattr(self, name)))
        put("name", None if self.name is None else check_label("name", self.name))
        put("_routes", plan_routes(self.model, self.policies))
        put("_toolsets", [each for each in self.tools if isinstance(each, Toolset)])
        put("_tools", Toolbox(each for each in self.tools if not isinstance(each, Toolset)))
        if not self._toolsets:
            self._tools.require(self.required_tools)
        put("_output", _output_type(self.output_type))
        prompts = [self.instructions, self._output.prompt if self._output else None]
        system = "\n\n".join(filter(None, prompts))
        put("_preamble", (Message("system", system),) if system else ())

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
        return await execute(self._begin(goal, history, deps, idempotency_key))

    def run_sync(self, goal: str, **options: Any) -> Run:
        """`run`, for synchronous code. It works inside a running event loop too."""
        return run_sync(partial(self.run, goal, **options))

    def stream(self, goal: str, **options: Any) -> AsyncGenerator[StreamItem, None]:
        """`run`, yielding text deltas and steps as they come, and the `Run` last.

        Leaving early cancels the run.
        """
        state = self._begin(goal, **options)

        async def start(listener: Callable[[StreamItem], None]) -> Run:
            state.listener = listener
            return await execute(state)

        return stream(start)

    async def resume(self, run: Run, answers: Mapping[str, Any], *, deps: Any = None) -> Run:
        """Go on with a suspended run, under what is left of its limits.

        `answers` has an entry for each pending call's id: True, False or `Rejected("why")` for an
        approval; the value, a `ToolError` or `Rejected` for a result.
        """
        state = resumed_state(self, run, answers)
        state.deps = deps
        return await execute(state)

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
        state = self._begin(goal, None, context.deps, context.idempotency_key)
        state.can_suspend = False
        run = await execute(state)
        try:
            run.raise_for_error()
        except RunError as error:
            # The cause goes in the trace: it is for the developer, and not for a model's eyes.
            raise ToolError(f"the agent failed ({run.error_type})") from error
        return run.answer if self.output_type is None else run.output

    def _begin(
        self,
        goal: str,
        history: Iterable[Message] | None = None,
        deps: Any = None,
        idempotency_key: str | None = None,
    ) -> RunState:
        if not isinstance(goal, str):
            raise TypeError(f"a goal is a string, not {type(goal).__name__}")
        messages = [] if history is None else list(history)
        if messages:
            check_transcript(messages)
        state = RunState(self, messages)
        state.goal = Message("user", goal)
        state.add(state.goal)
        state.deps = deps
        if idempotency_key is not None:
            state.key = check_label("idempotency_key", idempotency_key)
        return state

    def _check(self) -> None:
        expected = {
            "instructions": isinstance(self.instructions, str | None) or "a string",
            "guardrails": isinstance(self.guardrails, Guardrails) or "a Guardrails",
            "budget": isinstance(self.budget, Budget | None) or "a Budget",
            "verifier": self.verifier is None or callable(self.verifier) or "a function",
            "compressor": self.compressor in (None, "fold")
            or callable(self.compressor)
            or "a function",
            **{name: _is_list(getattr(self, name)) or "a list" for name in _LISTS},
        }
        for name, kind in expected.items():
            if kind is not True:
                raise TypeError(f"{name} must be {kind}, not {type(getattr(self, name)).__name__}")
        if self.on_unknown_tool not in ("fail", "retry"):
            raise ValueError(f"on_unknown_tool is 'fail' or 'retry', not {self.on_unknown_tool!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        self.__dict__.update(settings)
        self.__post_init__()


_LISTS = ("tools", "required_tools", "policies")


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _output_type(hint: Any) -> "OutputType | None":
    if hint is None or hint is str:
        return None
    from .output import OutputType  # Loads pydantic.

    return OutputType(hint)
