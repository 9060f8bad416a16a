"""Functions that stand in front of a model turn or a tool call, and may change or refuse it."""

import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from ..telemetry import takes
from .callbacks import Callbacks

Proceed = Callable[[Any], Awaitable[Any]]
_CONTEXT_TYPES = re.compile(r"\b(Tool|Model|Foreign)Context\b")


class Hook(NamedTuple):
    function: Callable[..., Any]
    name: str
    wants_context: bool
    ours: bool = True
    """Whether it is the runtime's own, so that its time is overhead."""

    @staticmethod
    def of(function: Callable[..., Any]) -> "Hook":
        if not callable(function) or not (takes(function, 2) or takes(function, 3)):
            raise TypeError(
                f"a hook takes (request or call, proceed[, context]), unlike {function!r}"
            )
        inner = getattr(function, "func", function)
        name = getattr(inner, "__name__", type(inner).__name__)
        return Hook(function, name, wants_context(function, after=2), ours=False)


def wants_context(function: Callable[..., Any], after: int, by_name: bool = True) -> bool:
    """Say whether the function takes a context after so many arguments.

    A parameter with a default is its own setting, unless it has our type or is named `context`.
    """
    if not takes(function, after + 1):
        return False
    if not takes(function, after):
        return True
    with suppress(ValueError, IndexError):  # Some built-ins have no signature.
        parameter = list(inspect.signature(function).parameters.values())[after]
        is_typed = _CONTEXT_TYPES.search(str(parameter.annotation))
        return bool(is_typed) or (by_name and parameter.name == "context")
    return False


Review = Callable[[Hook, Any, bool], Any]
"""Checks what a hook returned, before the next one out sees it. It is told if it had proceeded."""


def chain(
    hooks: Sequence[Hook], innermost: Proceed, context: object, review: Review, clock: Callbacks
) -> Proceed:
    """Return `innermost` inside the hooks, of which the first is outermost."""

    async def link(hook: Hook, inner: Proceed, subject: Any) -> Any:
        proceeded = False

        async def proceed(changed: Any) -> Any:
            nonlocal proceeded
            if type(changed) is not type(subject):
                raise TypeError(f"proceed takes a {type(subject).__name__}")
            with nullcontext() if hook.ours else clock.proceeding():
                result = await inner(changed)
            proceeded = True
            return result

        with nullcontext() if hook.ours else clock.inside():
            result = hook.function(*(subject, proceed, context)[: 2 + hook.wants_context])
            result = await result if inspect.isawaitable(result) else result
        return review(hook, result, proceeded)

    for hook in reversed(hooks):
        innermost = partial(link, hook, innermost)
    return innermost
