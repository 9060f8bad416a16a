"""`needs_approval` as a function, which decides for each call from its validated arguments."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .. import _callables
from .._runtime.threads import invoke
from .context import ToolContext


class ApprovalRule:
    """Gives `function` the arguments that it names, and the context if it asks for that."""

    def __init__(
        self,
        function: Callable[..., Any],
        parameters: list[inspect.Parameter],
        names: Collection[str] | None,
        context_parameter: str | None,
    ) -> None:
        """`parameters` are the tool's function's. `names` are its arguments', if they are known."""
        self._function = function
        self._context = context_parameter or (None if "context" in (names or ()) else "context")
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        bound, own = _callables.bound_keywords(function), _callables.parameters(function)
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in own)
        wanted = [p for p in own if p.kind is not p.VAR_KEYWORD and p.name not in bound]
        self._names = {each.name for each in wanted}
        self._required = {each.name for each in wanted if each.default is each.empty}
        for each in wanted:
            # Even one with a default is checked: misspelt, it would always get that default.
            known = names is None or each.name in names or each.name == self._context
            if not known or each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise TypeError(
                    f"needs_approval takes the tool's arguments by name, and {each.name!r} is none "
                    f"of {sorted(names or ())}; bind a setting of its own with functools.partial"
                )

    async def applies(self, arguments: Mapping[str, Any], context: ToolContext[Any]) -> bool:
        values = {**self._defaults, **arguments}
        if self._context:
            values.pop(self._context, None)
            values |= {self._context: context} if self._context in self._names else {}
        if not self._required <= values.keys():  # An untyped call lacks one, so ask.
            return True
        if not self._takes_all:
            values = {name: values[name] for name in self._names & values.keys()}
        verdict = await invoke(self._function, **values)
        if verdict not in (True, False):  # A forgotten `return` mustn't open the gate.
            raise TypeError(f"needs_approval returned {type(verdict).__name__}, not a bool")
        return bool(verdict)
