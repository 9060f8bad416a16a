"""An agent's settings: checked once, and compiled into what its runs use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, get_args

from .._checks import check_label
from .._generics import Deps, Output
from ..guard.budget import Budget, Budgets, check_budgets
from ..guard.hooks import Hook, wants_context
from ..guard.limits import Guardrails
from ..guard.turn import ModelContext
from ..messages import Message
from ..models.policies import Policy, Route, Router
from ..models.protocol import Model, OutputSchema, ProviderTool
from ..tools.context import ToolContext
from ..tools.tool import Toolbox, Toolset
from .callbacks import Instructions, ModelHook, ToolHook, Verifier
from .compression import Compressor
from .options import check_guardrails, check_instructions

if TYPE_CHECKING:
    from .output import OutputType

OutputMode = Literal["auto", "native", "prompt"]
_LISTS = ("tools", "required_tools", "policies", "model_hooks", "tool_hooks")


class Keywords(TypedDict, Generic[Deps, Output], total=False):
    """The keywords of `Settings`, less `output_type`, for the overloads of `Agent()`."""

    tools: Sequence[Callable[..., Any] | Toolset | ProviderTool]
    tool_choice: str | None
    output_mode: OutputMode
    instructions: Instructions[Deps] | None
    name: str | None
    guardrails: Guardrails
    required_tools: Sequence[str]
    verifier: Verifier[Output, Deps] | None
    compressor: Compressor | Literal["fold"] | None
    on_unknown_tool: Literal["fail", "retry"]
    policies: Sequence[Policy]
    budget: Budgets | None
    model_hooks: Sequence[ModelHook[Deps]]
    tool_hooks: Sequence[ToolHook[Deps]]


@dataclass(frozen=True, eq=False)
class Settings:
    """The fields of an `Agent`."""

    model: Model | str
    """A string such as `"openai:NAME"`, or a model object."""
    _: KW_ONLY
    tools: Sequence[Callable[..., Any] | Toolset | ProviderTool] = ()
    """Functions, `Tool`s, `MCPTools` and `ProviderTool`s that the model may call."""
    tool_choice: str | None = None
    """`"required"`, or a tool's name, to make the model call a tool in its first turn."""
    instructions: Instructions[Any] | None = field(default=None, repr=False)
    """The system message, or a function of `deps` that returns it."""
    name: str | None = None
    """The `agent` field of its events, and its name as a tool."""
    guardrails: Guardrails = field(default_factory=Guardrails)
    """The limits on each run."""
    required_tools: Sequence[str] = ()
    """Names of tools that must have succeeded for an answer to pass verification."""
    verifier: Callable[..., Any] | None = None
    """`verifier(run)` or `verifier(run, context)`, which returns True, False or `Rejected`."""
    output_type: Any = None
    """Any type that pydantic can validate. The answer's value is then `run.output`."""
    output_mode: OutputMode = "auto"
    """Whether the provider enforces the schema: `auto` where it can, `native` or `prompt`."""
    compressor: Compressor | Literal["fold"] | None = "fold"
    """Shortens a context that is over its limit: `"fold"`, `fn(messages, limit)` or None."""
    on_unknown_tool: Literal["fail", "retry"] = "fail"
    """Whether a call to a tool that doesn't exist fails the run, or goes back to the model."""
    policies: Sequence[Policy] = ()
    """`Retry`, `RateLimit`, `CircuitBreaker` and `Fallback`. Retries are on by default."""
    budget: Budgets | None = None
    """One `Budget` or several, which every run spends."""
    model_hooks: Sequence[Callable[..., Any]] = ()
    """Functions `hook(request, proceed)` around each model turn, outermost first."""
    tool_hooks: Sequence[Callable[..., Any]] = ()
    """Functions `hook(call, proceed)` around each tool call, outermost first."""

    _routes: list[Route] = field(init=False, repr=False)
    _router: Router = field(init=False, repr=False)
    _budgets: tuple[Budget, ...] = field(init=False, repr=False)
    _tools: Toolbox = field(init=False, repr=False)
    _toolsets: list[Toolset] = field(init=False, repr=False)
    _output: "OutputType | None" = field(init=False, repr=False)
    _demands: dict[str, Any] = field(init=False, repr=False)
    _preamble: tuple[Message, ...] = field(init=False, repr=False)
    _verifier_wants_context: bool = field(init=False, repr=False)
    _model_hooks: list[Hook] = field(init=False, repr=False)
    _tool_hooks: list[Hook] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check()
        put = partial(object.__setattr__, self)
        for name in _LISTS:
            put(name, tuple(getattr(self, name)))
        put("name", None if self.name is None else check_label("name", self.name))
        put("_router", Router(self.policies))
        put("_routes", self._router.own_routes(self.model))
        put("_budgets", check_budgets(self.budget))
        if not isinstance(self.budget, Budget | None):
            put("budget", self._budgets)
        put("_toolsets", [each for each in self.tools if isinstance(each, Toolset)])
        own = (each for each in self.tools if not isinstance(each, Toolset | ProviderTool))
        put("_tools", Toolbox(own))
        put("_output", _output_type(self.output_type))
        put("_demands", self._request_fields())
        if not self._toolsets:
            self._check_tool_names(self._tools)
        put(
            "_preamble", () if callable(self.instructions) else self._preamble_of(self.instructions)
        )
        # Its parameter's name says nothing, since people also call an answer's sources `context`.
        put(
            "_verifier_wants_context",
            self.verifier and wants_context(self.verifier, ToolContext, after=1, by_name=False),
        )
        put("_model_hooks", [Hook.of(each, ModelContext) for each in self.model_hooks])
        put("_tool_hooks", [Hook.of(each, ToolContext) for each in self.tool_hooks])

    def _request_fields(self) -> dict[str, Any]:
        more: dict[str, Any] = {}
        required = self.output_mode == "native"
        if self._output and self.output_mode != "prompt":
            more["output"] = OutputSchema(self._output.schema, self._output.prompt, required)
        elif required:
            raise ValueError("output_mode='native' needs an output_type other than str")
        if tools := tuple(each for each in self.tools if isinstance(each, ProviderTool)):
            more["provider_tools"] = tools
        return more

    def _check_tool_names(self, tools: Toolbox) -> None:
        tools.require(self.required_tools)
        if self.tool_choice == "required":
            if not (tools or "provider_tools" in self._demands):
                raise ValueError("tool_choice is 'required', but the agent has no tools")
        elif self.tool_choice is not None and self.tool_choice not in tools:
            raise ValueError(
                f"tool_choice is None, 'required' or one of {list(tools)}, not {self.tool_choice!r}"
            )

    def _preamble_of(self, instructions: str | None) -> tuple[Message, ...]:
        prompts = instructions, self._output.prompt if self._output else None
        system = "\n\n".join(filter(None, prompts))
        return (Message("system", system),) if system else ()

    def _routes_for(self, model: Model | str) -> list[Route]:
        if model is self.model or (isinstance(model, str) and model == self.model):
            return self._routes
        return self._router.routes_for(model)

    def _check(self) -> None:
        check_instructions(self.instructions)
        check_guardrails(self.guardrails)
        if not (self.verifier is None or callable(self.verifier)):
            raise self._wrong_type("verifier", "a function")
        if not isinstance(self.tool_choice, str | None):
            raise self._wrong_type("tool_choice", "'required' or a tool's name")
        if not (self.compressor in (None, "fold") or callable(self.compressor)):
            raise self._wrong_type("compressor", "a function")
        for name in _LISTS:
            if not _is_list(getattr(self, name)):
                raise self._wrong_type(name, "a list")
        if self.output_mode not in get_args(OutputMode):
            raise ValueError(
                f"output_mode is 'auto', 'native' or 'prompt', not {self.output_mode!r}"
            )
        if self.on_unknown_tool not in ("fail", "retry"):
            raise ValueError(f"on_unknown_tool is 'fail' or 'retry', not {self.on_unknown_tool!r}")

    def _wrong_type(self, name: str, expected: str) -> TypeError:
        return TypeError(f"{name} must be {expected}, not {type(getattr(self, name)).__name__}")

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.init}

    def __setstate__(self, settings: dict[str, Any]) -> None:
        self.__dict__.update(settings)
        self.__post_init__()


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _output_type(hint: Any) -> "OutputType | None":
    if hint is None or hint is str:
        return None
    from .output import OutputType  # Loads pydantic.

    return OutputType(hint)
