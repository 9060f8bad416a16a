"""Choosing events and labelling them, as metric definitions and alert rules both do."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from beam_agent._checks import check_label
from beam_agent._runtime.threads import is_async
from beam_agent._text import clip, encodable
from beam_agent.telemetry import takes

Fields = dict[str, Any]
Keep = Mapping[str, Any] | Callable[..., object] | None
"""The values wanted of each field; or `keep(metadata)`; or `keep(metadata, measurements)`."""
Test = Callable[[Fields, Fields], object]

MISSING = "(none)"
OVERFLOW = "(other)"
_MAX_LABEL_CHARS = 200
_SEVERAL = list, tuple, set, frozenset


def compile_keep(keep: Keep) -> Test | None:
    """Return `test(metadata, measurements)`, or None to keep everything."""
    if keep is None:
        return None
    if isinstance(keep, Mapping):
        return _matcher(keep)
    if not callable(keep) or is_async(keep):
        raise TypeError(f"keep must be a mapping or a plain function, not {keep!r}")
    if takes(keep, 1):
        return lambda metadata, _: keep(metadata)
    if takes(keep, 2):
        return keep
    raise TypeError(
        f"keep takes (metadata) or (metadata, measurements), not {inspect.signature(keep)}"
    )


def _matcher(keep: Mapping[str, Any]) -> Test:
    choices = [
        (field, (wanted, *wanted) if isinstance(wanted, _SEVERAL) else (wanted,))
        for field, wanted in keep.items()
    ]

    def test(metadata: Fields, _: Fields) -> bool:
        return all(field in metadata and metadata[field] in values for field, values in choices)

    return test


def check_fields(setting: str, fields: Iterable[str]) -> tuple[str, ...]:
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise TypeError(f"{setting} must be a list of metadata fields, not {fields!r}")
    return tuple(dict.fromkeys(check_label(f"each of {setting}", field) for field in fields))


def label(value: object) -> str:
    """Return any metadata value as short text that every exporter can encode."""
    return MISSING if value is None else encodable(clip(str(value), _MAX_LABEL_CHARS))
