"""Keys that validation dropped, in a type of which only some parts take extra keys.

Pydantic can forbid extras for a whole value, but that overrules the parts that ask for them.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import RootModel

_NOT_SCHEMAS = ("default", "metadata", "serialization")


class _Shape(NamedTuple):
    """`fields` has the field that each key fills, or None if an `AliasPath` reaches into it."""

    fields: dict[str, str | None]
    names: frozenset[str]
    is_open: bool


class Extras:
    """What each model, dataclass and TypedDict in a pydantic core schema does with a key."""

    def __init__(self, core_schema: Any) -> None:
        self._classes: dict[type, _Shape] = {}
        self._typed_dicts: list[_Shape] = []
        self.can_forbid_all = True
        for node in _nodes(core_schema):
            if node.get("type") in ("model", "dataclass", "typed-dict"):
                shape = _shape(node)
                if node["type"] == "typed-dict":
                    self._typed_dicts.append(shape)
                else:
                    self._classes[node["cls"]] = shape
                # A model's own `__init__` validates afresh, without the caller's options.
                if shape.is_open or node.get("custom_init"):
                    self.can_forbid_all = False

    def dropped(self, value: Any, given: Any, path: str = "") -> Iterator[str]:
        """Yield the path of each key in `given` that the validated `value` had no place for."""
        if isinstance(value, RootModel):
            yield from self.dropped(value.root, given, path)
        elif isinstance(given, list) and isinstance(value, list | tuple | deque):
            for index, (kept, item) in enumerate(zip(value, given, strict=False)):
                yield from self.dropped(kept, item, f"{path}{index}.")
        elif isinstance(given, dict) and (shape := self._shape_of(value)):
            for key, item in given.items():
                if name := shape.fields.get(key):
                    kept = value.get(name) if type(value) is dict else getattr(value, name, None)
                    yield from self.dropped(kept, item, f"{path}{key}.")
                elif key not in shape.fields and not shape.is_open:
                    yield path + key
        elif isinstance(given, dict) and isinstance(value, dict):
            # By position where validation has converted the key, as to an int.
            for (key, item), kept in zip(given.items(), value.values(), strict=False):
                yield from self.dropped(value.get(key, kept), item, f"{path}{key}.")

    def _shape_of(self, value: Any) -> _Shape | None:
        if type(value) is not dict:
            return self._classes.get(type(value))
        fitting = (each for each in self._typed_dicts if value.keys() <= each.names)
        return min(fitting, key=lambda each: len(each.names), default=None)


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)  # Or else it holds fields, by any names.
        if is_node:
            yield schema
        schema = [each for key, each in schema.items() if not (is_node and key in _NOT_SCHEMAS)]
    if isinstance(schema, list | tuple):
        for each in schema:
            yield from _nodes(each)


def _shape(node: dict[str, Any]) -> _Shape:
    config, holder = node.get("config", {}), node
    kinds = ("model-fields", "dataclass-args", "typed-dict")
    while holder["type"] not in kinds and "schema" in holder:  # Past the class's validators.
        holder = holder["schema"]
    declared = holder.get("fields", {})
    if isinstance(declared, list):
        declared = {each["name"]: each for each in declared if isinstance(each, dict)}
    fields: dict[str, str | None] = {}
    for name, field in declared.items():
        alias = field.get("validation_alias", name)
        paths: Any = [[alias]] if isinstance(alias, str) else alias
        for key, *deeper in paths if isinstance(paths[0], list) else [paths]:
            fields[key] = None if deeper else name
        if config.get("validate_by_name"):
            fields[name] = name
    chosen = config.get("extra_fields_behavior") in ("allow", "ignore")
    return _Shape(fields, frozenset(declared), chosen or holder.get("extra_behavior") == "allow")
