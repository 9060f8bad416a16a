"""A JSON Schema as columns of a Beam schema, and JSON values as their cells.

Only types that both Parquet and BigQuery writers take are used. That rules out Beam's logical
types, so dates and decimals stay the text that they are in JSON. A value that has no one shape is
kept whole, as JSON text.
"""

import json
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import GenericAlias
from typing import Any, NamedTuple, Optional

from apache_beam.typehints import schemas

from .._text import encodable

Schema = Mapping[str, Any]

ATOMS = {"string": str, "integer": int, "number": float, "boolean": bool}
_INT64 = range(-(2**63), 2**63)
_EXACT_IN_A_FLOAT = 2**53


class CellError(ValueError):
    """A value that its column can't hold. The text doesn't quote it."""


class Column(NamedTuple):
    """`cell` turns a JSON value into what a Beam row holds."""

    type: Any
    cell: Callable[[Any], Any]


def column_of(schema: Schema, path: str, root: Schema, inside: tuple[str, ...] = ()) -> Column:
    """Return the schema's column. `inside` has the `$ref`s that led here, to detect recursion."""
    options, inside = _alternatives(schema, root, inside)
    values = [each for each in options if each.get("type") != "null"]
    column = _holding(values, path, root, inside)
    return column if len(values) == len(options) and all(values) else nullable(column)


def fields_of(root: Schema, path: str) -> dict[str, Column]:
    """Return a column for each field, or none unless the value is always an object with fields."""
    options, inside = _alternatives(root, root, ())
    return _fields(options, path, root, inside) if all(map(_has_fields, options)) else {}


def _holding(options: list[Schema], path: str, root: Schema, inside: tuple[str, ...]) -> Column:
    """Return the one column that holds a value of any of these schemas."""
    kinds = {each.get("type", "") for each in options}
    if not kinds:
        return _json_text(path)
    if kinds <= {"integer", "number"}:
        return _atom(float if "number" in kinds else int, path)
    if kinds <= ATOMS.keys():
        return _atom(ATOMS[kinds.pop()], path) if len(kinds) == 1 else _plain_text(path)
    if all(map(_has_fields, options)):
        return _struct(_fields(options, path, root, inside))
    if kinds == {"array"} or (kinds == {"object"} and not any("properties" in o for o in options)):
        members = [member for each in options for member in _members(each)]
        member = column_of({"anyOf": members}, f"{path}[]", root, inside)
        return _list(member) if kinds == {"array"} else _map(member)
    return _json_text(path)


def _fields(
    objects: list[Schema], path: str, root: Schema, inside: tuple[str, ...]
) -> dict[str, Column]:
    """The classes of a union share a row, in which a field that some of them lack may be null."""
    columns = {}
    for name in dict.fromkeys(name for each in objects for name in each["properties"]):
        options = [each["properties"][name] for each in objects if name in each["properties"]]
        if not all(name in each.get("required", ()) for each in objects):
            options.append({"type": "null"})
        columns[name] = column_of({"anyOf": options}, f"{path}.{name}", root, inside)
    check_names(columns, path)
    return columns


def _has_fields(schema: Schema) -> bool:
    return bool(schema.get("properties")) and not schema.get("additionalProperties")


def _members(schema: Schema) -> list[Schema]:
    """Return the schemas of what an array or a map holds."""
    rest = schema.get("items", schema.get("additionalProperties"))
    patterned = schema.get("patternProperties", {}).values()
    return [*schema.get("prefixItems", ()), *patterned, *filter(None, [rest])] or [{}]


def _alternatives(
    schema: Schema, root: Schema, inside: tuple[str, ...]
) -> tuple[list[Schema], tuple[str, ...]]:
    """Flatten unions and references, and add the latter to `inside`. `{}` stands for any value."""
    if not isinstance(schema, Mapping) or (reference := schema.get("$ref")) in inside:
        return [{}], inside
    if reference:
        target = root
        for part in reference.split("/")[1:]:
            target = target[part]
        return _alternatives(target, root, (*inside, reference))
    if not (found := [_alternatives(each, root, inside) for each in _options(schema)]):
        return [schema if schema.get("type") else {}], inside
    options = [option for options, _ in found for option in options]
    return options, tuple({reference for _, references in found for reference in references})


def check_names(names: Iterable[str], path: str) -> None:
    seen = set()
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
            rule = "a Python name that is no keyword and doesn't start with '_'"
            raise TypeError(f"{path} can't have the column {name!r}: a Beam row takes {rule}")
        if name.lower() in seen:  # BigQuery ignores case.
            raise TypeError(f"{path} would have two columns named {name!r}: rename one")
        seen.add(name.lower())


def row_type(columns: Mapping[str, Any]) -> Any:
    """Return a `NamedTuple` with these fields, which Beam encodes as a row and can pickle."""
    return schemas.named_tuple_from_schema(schemas.named_fields_to_schema(dict(columns)))


def _atom(kind: type, path: str) -> Column:
    def cell(value: Any) -> Any:
        if value is None:
            raise CellError(f"{path} is None, which its type doesn't allow")
        if kind is int and int(value) not in _INT64:
            raise CellError(f"{path} is too large for a column of 64 bits; make it text")
        if kind is float and isinstance(value, int) and abs(value) > _EXACT_IN_A_FLOAT:
            raise CellError(f"{path} is too large for a column of floats to hold; make it text")
        if kind is str and encodable(value) != value:
            raise CellError(f"{path} has half of a surrogate pair, which UTF-8 can't hold")
        return kind(value)

    return Column(kind, cell)


def _plain_text(path: str) -> Column:
    text = _atom(str, path).cell
    return Column(str, lambda value: text(value if isinstance(value, str) else json.dumps(value)))


def _json_text(path: str) -> Column:
    text = _atom(str, path).cell
    return Column(str, lambda value: text(json.dumps(value, ensure_ascii=False)))


def nullable(column: Column) -> Column:
    """Use `Optional`: Beam would treat `T | None` as a type that only Python can decode."""
    kind = Optional[column.type]  # type: ignore[name-defined]  # noqa: UP045
    return Column(kind, lambda value: None if value is None else column.cell(value))


def _options(schema: Schema) -> list[Schema]:
    """Return any alternatives, however they are written: a union, several types or choices."""
    if union := schema.get("anyOf") or schema.get("oneOf"):
        return list(union)
    kinds = schema.get("type")
    if kinds is None and (choices := schema.get("enum")):
        names = {kind: name for name, kind in ATOMS.items()} | {type(None): "null"}
        kinds = list({names.get(type(choice)) for choice in choices})
    return [{**schema, "type": kind} for kind in kinds] if isinstance(kinds, list) else []


def _list(item: Column) -> Column:
    kind = GenericAlias(Sequence, item.type)
    return Column(kind, lambda values: [item.cell(value) for value in values])


def _map(item: Column) -> Column:
    kind = GenericAlias(Mapping, (str, item.type))
    return Column(kind, lambda values: {key: item.cell(value) for key, value in values.items()})


def _struct(columns: Mapping[str, Column]) -> Column:
    row = row_type({name: column.type for name, column in columns.items()})

    def cell(values: Mapping[str, Any]) -> Any:
        return row(*(column.cell(values.get(name)) for name, column in columns.items()))

    return Column(row, cell)
