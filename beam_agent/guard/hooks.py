"""Functions that stand in front of a model turn or a tool call, and may change or refuse it."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..telemetry import takes

Proceed = Callable[[Any], Awaitable[Any]]


class Hook(NamedTuple):
    function: Callable[..., Any]
    name: str
    wants_context: bool

    @staticmethod
    def of(function: Callable[..., Any]) -> "Hook":
        if not callable(function) or not (takes(function, 2) or takes(function, 3)):
            raise TypeError(
                f"a hook takes (request or call, proceed[, context]), unlike {function!r}"
            )
        inner = getattr(function, "func", function)
        # A third parameter with a default is the hook's own setting, unless it is named `context`.
        third = list(inspect.signature(function).parameters)[2:3]
        wants_context = takes(function, 3) and (third == ["context"] or not takes(function, 2))
        return Hook(function, getattr(inner, "__name__", type(inner).__name__), wants_context)


Review = Callable[[Hook, Any, bool], Any]
"""Checks what a hook returned, before the next one out sees it. It is told if it had proceeded."""


def chain(hooks: Sequence[Hook], innermost: Proceed, context: object, review: Review) -> Proceed:
    """Return `innermost` inside the hooks, of which the first is outermost."""

    async def link(hook: Hook, inner: Proceed, subject: Any) -> Any:
        proceeded = False

        async def proceed(changed: Any) -> Any:
            nonlocal proceeded
            if type(changed) is not type(subject):
                raise TypeError(f"proceed takes a {type(subject).__name__}")
            result = await inner(changed)
            proceeded = True
            return result

        result = hook.function(*(subject, proceed, context)[: 2 + hook.wants_context])
        result = await result if inspect.isawaitable(result) else result
        return review(hook, result, proceeded)

    for hook in reversed(hooks):
        innermost = partial(link, hook, innermost)
    return innermost
