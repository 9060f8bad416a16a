"""Event names, and the patterns that select them."""

import re
from collections.abc import Sequence

Pattern = str | Sequence[str]
"""A dotted name, `"prefix.*"` or `"*"`; or the same as a tuple or list of segments."""

_NAME = re.compile(r"[^.*\s]+(?:\.[^.*\s]+)*")


def check_name(name: object) -> str:
    """Return `name` if an event may have it, and raise otherwise."""
    if not isinstance(name, str):
        raise TypeError(f"an event name is a dotted string, not {type(name).__name__}")
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} is no event name: join non-empty segments with dots, without spaces or '*'"
        )
    return name


def check_pattern(pattern: Pattern) -> str:
    """Return `pattern` as a dotted string."""
    if isinstance(pattern, tuple | list):
        if any("." in segment for segment in pattern):
            raise ValueError(f"{pattern!r} has a dot in a segment; attach_many takes several names")
        pattern = ".".join(pattern)
    if not isinstance(pattern, str):
        raise TypeError(f"an event pattern is a string or segments, not {type(pattern).__name__}")
    if pattern != "*":
        check_name(pattern.removesuffix(".*"))
    return pattern


def matches(pattern: str, name: str) -> bool:
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern
