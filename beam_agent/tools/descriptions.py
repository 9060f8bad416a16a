"""What a programmer wrote about a tool and its parameters."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable
from types import UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin

import docstring_parser
from pydantic.fields import FieldInfo

from .._callables import body, layers

_OTHER_HEADINGS = re.compile(r"^(?:Keyword Arg(?:ument)?s|Other Parameters):$", re.MULTILINE)
# A line and those indented under it, if it starts as a parameter's entry does in any style.
_ENTRY = re.compile(
    r"^(?P<indent> *)(?:[:@](?P<tag>\w+) (?P<type>[^:\n]* )?)?(?P<names>\w+(?:, ?\w+)*)"
    r"(?P<rest>(?= *(?:[:(]|$)).*(?:\n+(?P=indent) +\S.*)*)\n?",
    re.MULTILINE,
)
_EMPTY_SECTION = re.compile(
    r"^(?:(?:Keyword |Other )?(?:Arg(?:ument)?s|Param(?:eter)?s|Attributes))"
    r"(?::\n(?!\n* )|\n-+\n(?=\n*(?:\Z|.+\n-+\n)))\n*",
    re.MULTILINE,
)
# Its entries look like those of parameters, and may have the same names.
_RESULT_SECTION = re.compile(
    r"^(?:Returns?|Yields?|Raises|Examples?)(?::(?:\n+ +.*)+|\n-+(?:\n(?!.+\n-+$).*)*)",
    re.MULTILINE,
)
# Words that tell a model nothing that the schema doesn't. `km` and `UTC` aren't among them.
_TYPE_WORDS = re.compile(
    r"\b(?:str(?:ing)?|int(?:eger)?|float|bool(?:ean)?|bytes|list|dict|tuple|set|object|none|any"
    r"|sequence|iterable|mapping|union|optional|of|or)s?\b|[][|,.() ]",
    re.IGNORECASE,
)


def docstring(function: Callable[..., Any]) -> str:
    """Return the function's docstring, or those of a callable object's class and its method."""
    *outer, inner = layers(function)
    for layer in outer:
        # Prefer a wrapper's own docstring, unless `wraps` copied it from `partial` or `Tool`.
        own = getattr(layer, "__dict__", {}).get("__doc__")
        own = layer.__doc__ if inspect.isfunction(layer) else own
        if own and all(own != type(each).__doc__ for each in outer):
            return inspect.cleandoc(own)
    if inspect.isroutine(inner):
        # Only through its instance can a local class's method find the docstring it inherits.
        method = next((each for each in outer if getattr(each, "__func__", None) is inner), inner)
        return inspect.getdoc(inner) or inspect.getdoc(method) or ""
    own = inner.__doc__, inspect.isfunction(body(inner)) and body(inner).__doc__
    return joined(inspect.cleandoc(each) for each in own if each)


def split(text: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return a docstring without its parameters' entries, and those by name.

    The parser drops text that it has no place for, so the rest is cut from the original.
    """
    text = "\n".join(line.rstrip() for line in text.splitlines())
    try:
        entries = docstring_parser.parse("\n" + _OTHER_HEADINGS.sub("Args:", text)).params
    except (docstring_parser.ParseError, IndexError):
        return text, {}
    notes = {
        name: entry.description
        for entry in entries
        for name in re.split(", ?", entry.arg_name)
        if entry.description and name in parameters
    }
    results = [range(*each.span()) for each in _RESULT_SECTION.finditer(text)]
    kept, position, whole = "", 0, dict(notes)
    for line in re.finditer("^", text, re.MULTILINE):
        found = _ENTRY.match(text, line.start())
        if not found or found.start() < position or any(found.start() in r for r in results):
            continue
        names = re.split(", ?", found["names"])
        if all(name in parameters for name in names):
            kind = _type_text(found, notes.get(names[0]))
            if kind is not None:
                kept, position = kept + text[position : found.start()], found.end()
                if _TYPE_WORDS.sub("", kind):
                    whole |= {name: f"{whole.get(name, '')} ({kind})".lstrip() for name in names}
    return _EMPTY_SECTION.sub("", kept + text[position:] + "\n"), whole


def _type_text(entry: re.Match[str], note: str | None) -> str | None:
    """Return what an entry says besides its note, or None if it is no parameter's entry."""
    said = " ".join(entry["rest"].split())
    if entry["tag"] != "type":
        if not note or not said.endswith(note := " ".join(note.split())):
            return None
        said = said.removesuffix(note)
    said = f"{entry['type'] or ''}{said}".strip(": ")
    return said[1:-1] if said.startswith("(") and said.endswith(")") else said


def annotated_notes(hint: Any) -> list[str | None]:
    """Return the descriptions in `Annotated`: a string, a `Doc` or a `Field`'s."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return [*annotated_notes(arguments[0]), *map(_note_of, arguments[1:])]
    optional = origin in (Union, UnionType) and len(arguments) == 2 and type(None) in arguments
    if optional or origin in (Required, NotRequired):
        return [note for each in arguments for note in annotated_notes(each)]
    return annotated_notes(hint.__value__) if hasattr(hint, "__value__") else []


def _note_of(metadata: object) -> str | None:
    if isinstance(metadata, FieldInfo):
        return metadata.description
    return metadata if isinstance(metadata, str) else getattr(metadata, "documentation", None)


def joined(notes: Iterable[str | None]) -> str:
    return "\n\n".join(dict.fromkeys(filter(None, notes)))
