"""Users' values as ordinary pickles, except that our classes inside them go by field name."""

import pickle
from io import BytesIO
from typing import Any

from . import pickling_v1
from .values import fields_of, fill, is_value, value_class


def dumps(value: object) -> bytes:
    _Pickler(file := BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def loads(stored: bytes) -> Any:
    unpickler = pickling_v1.Unpickler if is_version1(stored) else _Unpickler
    return unpickler(BytesIO(stored)).load()


def is_version1(stored: bytes) -> bool:
    """Whether the pickle may hold a class of ours that isn't stored by field name."""
    return b"beam_agent." in stored and _beam_agent_value.__name__.encode() not in stored


def _beam_agent_value(name: str, fields: dict[str, Any]) -> Any:
    """Stored pickles call this by name, so it can move but can't be renamed."""
    return fill(object.__new__(value_class(__name__, name)), fields)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not is_value(value):
            return NotImplemented
        return _beam_agent_value, (type(value).__name__, fields_of(value))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == _beam_agent_value.__name__:
            return _beam_agent_value
        return value_class(module, name) or super().find_class(module, name)
