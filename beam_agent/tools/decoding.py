"""Values that were JSON-encoded twice, as some models and servers send lists and objects."""

from contextlib import suppress
from typing import Any

from .. import _json
from .schemas import Schema, alternatives, types_of

_MAX_DEPTH = 32
_JSON_TYPES: dict[type, tuple[str, ...]] = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    type(None): ("null",),
}


def decoded(value: Any, schema: Schema) -> Any:
    """Read as JSON each string that stands where the schema allows no string."""
    return _decoded(value, [schema], schema, _MAX_DEPTH)


def _decoded(value: Any, schemas: list[Any], root: Schema, depth: int) -> Any:
    if not depth or not isinstance(value, str | list | dict):
        return value
    options = alternatives(schemas, root)
    if isinstance(value, str):
        allowed = {name for each in options for name in types_of(each)}
        if allowed and "string" not in allowed:
            with suppress(ValueError):
                inner = _decoded(_json.loads(value), options, root, depth - 1)
                if not allowed.isdisjoint(_JSON_TYPES[type(inner)]):
                    return inner
        return value
    if isinstance(value, list):
        arrays = [each for each in options if "array" in types_of(each)]
        return [
            _decoded(item, [_item(each, index) for each in arrays], root, depth - 1)
            for index, item in enumerate(value)
        ]
    objects = [each for each in options if "object" in types_of(each)]
    return {
        key: _decoded(item, [_property(each, key) for each in objects], root, depth - 1)
        for key, item in value.items()
    }


def _item(array: Schema, index: int) -> Any:
    places = array.get("prefixItems", ())
    return places[index] if index < len(places) else array.get("items", {})


def _property(node: Schema, key: str) -> Any:
    """Return False for a key that the object doesn't have, so that a union's others decide."""
    if key in node.get("properties", ()):
        return node["properties"][key]
    others = node.get("additionalProperties", "properties" not in node)
    return {} if others is True or "patternProperties" in node else others
