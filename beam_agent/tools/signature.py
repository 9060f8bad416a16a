"""A function's parameters as a JSON Schema, and a model's arguments as keyword arguments."""

import dataclasses
import functools
import inspect
import typing
from collections import deque
from collections.abc import Callable, Iterator
from itertools import repeat
from types import SimpleNamespace
from typing import Annotated, Any, NotRequired

import docstring_parser
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    RootModel,
    Secret,
    SecretBytes,
    SecretStr,
    TypeAdapter,
    ValidationError,
    with_config,
)
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from .. import _json
from .._text import clip
from ..models.protocol import ToolSpec
from .context import ToolContext

_SCALARS = (str, int, float, bool)
_ANY_OBJECT = TypeAdapter(dict[str, Any])


class Signature:
    """`parse` turns JSON text into keyword arguments, or raises `ValidationError`.

    It leaves out the function's own defaults. The schema shows the simple ones, in `defaults`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        description: str | None,
        schema: dict[str, Any] | None,
    ) -> None:
        inner = inspect.unwrap(getattr(function, "func", function))
        doc = docstring_parser.parse(inspect.getdoc(inner) or "")
        self.context_parameter: str | None = None
        self.defaults: dict[str, Any] = {}
        # What a partial has bound is the application's to decide, never the model's.
        bound = function.keywords if isinstance(function, functools.partial) else {}
        adapter = _ANY_OBJECT
        if schema is None:
            notes = {note.arg_name: note.description for note in doc.params}
            open = [
                p for p in inspect.signature(function).parameters.values() if p.name not in bound
            ]
            adapter, schema = _compile(name, self._fields(name, inner, open, notes))
        elif bound:
            raise TypeError(f"the model could override the keywords bound in {name!r}")
        description = (doc.description or "") if description is None else description
        self.spec = ToolSpec(name, description.strip(), schema)
        self.parse: Callable[[Any], dict[str, Any]] = adapter.validator.validate_json
        self.explain = explain

    @staticmethod
    def show(arguments: dict[str, Any], given: dict[str, Any]) -> str:
        """Return validated arguments as JSON. A part that has no such form is shown as `given`."""
        return _json.dumps(_plain(arguments, given)).decode()

    def _fields(
        self, tool: str, inner: Any, parameters: list[inspect.Parameter], notes: dict[str, Any]
    ) -> dict[str, Any]:
        fields = {}
        for parameter in parameters:
            name = parameter.name
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the tool {tool!r} can't be given {name!r} by name")
            hint = _resolve(tool, inner, parameter)
            if any((typing.get_origin(h) or h) is ToolContext for h in (hint, *_options(hint))):
                self.context_parameter = name
            else:
                fields[name] = _field(hint, parameter.default, notes.get(name))
                if type(parameter.default) in _SCALARS:
                    self.defaults[name] = parameter.default
        return fields


def _plain(value: Any, given: Any) -> Any:
    """Reach the values themselves. A model's own serializer may mask, alter or leave out some."""
    if isinstance(value, RootModel):
        return _plain(value.root, given)
    if isinstance(value, BaseModel):
        parts = dict(value.model_extra or {})  # First, so that an extra can't hide a field.
        for name, each in type(value).model_fields.items():
            alias = each.validation_alias
            parts[alias if isinstance(alias, str) else name] = vars(value)[name]
        value = parts
    elif dataclasses.is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif isinstance(value, Secret | SecretStr | SecretBytes):
        value = value.get_secret_value()
    if isinstance(value, dict):
        return _plain_fields(value, given)
    if isinstance(value, set | frozenset):  # Sorted, so that every process shows the same.
        return sorted((_plain(each, None) for each in value), key=repr)
    if isinstance(value, list | tuple | deque):
        aligned = isinstance(given, list) and len(given) == len(value)
        return list(map(_plain, value, given if aligned else repeat(None)))
    if isinstance(value, Iterator):
        raise ValueError("showing an iterator would use it up")
    _json.dumps(value)  # Raises if it has no JSON form.
    return value


def _plain_fields(values: dict[Any, Any], given: Any) -> dict[Any, Any]:
    shown, fallback = {}, {}
    for key, each in values.items():
        try:
            shown[key] = _plain(each, given.get(key) if isinstance(given, dict) else None)
        except ValueError:
            if not isinstance(given, dict):
                raise
            fallback = given  # All of it, since the part may have come under an alias.
    return fallback | shown


def explain(error: ValueError) -> str:
    """Tell a model what was wrong with its JSON."""
    if not isinstance(error, ValidationError):
        return str(error)
    problems = (
        f"{'.'.join(map(str, each['loc']))}: {each['msg']}".removeprefix(": ")
        for each in error.errors(include_url=False, include_input=False)
    )
    return clip("; ".join(problems), 2000)


class UntitledSchema(GenerateJsonSchema):
    """A title that repeats a field's name costs tokens on every call, and says nothing."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _resolve(tool: str, inner: Any, parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    namespace = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner))
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]
    except NameError as error:
        raise TypeError(f"the tool {tool!r} has no type for {parameter.name!r}: {error}") from None


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if type(None) in typing.get_args(hint) else ()


def _field(hint: Any, default: Any, note: str | None) -> Any:
    if note:
        hint = Annotated[hint, Field(description=note)]
    if default is inspect.Parameter.empty:
        return hint
    if isinstance(default, FieldInfo):
        return Annotated[hint, default]
    if type(default) in _SCALARS:
        hint = Annotated[hint, Field(json_schema_extra={"default": default})]
    return NotRequired[hint]


def _compile(tool: str, fields: dict[str, Any]) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    try:
        arguments = TypedDict("Arguments", fields)  # type: ignore[misc]
        adapter = TypeAdapter(with_config(ConfigDict(extra="forbid"))(arguments))
        schema = adapter.json_schema(schema_generator=UntitledSchema)
    except PydanticUserError as error:
        if len(fields) > 1:  # Pydantic doesn't say which parameter it was.
            for name, hint in fields.items():
                _compile(tool, {name: hint})
        names = ", ".join(map(repr, fields))
        raise TypeError(f"the tool {tool!r} has no JSON schema for {names}") from error
    del schema["title"]
    return adapter, schema
