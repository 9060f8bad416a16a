"""JSON by pydantic's core, which loads on first use to keep `import beam_agent` quick."""

from collections.abc import Callable
from typing import Any


def dumps(value: object, fallback: Callable[[Any], Any] | None = None) -> bytes:
    """`fallback` converts a value of a type that pydantic doesn't know."""
    import pydantic_core

    return pydantic_core.to_json(value, fallback=fallback)


def loads(text: str | bytes | bytearray) -> Any:
    """Raise `ValueError` for anything but JSON nested at most 200 deep."""
    import pydantic_core

    return pydantic_core.from_json(text)
