"""An agent's settings: checked once, and compiled into what its runs use."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from .._checks import check_label
from ..guard.budget import Budget
from ..guard.hooks import Hook
from ..guard.limits import Guardrails
from ..messages import Message
from ..models.policies import Policy, Route, plan_routes
from ..models.protocol import Model
from ..tools.tool import Toolbox, Toolset
from .compression import Compressor
from .run import Run

if TYPE_CHECKING:
    from .output import OutputType

Verifier = Callable[[Run], Any]
"""Returns True, False or `Rejected("why")`. It may be async."""

_LISTS = ("tools", "required_tools", "policies", "model_hooks", "tool_hooks")


@dataclass(frozen=True, eq=False)
class Settings:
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
    model_hooks: Sequence[Callable[..., Any]] = ()
    tool_hooks: Sequence[Callable[..., Any]] = ()

    _routes: list[Route] = field(init=False, repr=False)
    _tools: Toolbox = field(init=False, repr=False)
    _toolsets: list[Toolset] = field(init=False, repr=False)
    _output: "OutputType | None" = field(init=False, repr=False)
    _preamble: tuple[Message, ...] = field(init=False, repr=False)
    _model_hooks: list[Hook] = field(init=False, repr=False)
    _tool_hooks: list[Hook] = field(init=False, repr=False)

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
        put("_model_hooks", list(map(Hook.of, self.model_hooks)))
        put("_tool_hooks", list(map(Hook.of, self.tool_hooks)))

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


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _output_type(hint: Any) -> "OutputType | None":
    if hint is None or hint is str:
        return None
    from .output import OutputType  # Loads pydantic.

    return OutputType(hint)
