"""Sessions' rows: a head that one holder at a time may move, and its turns, in order.

On SQLite, a column with text has to come after the padding that migration 0015 explains.
"""

import functools
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Integer,
    LargeBinary,
    Table,
    Text,
    bindparam,
    func,
    select,
)

from .errors import StoreError
from .schema import Key, metadata, now_ms, upsert
from .takeovers import may_take_over

heads = Table(
    "beam_agent_sessions",
    metadata,
    Column("id", Key, primary_key=True),
    Column("epoch", Text, nullable=False),  # Changes when turns are removed.
    Column("turns", Integer, nullable=False),
    Column("length", Integer, nullable=False),
    Column("updated_ms", BigInteger, nullable=False),
    Column("holder", Text),
    Column("held_until_ms", BigInteger, nullable=False),
    Column("resuming", Boolean, nullable=False),
    Column("metrics", LargeBinary),
    Column("suspended", LargeBinary),
)
turns = Table(
    "beam_agent_turns",
    metadata,
    Column("session_id", Key, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("messages", LargeBinary, nullable=False),
    Column("context", LargeBinary),  # What the model sees after this turn, if it compressed.
    Column("saved_by", Text),  # The holder of the lease.
)

_RELEASED = 0
"""The `held_until_ms` of a session that nobody holds."""
_LOST = "the session was deleted, or taken over while this process was stalled"

_this = heads.c.id == bindparam("key")
_held = (_this, heads.c.holder == bindparam("token"))
_until = now_ms() + bindparam("lease_ms", type_=BigInteger)
_HEAD = heads.select().where(_this)
# A look waits for the locks that would hold up a renewal, but holds up no renewal itself.
_LOOK = _HEAD.add_columns(now_ms().label("now_ms")).with_for_update(read=True, key_share=True)
_TAKE = (
    heads.update()
    .where(_this, heads.c.held_until_ms == bindparam("seen_until_ms"))
    .values(holder=bindparam("token"), held_until_ms=_until)
    .returning(heads)
)
_RESUME = heads.update().where(*_held).values(resuming=True)
_RELEASE = heads.update().where(*_held).values(holder=None, held_until_ms=_RELEASED)
_ADVANCE = _RELEASE.values(resuming=False, updated_ms=now_ms())
_APPEND = turns.insert()
_SAVED_BY = select(turns.c.saved_by).where(
    turns.c.session_id == bindparam("key"), turns.c.number == bindparam("turn")
)
_SINCE = (
    select(turns.c.messages, turns.c.context)
    .where(turns.c.session_id == bindparam("key"), turns.c.number > bindparam("seen"))
    .order_by(turns.c.number)
)


def head(connection: Connection, id: str) -> Any:
    return connection.execute(_HEAD, {"key": id}).first()


def turns_since(connection: Connection, id: str, seen: int) -> Sequence[Any]:
    return connection.execute(_SINCE, {"key": id, "seen": seen}).all()


class Lease:
    """The right to take a session's next turn. It lapses unless it is renewed."""

    def __init__(self, id: str, seconds: float) -> None:
        self.holder = uuid4().hex
        self.marking = False
        """Set until `mark_resuming` is confirmed. No tool has run yet, so `release` undoes it."""
        self._id = id
        self._mine = {"key": id, "token": self.holder}
        self.lease_ms = round(seconds * 1000)
        self._timed = {**self._mine, "lease_ms": self.lease_ms}

    def take(self, connection: Connection) -> Any:
        """Return the session's head, or None while another holds it."""
        if taken := self._take(connection, _RELEASED):
            return taken
        if (held := connection.execute(_LOOK, self._mine).first()) is None:
            new = {**self._timed, "epoch": uuid4().hex}
            return connection.execute(_create(connection.dialect.name), new).first()
        if may_take_over(connection, held, self.lease_ms):
            return self._take(connection, held.held_until_ms)
        return None

    def _take(self, connection: Connection, seen_until_ms: int) -> Any:
        return connection.execute(_TAKE, {**self._timed, "seen_until_ms": seen_until_ms}).first()

    def release(self, connection: Connection) -> None:
        connection.execute(heads.delete().where(*_held, heads.c.metrics.is_(None)), self._mine)
        connection.execute(
            _RELEASE.values(resuming=False) if self.marking else _RELEASE, self._mine
        )

    def mark_resuming(self, connection: Connection) -> None:
        if not connection.execute(_RESUME, self._mine).rowcount:
            raise StoreError(_LOST)

    def commit(
        self, head: dict[str, Any], added: list[dict[str, Any]], connection: Connection
    ) -> None:
        """Save the head and the `added` turns, and release the lease.

        Saving the same turns again changes nothing. With none added, this is a rewind: the turns
        beyond the new head are deleted.
        """
        if not added:
            head = {**head, "epoch": uuid4().hex}
        if not connection.execute(_ADVANCE, {**self._mine, **head}).rowcount:
            if connection.scalar(_SAVED_BY, {**self._mine, "turn": head["turns"]}) != self.holder:
                raise StoreError(_LOST)
        elif added:
            ours = {"session_id": self._id, "saved_by": self.holder}
            connection.execute(_APPEND, [{**ours, **turn} for turn in added])
        else:
            beyond = turns.c.session_id == self._id, turns.c.number > head["turns"]
            connection.execute(turns.delete().where(*beyond))

    def delete(self, connection: Connection) -> bool:
        """Remove the session. Return False while another holds it."""
        if self.take(connection) is None:
            return False
        connection.execute(heads.delete().where(heads.c.id == self._id))
        connection.execute(turns.delete().where(turns.c.session_id == self._id))
        return True


@functools.cache
def _create(dialect: str) -> Any:
    mine = {"id": bindparam("key"), "holder": bindparam("token"), "held_until_ms": _until}
    new = upsert(dialect, heads).values(**mine, turns=0, length=0, updated_ms=0, resuming=False)
    return new.on_conflict_do_nothing().returning(heads)


def listing(connection: Connection, prefix: str, after: str, limit: int | None) -> Sequence[Any]:
    waiting = heads.c.suspended.is_not(None) & ~heads.c.resuming
    query = select(*heads.c["id", "turns", "updated_ms", "metrics"], waiting.label("waiting"))
    # Not LIKE, which ignores case on SQLite alone.
    matches = heads.c.id >= prefix, func.substr(heads.c.id, 1, len(prefix)) == prefix
    query = query.where(*matches, heads.c.id > after, heads.c.metrics.is_not(None))
    return connection.execute(query.order_by(heads.c.id).limit(limit)).all()
