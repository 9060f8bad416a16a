"""Finding JSON in a reply's fences, tags and prose. Every pattern here takes linear time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_OPENING = re.compile(
    r"(?:`{3,}+|~{3,}+)[ \t]*+(?:[a-z][\w+-]*+[ \t]*+\r?\n(?!\s*+[`~])|json[5c]?\b)?"
    r"|[`*]++|<(?:\w++_)?(?:answer|json|output|result|response)>"
    r"|(?:the )?(?:final )?(?:answer|result|output|json)\**+(?: is\b:?|:|(?=\n))",
    re.IGNORECASE,
)
_CLOSING_TAG = re.compile(r"</\w++>\Z")
_FENCED_LINE = re.compile(r"(?<![`~])([`~]{3,}+)[^`\n]{0,20}+\n\s*+([^\n]++)\s*+[`~]{3,}+")
# A bracket, a string that holds JSON, or what is left over from a value that was closed too soon.
_START = re.compile(r'[\[{]|"(?=[\[{]{1,3}\\)|(?P<stray>"\w++"\s*+:|[\]}])')
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}
_COULD_BE_PROSE = re.compile(r"\[[\d ]*+\]|\{\}")  # A citation, an index, a box to tick.
_LINE_END = re.compile(r"[ \t]*+(?:[\r\n]|```|\Z)")
_MAX_LAYERS = 4


class Piece(NamedTuple):
    text: str
    could_be_prose: bool = False


def undressed(reply: str) -> str:
    """Take off the fence, tag, emphasis or label around a whole reply."""
    text = reply.strip("\ufeff\u200b \t\r\n")
    for _ in range(_MAX_LAYERS):
        if opening := _OPENING.match(text):
            text = _CLOSING_TAG.sub("", text[opening.end() :].rstrip("`~*. \t\r\n")).strip()
    return text


def bracketed(reply: str) -> Iterator[Piece]:
    """Yield each outermost object or array. One that is never closed runs to the end."""
    end = 0
    while found := _START.search(reply, end):
        if found["stray"]:
            end = found.end()
            yield Piece(found[0])
            continue
        start, end, depth = found.start(), len(reply), 0
        for token in _TOKEN.finditer(reply, start):
            depth += _DEPTH.get(token[0], 0)
            if not depth:
                end = token.end()
                break
        text = reply[start:end]
        alone = reply[start - 1 : start] in ("", "\n") and _LINE_END.match(reply, end)
        yield Piece(text, bool(_COULD_BE_PROSE.fullmatch(text)) and not alone)


def fenced_lines(reply: str) -> Iterator[Piece]:
    """Yield each line that has a fence to itself, as a number or a word may."""
    return (Piece(found[2].strip()) for found in _FENCED_LINE.finditer(reply))
