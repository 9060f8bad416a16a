"""A function's parameters as a JSON Schema, and a model's arguments as keyword arguments."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from .. import _callables, _json
from ..models.protocol import ToolSpec
from . import descriptions
from .context import ToolContext
from .decoding import decoded
from .schemas import Schema, portable
from .showing import show
from .validation import Validator, explain

_SCALARS = (str, int, float, bool)
_ANY_OBJECT = TypeAdapter(dict[str, Any])


class Signature:
    """`parse` turns JSON text into keyword arguments, or raises `ValueError`.

    It leaves out the function's own defaults. The schema shows the simple ones, in `defaults`.
    """

    # Here so that the executor and the gate needn't import their modules, which load pydantic.
    explain = staticmethod(explain)
    show = staticmethod(show)

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        description: str | None,
        schema: Schema | None,
    ) -> None:
        self.context_parameter: str | None = None
        self.defaults: dict[str, Any] = {}
        self.parse: Callable[[Any], dict[str, Any]]
        doc = descriptions.docstring(function)
        # What a partial has bound is the application's to decide, never the model's.
        bound = _callables.bound_keywords(function)
        if schema is None:
            inner = _callables.layers(function)[-1]
            parameters = _callables.parameters(function)
            doc, notes = descriptions.split(doc, _all_names(inner, parameters))
            unbound = [each for each in parameters if each.name not in bound]
            validator = _compile(name, self._fields(name, inner, unbound, notes))
            schema, self.parse = portable(validator.schema), validator.parse
            del schema["title"]
        elif bound:
            raise TypeError(f"the model could override the keywords bound in {name!r}")
        else:
            schema = portable(schema)
            self.parse = functools.partial(_parse_untyped, schema)
        self.spec = ToolSpec(name, (doc if description is None else description).strip(), schema)

    def _fields(
        self, tool: str, inner: Any, parameters: list[inspect.Parameter], notes: dict[str, Any]
    ) -> dict[str, Any]:
        fields = {}
        for parameter in parameters:
            name = parameter.name
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the tool {tool!r} can't be given {name!r} by name")
            hint = _resolve(tool, inner, parameter)
            if _callables.asks_for(hint, ToolContext):
                self.context_parameter = name
            else:
                fields[name] = _field(hint, parameter.default, notes.get(name))
                if type(parameter.default) in _SCALARS:
                    self.defaults[name] = parameter.default
        return fields


def _parse_untyped(schema: Schema, text: str) -> dict[str, Any]:
    try:
        given = _json.loads(text)
    except ValueError as error:
        raise ValueError(f"Invalid JSON: {error}") from None
    return _ANY_OBJECT.validate_python(decoded(given, schema))


def _all_names(inner: Any, parameters: list[inspect.Parameter]) -> set[str]:
    """Name the parameters, including any that a partial has bound, to cut from the docstring."""
    code = getattr(_callables.body(inner), "__code__", None)
    positional = code.co_varnames[: code.co_argcount] if code else ()
    return {*positional, *(each.name for each in parameters)}


def _resolve(tool: str, inner: Any, parameter: inspect.Parameter) -> Any:
    try:
        return _callables.hint_of(inner, parameter)
    except NameError as error:
        raise TypeError(f"the tool {tool!r} has no type for {parameter.name!r}: {error}") from None


def _field(hint: Any, default: Any, note: str | None) -> Any:
    if isinstance(default, FieldInfo):
        hint, default = Annotated[hint, default], inspect.Parameter.empty
    if description := descriptions.joined([*descriptions.annotated_notes(hint), note]):
        hint = Annotated[hint, Field(description=description)]
    if default is inspect.Parameter.empty:
        return hint
    if type(default) in _SCALARS:
        hint = Annotated[hint, Field(json_schema_extra={"default": default})]
    return NotRequired[hint]


def _compile(tool: str, fields: dict[str, Any]) -> Validator:
    try:
        arguments = TypedDict("Arguments", fields)  # type: ignore[misc]
        return Validator(with_config(ConfigDict(extra="forbid"))(arguments))
    except PydanticUserError as error:
        if len(fields) > 1:  # Pydantic doesn't say which parameter it was.
            for name, hint in fields.items():
                _compile(tool, {name: hint})
        names = ", ".join(map(repr, fields))
        raise TypeError(f"the tool {tool!r} has no JSON schema for {names}") from error
