"""Choosing events and labelling them, as metric definitions and alert rules both do."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from beam_agent._checks import check_label
from beam_agent._text import clip, encodable
from beam_agent._threads import is_async

Fields = dict[str, Any]
Keep = Mapping[str, Any] | Callable[..., object] | None
"""Metadata that must be equal; or `keep(metadata)`; or `keep(metadata, measurements)`."""
Test = Callable[[Fields, Fields], object]

MISSING = "(none)"
OVERFLOW = "(other)"
_MAX_LABEL_CHARS = 200


def compile_keep(keep: Keep) -> Test | None:
    """Return `test(metadata, measurements)`, or None to keep everything."""
    if keep is None:
        return None
    if isinstance(keep, Mapping):
        wanted = dict(keep).items()
        return lambda metadata, _: wanted <= metadata.items()
    if not callable(keep) or is_async(keep):
        raise TypeError(f"keep must be a mapping or a plain function, not {keep!r}")
    signature = inspect.signature(keep)
    if _takes(signature, 1):
        return lambda metadata, _: keep(metadata)
    if _takes(signature, 2):
        return keep
    raise TypeError(f"keep takes (metadata) or (metadata, measurements), not {signature}")


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        return bool(signature.bind(*range(count)))
    except TypeError:
        return False


def check_fields(setting: str, fields: Iterable[str]) -> tuple[str, ...]:
    if isinstance(fields, str) or not isinstance(fields, Iterable):
        raise TypeError(f"{setting} must be a list of metadata fields, not {fields!r}")
    return tuple(dict.fromkeys(check_label(f"each of {setting}", field) for field in fields))


def label(value: object) -> str:
    """Return any metadata value as short text that every exporter can encode."""
    return MISSING if value is None else encodable(clip(str(value), _MAX_LABEL_CHARS))
