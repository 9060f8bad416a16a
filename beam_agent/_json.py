"""JSON by pydantic's core, which loads on first use to keep `import beam_agent` quick."""

from typing import Any


def dumps(value: object) -> bytes:
    import pydantic_core

    return pydantic_core.to_json(value)


def loads(text: str | bytes | bytearray) -> Any:
    """Raise `ValueError` for anything but JSON nested at most 200 deep."""
    import pydantic_core

    return pydantic_core.from_json(text)
