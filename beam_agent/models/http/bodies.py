"""A request's body, as pieces of JSON that are sent without being encoded or copied again."""

import secrets
from collections.abc import Sequence
from itertools import groupby

import aiohttp
import msgspec
from aiohttp.abc import AbstractStreamWriter

from ... import _json

_LARGE_BYTES = 2**17
"""Below this, to copy a piece costs less than to give it a system call of its own."""
_WRITE_BYTES = 2**18
_PLACEHOLDER = secrets.token_hex(16)  # It is never sent, so no text can imitate it.
_QUOTED_PLACEHOLDER = f'"{_PLACEHOLDER}"'.encode()


class Encoded:
    """A part of a body that is JSON already. In a list, it may be several items."""

    __slots__ = ("pieces",)

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces


def pieces_of(value: object) -> list[bytes]:
    """Return a value's JSON, with the pieces of each `Encoded` in it as they are.

    NaN and infinity, which no server takes, become null. Pydantic's encoder would spend several
    times as long, nearly all of it on the `Encoded` parts.
    """
    held: list[Encoded] = []

    def hold(part: object) -> object:
        if not isinstance(part, Encoded):  # Such as a subclass of `str`, or a `Path`.
            return _json.plain(part)
        held.append(part)
        return _PLACEHOLDER

    text = msgspec.json.encode(value, enc_hook=hold)
    if not held:
        return [text]
    first, *others = text.split(_QUOTED_PLACEHOLDER)
    pieces = [first]
    for part, following in zip(held, others, strict=True):
        pieces += *part.pieces, following
    return pieces


def pieces_of_items(items: Sequence[object]) -> list[bytes]:
    """Return a list's JSON without its brackets."""
    pieces = pieces_of(items)
    pieces[0] = pieces[0][1:]
    pieces[-1] = pieces[-1][:-1]
    return pieces


def packed(pieces: Sequence[bytes]) -> list[bytes]:
    """Join small pieces to their small neighbours."""
    if sum(map(len, pieces)) < _LARGE_BYTES:
        return [b"".join(pieces)]
    blocks: list[bytes] = []
    for is_large, run in groupby(pieces, lambda piece: len(piece) >= _LARGE_BYTES):
        neighbours = list(run)
        blocks += neighbours if is_large else [b"".join(neighbours)]
    return blocks


class Payload(aiohttp.Payload):
    """Sends pieces under one Content-Length. A huge one goes in parts, so the loop isn't held."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        super().__init__(None, content_type="application/json")
        self._blocks = packed(pieces)
        self._length = sum(map(len, self._blocks))

    @property
    def size(self) -> int:
        return self._length

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._blocks).decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        for block in self._blocks:
            for start in range(0, len(block), _WRITE_BYTES):
                await writer.write(memoryview(block)[start : start + _WRITE_BYTES])
