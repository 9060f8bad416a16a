"""What lies under a partial, a bound method or a decorator, and what its parameters are."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints


def layers(function: Callable[..., Any]) -> list[Any]:
    """Return the callable and all that it wraps, outermost first."""
    found: list[Any] = []
    layer: Any = function
    while layer is not None and not any(layer is each for each in found):
        found.append(layer)
        if isinstance(layer, functools.partial):
            layer = layer.func
        elif inspect.ismethod(layer):
            layer = layer.__func__
        else:
            layer = getattr(layer, "__wrapped__", None)
    return found


def body(inner: Any) -> Any:
    """Return the function that has the parameters of a class, or of an object that is called."""
    if inspect.isroutine(inner):
        return inner
    return inner.__init__ if inspect.isclass(inner) else type(inner).__call__


def bound_keywords(function: Callable[..., Any]) -> set[str]:
    partials = (each for each in layers(function) if isinstance(each, functools.partial))
    return {name for each in partials for name in each.keywords}


def parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if isinstance(function, functools.partial):  # `update_wrapper` hides what it has bound.
        function = functools.partial(function.func, *function.args, **function.keywords)
    return list(inspect.signature(function).parameters.values())


def hint_of(inner: Any, parameter: inspect.Parameter) -> Any:
    """Resolve one hint alone, so that a bad one on the result or a bound parameter does no harm."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return get_type_hints(holder, _namespace(inner), include_extras=True)["hint"]


def asks_for(hint: Any, kind: type) -> bool:
    """Say whether a hint is this class, with or without type arguments, or an optional one."""
    options = get_args(hint) if type(None) in get_args(hint) else ()
    return any((get_origin(each) or each) is kind for each in (hint, *options))


def _namespace(inner: Any) -> dict[str, Any]:
    """Return the names that a hint in quotes may use: its module's, and its class's own classes."""
    function = inner if inspect.isclass(inner) else inspect.unwrap(body(inner))
    names = getattr(function, "__globals__", None) or vars(inspect.getmodule(inner))
    owner = names.get(function.__qualname__.partition(".")[0])
    return dict(inspect.getmembers_static(owner, inspect.isclass)) | names
