"""A conversation as rows, and back."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import Connection

from ..agent.run import Run
from ..messages import Message
from ..storage import StoreError, sessions
from .conversation import Conversation, Page
from .metrics import SessionMetrics

_T = TypeVar("_T")
_Columns = dict[str, Any]
_MESSAGES = TypeAdapter(list[Message])
_METRICS = TypeAdapter(SessionMetrics)
_COMPACT: Any = {"exclude_defaults": True, "fallback": repr, "warnings": False}


def encode(after: Conversation, run: Run, added: list[Message]) -> tuple[_Columns, _Columns]:
    """Return the session's new head, and its new turn."""
    with suppress(ValueError):
        head = {
            "turns": after.turns,
            "length": after.length,
            "metrics": _METRICS.dump_json(after.metrics, **_COMPACT),
            "suspended": run.to_json().encode() if run.pending else None,
        }
        context = (
            None if run.compressed is None else _MESSAGES.dump_json(run.compressed, **_COMPACT)
        )
        return head, {"messages": _MESSAGES.dump_json(added, **_COMPACT), "context": context}
    raise StoreError("the run can't be stored: a reply's provider_data or usage has no JSON form")


def catch_up(connection: Connection, known: Conversation, head: Any) -> Conversation:
    """Return the conversation at `head`, reading only the turns that `known` lacks."""
    if head is None:
        return Conversation()
    if head.epoch != known.epoch or head.turns < known.turns:
        known = Conversation(head.epoch)
    if head.turns == known.turns:
        return known if head.resuming == known.resuming else replace(known, resuming=head.resuming)
    rows = sessions.turns_since(connection, head.id, known.turns)
    if len(rows) != head.turns - known.turns:
        raise StoreError("some of a session's turns are missing")
    page = known.last_page
    for row in rows:
        page = Page(page, partial(_decode_messages, row.messages))
    return Conversation(
        head.epoch,
        head.turns,
        head.length,
        page,
        _context(known.context, rows),
        decode_metrics(head.metrics),
        head.suspended and _decode(Run.from_json, head.suspended),
        head.resuming,
    )


def _context(earlier: Sequence[Message], rows: Sequence[Any]) -> list[Message]:
    """Decode only as far back as the last compression."""
    parts = []
    for row in reversed(rows):
        parts.append(_decode_messages(row.context or row.messages))
        if row.context:
            earlier = ()
            break
    return [*earlier, *(message for part in reversed(parts) for message in part)]


def _decode(parse: Callable[[bytes], _T], stored: bytes) -> _T:
    with suppress(ValueError, TypeError):  # Pydantic's error would quote the content.
        return parse(stored)
    raise StoreError("a session's record is corrupt, or in a newer format")


_decode_messages = partial(_decode, _MESSAGES.validate_json)
decode_metrics = partial(_decode, _METRICS.validate_json)
