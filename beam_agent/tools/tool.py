"""Tools: plain functions, and what the model is told about them."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Protocol, overload, runtime_checkable

from .. import _json
from .._checks import check_number
from .._runtime.threads import is_async
from .._text import encodable
from ..models.protocol import ToolSpec

if TYPE_CHECKING:
    from .signature import Signature

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class ToolError(Exception):
    """Raise it in a tool to hand its message to the model, which may then try something else."""


@dataclass(frozen=True)
class Tool:
    """A function with its options. `@tool` makes one, and calling it calls the function.

    With `parameters`, a JSON Schema, the function gets the model's arguments as they are.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    timeout_s: float | None = None
    needs_approval: bool = False
    side_effect: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"a tool is a function, not {self.function!r}")
        inner = getattr(self.function, "func", self.function)
        name = str(self.name or getattr(inner, "__name__", type(inner).__name__))
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} is no tool name: use up to 64 letters, digits, '_' and '-', "
                "as in tool(function, name=...)"
            )
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"the tool {name!r} is a generator; a tool returns its result")
        if self.timeout_s is not None:
            check_number("timeout_s", self.timeout_s)
        object.__setattr__(self, "name", name)

    @functools.cached_property
    def signature(self) -> "Signature":
        from .signature import Signature

        return Signature(self.function, self.name, self.description, self.parameters)

    @functools.cached_property
    def is_async(self) -> bool:
        return is_async(self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        if instance is None:
            return self
        return replace(self, function=functools.partial(self.function, instance))

    def __getstate__(self) -> dict[str, Any]:
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        function: Any = self.function
        inner = getattr(function, "func", function)
        holder: Any = sys.modules.get(getattr(inner, "__module__", ""))
        for part in getattr(inner, "__qualname__", "").split("."):
            holder = getattr(holder, part, None)
        if isinstance(holder, Tool) and holder.function is inner:
            found = _CalledOnLoad(holder._get_function)
            bound = function is not inner and functools.partial(
                found, *function.args, **function.keywords
            )
            state["function"] = bound or found
        return state

    @functools.cached_property
    def _get_function(self) -> Callable[[], Any]:
        """Pickle finds a function by its name, which `@tool` has taken. It can find this one."""
        function = self.function

        def get() -> Any:
            return function

        get.__module__ = function.__module__
        get.__qualname__ = f"{function.__qualname__}._get_function"
        return get


class _CalledOnLoad:
    """Pickles as whatever `get()` returns on the other side."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self._get = get

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._get()(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._get, ()


@overload
def tool(function: Callable[..., Any], /, **options: Any) -> Tool: ...
@overload
def tool(**options: Any) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a `Tool`, as `@tool`, `@tool(timeout_s=5)` or `tool(function, name="other")`."""
    if function is None:
        return functools.partial(tool, **options)
    if isinstance(function, Tool):
        return replace(function, **options)
    return Tool(function, **options)


def render(result: object) -> str:
    """Return a tool's string, or else its result's JSON."""
    return encodable(str(result)) if isinstance(result, str) else _json.dumps(result).decode()


def materialized(result: object) -> object:
    """Read a result that can be read only once."""
    return list(result) if isinstance(result, Iterator) else result


@runtime_checkable
class Toolset(Protocol):
    """Tools that are only known when a run starts, such as an MCP server's."""

    async def list_tools(self) -> Sequence[Tool]: ...


class Toolbox(dict[str, Tool]):
    """Tools by name, with their `specs`."""

    def __init__(self, tools: Iterable[Callable[..., Any]]) -> None:
        for function in tools:
            each = function if isinstance(function, Tool) else Tool(function)
            if each.name in self:
                raise ValueError(f"two tools are named {each.name!r}")
            self[each.name] = each
        self.specs: tuple[ToolSpec, ...] = tuple(each.signature.spec for each in self.values())

    def require(self, names: Iterable[str]) -> None:
        if missing := [name for name in names if name not in self]:
            raise ValueError(f"required_tools names {missing[0]!r}, which is none of the tools")
