"""Reading a JSON Schema, and rewriting a tool's in a form that every provider accepts.

Providers refuse a whole request for one odd schema. A rewrite may allow more than the original
did, since the tool still checks its arguments, and says in a description what it had to leave out.
"""

from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import unquote

from .. import _json

Schema = dict[str, Any]

_COMBINERS = ("allOf", "anyOf", "oneOf")
_BRANCHES = ("then", "else")
_HOLD_SCHEMAS = (*_COMBINERS, *_BRANCHES, "items", "prefixItems", "additionalProperties", "not")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_NOT_AT_THE_ROOT = (*_COMBINERS, "enum", "const", "not", "if", *_BRANCHES)
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# Servers send `null` for these, and older drafts allow `"required": true` on a property.
_FORMS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(_HOLD_NAMED_SCHEMAS, dict),
    **dict.fromkeys((*_COMBINERS, "required", "enum", "prefixItems", "examples"), list),
    **dict.fromkeys(("description", "title", "format", "pattern", "$ref"), str),
    "items": (dict, list),
    "additionalProperties": (dict, bool),
}


def portable(schema: Schema) -> Schema:
    """Return a copy that is a plain object at its root, with no form that a provider refuses."""
    root = _rewrite(schema, _mend)
    root = _flatten(root, root, {})
    _declare_required(root)
    root.pop("$schema", None)
    return _rewrite(root, lambda node: _without_broken_ref(node, root))


def alternatives(schemas: Iterable[Any], root: Schema) -> list[Schema]:
    """Return the schemas that may describe a value, with references and unions opened."""
    waiting, seen, found = list(schemas), set(), []
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            inner = [each for key in _COMBINERS for each in node.get(key, ())]
            if "$ref" in node:
                inner.append(_target(node["$ref"], root) or {})
            waiting += inner
            if not inner or "type" in node:
                found.append(node)
    return found


def types_of(node: Schema) -> list[str]:
    """Return the JSON types that a schema allows, which are all of them if it names none."""
    named = node.get("type", _TYPES)
    return [named] if isinstance(named, str) else list(named)


def _target(ref: str, root: Schema) -> Schema | None:
    node: Any = root
    start, *steps = unquote(ref).split("/")
    if start.startswith("#") and start != "#" and not steps:
        return _anchored(start[1:], root)
    try:
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node if start == "#" and isinstance(node, dict) else None


def _anchored(name: str, root: Schema) -> Schema | None:
    """Before `$anchor`, drafts named a schema with an `$id` that starts with `#`."""
    waiting: list[Any] = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            if node.get("$anchor") == name or node.get("$id") == f"#{name}":
                return node
            waiting += node.values()
        elif isinstance(node, list):
            waiting += node
    return None


def _rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Schema:
    """Change each schema, inner ones first. A property's name or a default is never a keyword."""
    node = dict(schema) if isinstance(schema, dict) else {}  # Few providers take `true`.
    for key, value in node.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            node[key] = {name: _rewrite(each, change) for name, each in value.items()}
        elif key in _HOLD_SCHEMAS and isinstance(value, list):
            node[key] = [_rewrite(each, change) for each in value]
        elif key in _HOLD_SCHEMAS and isinstance(value, dict):
            node[key] = _rewrite(value, change)
    return change(node)


def _mend(node: Schema) -> Schema:
    node = {key: each for key, each in node.items() if isinstance(each, _FORMS.get(key, object))}
    for repair in (_drop_unknown_type, _number_bounds, _tuple_as_list, _declare_required):
        repair(node)
    return node


def _drop_unknown_type(node: Schema) -> None:
    named = node.get("type")
    if not named or any(t not in _TYPES for t in (named if isinstance(named, list) else [named])):
        node.pop("type", None)


def _number_bounds(node: Schema) -> None:
    """Draft 4 made a bound exclusive with a flag beside it."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)


def _tuple_as_list(node: Schema) -> None:
    """OpenAI and Gemini want one schema for all the items of every array."""
    places = node.pop("items" if isinstance(node.get("items"), list) else "prefixItems", None)
    if places:
        node["items"] = _any_of([*places, node["items"]] if "items" in node else places)
        if "anyOf" in node["items"]:
            _note(node, f"The items, in order: {_json.dumps(places).decode()}")
    if "type" in node and "array" in types_of(node):
        node.setdefault("items", {})


def _declare_required(node: Schema) -> None:
    """Gemini refuses a required name that isn't among the properties."""
    if "required" in node:
        node["required"] = list(dict.fromkeys(n for n in node["required"] if isinstance(n, str)))
        if "properties" in node:
            node["properties"] |= {n: {} for n in node["required"] if n not in node["properties"]}


def _flatten(node: Schema, root: Schema, opened: dict[str, Schema]) -> Schema:
    """Make one object of a reference or a union, with the properties of all its members."""
    flat = {key: each for key, each in node.items() if key not in (*_NOT_AT_THE_ROOT, "$ref")}
    groups = {
        key: [_flatten(each, root, opened) for each in node.get(key, ())] for key in _COMBINERS
    }
    if ref := node.get("$ref"):
        if ref not in opened:
            opened[ref] = {"properties": {}}  # For a reference that leads back to itself.
            opened[ref] = _flatten(_target(ref, root) or {}, root, opened)
        flat = opened[ref] | flat
        groups["allOf"].append(opened[ref])
    forms: dict[str, list[Schema]] = {}
    required = list(node.get("required", ()))
    for combiner, members in groups.items():
        for member in members:
            for name, each in member["properties"].items():
                forms.setdefault(name, []).append(each)
        needs = [member.get("required", []) for member in members]
        everywhere = [n for each in needs for n in each if all(n in other for other in needs)]
        if combiner == "allOf":
            required += [name for each in needs for name in each]
        else:
            required += everywhere
            if any(name not in everywhere for each in needs for name in each):
                _note(flat, f"Give one of these sets of properties: {_json.dumps(needs).decode()}")
    for branch in (node[key] for key in _BRANCHES if isinstance(node.get(key), dict)):
        for name, each in _flatten(branch, root, opened)["properties"].items():
            forms.setdefault(name, []).append(each)
    properties = dict(node.get("properties", {}))
    for name, each in forms.items():
        properties[name] = properties.get(name) or _any_of(each)
    flat |= {"type": "object", "properties": properties}
    if required:
        flat["required"] = list(dict.fromkeys(required))
    return flat


def _without_broken_ref(node: Schema, root: Schema) -> Schema:
    if "$ref" in node and _target(node["$ref"], root) is None:
        del node["$ref"]
    return node


def _any_of(schemas: list[Schema]) -> Schema:
    distinct = list({_json.dumps(each): each for each in schemas}.values())
    return {"anyOf": distinct} if len(distinct) > 1 else next(iter(distinct), {})


def _note(node: Schema, text: str) -> None:
    node["description"] = f"{node.get('description', '')}\n{text}".lstrip()
