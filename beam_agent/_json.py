"""JSON by pydantic's core, which loads on first use to keep `import beam_agent` quick."""

from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def _core() -> Any:
    import pydantic_core

    return pydantic_core


def dumps(value: object, fallback: Callable[[Any], Any] | None = None) -> bytes:
    """`fallback` converts a value of a type that pydantic doesn't know."""
    encoded: bytes = _core().to_json(value, fallback=fallback)
    return encoded


def loads(text: str | bytes | bytearray) -> Any:
    """Raise `ValueError` for anything but JSON nested at most 200 deep."""
    return _core().from_json(text)


def plain(value: object) -> Any:
    """Return a copy that has only JSON's own types."""
    return loads(dumps(value))


def loads_or(text: str | bytes, default: Any) -> Any:
    """Return the text's value, or `default` if it isn't JSON."""
    try:
        return loads(text)
    except ValueError:
        return default
