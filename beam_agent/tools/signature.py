"""A function's parameters as a JSON Schema, and a model's arguments as keyword arguments."""

import functools
import inspect
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, NotRequired

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from .._text import clip
from ..models.protocol import ToolSpec
from .tool import Tool, ToolContext

_ANY_OBJECT = TypeAdapter(dict[str, Any])


class Signature:
    """`parse` turns JSON text into keyword arguments, or raises `ValidationError`."""

    def __init__(self, tool: Tool) -> None:
        inner = inspect.unwrap(getattr(tool.function, "func", tool.function))
        doc = docstring_parser.parse(inspect.getdoc(inner) or "")
        self.context_parameter: str | None = None
        if tool.parameters is None:
            notes = {note.arg_name: note.description for note in doc.params}
            adapter, schema = _compile(tool.name, self._fields(tool, inner, notes))
        else:
            adapter, schema = _ANY_OBJECT, tool.parameters
        description = (doc.description or "") if tool.description is None else tool.description
        self.spec = ToolSpec(tool.name, description.strip(), schema)
        self.parse: Callable[[Any], dict[str, Any]] = adapter.validator.validate_json
        self.explain = explain
        if tool.parameters is not None and _bound(tool):
            raise TypeError(f"the model could override the keywords bound in {tool.name!r}")

    def _fields(self, tool: Tool, inner: Any, notes: dict[str, str | None]) -> dict[str, Any]:
        bound = _bound(tool)
        fields = {}
        for name, parameter in inspect.signature(tool.function).parameters.items():
            if name in bound:
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the tool {tool.name!r} can't be given {name!r} by name")
            hint = _resolve(tool.name, inner, parameter)
            if any((typing.get_origin(h) or h) is ToolContext for h in (hint, *_options(hint))):
                self.context_parameter = name
            else:
                fields[name] = _field(hint, parameter.default, notes.get(name))
        return fields


def _bound(tool: Tool) -> dict[str, Any]:
    """What a partial has bound is the application's to decide, never the model's."""
    return tool.function.keywords if isinstance(tool.function, functools.partial) else {}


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
    if type(default) in (str, int, float, bool):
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
