"""Who is running each side effect, and what came of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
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

from .expiry import KEEP_MS, sweep_sometimes
from .schema import Key, metadata, now_ms, upsert
from .takeovers import may_take_over

effects = Table(
    "beam_agent_effects",
    metadata,
    Column("id", Key, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("held_until_ms", BigInteger, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("result", LargeBinary),
    Column("keep_until_ms", BigInteger, nullable=False, index=True),
)
_LOOK = select(effects, now_ms().label("now_ms")).where(
    effects.c.id.in_(bindparam("ids", expanding=True))
)


class Lease(NamedTuple):
    """One caller's claim on an effect. `result` is set when it is passed to `finish`."""

    id: str
    holder: str
    lease_ms: int
    expires_at_ms: int
    result: bytes | None = None


def claim(leases: Sequence[Lease], connection: Connection) -> list[int | bytes | None]:
    """For each lease: take it and return the attempt's number, or return the stored result.

    Return None for one that someone else holds.
    """
    # Look first: even a claim that fails would lock the row, and keep its holder from renewing.
    rows = {row.id: row for row in connection.execute(_LOOK, {"ids": [each.id for each in leases]})}
    insert = upsert(connection.dialect.name, effects)
    taken = _upsert(
        connection,
        insert,
        [lease for lease in leases if _is_free(connection, rows.get(lease.id), lease)],
        set_={
            "holder": insert.excluded.holder,
            "held_until_ms": insert.excluded.held_until_ms,
            "attempts": effects.c.attempts + 1,
        },
        where=effects.c.result.is_(None) & (effects.c.held_until_ms < now_ms()),
    )
    won = {row.holder: row.attempts for row in taken}
    results = {id: row.result for id, row in rows.items()}
    sweep_sometimes(connection, effects, len(leases))
    return [won.get(lease.holder) or results.get(lease.id) for lease in leases]


def _is_free(connection: Connection, row: Any, lease: Lease) -> bool:
    return row is None or (row.result is None and may_take_over(connection, row, lease.lease_ms))


def finish(leases: Sequence[Lease], connection: Connection) -> list[bytes]:
    """Store each result, unless its effect has one already. Return whichever is stored."""
    insert = upsert(connection.dialect.name, effects)
    first = func.coalesce(effects.c.result, insert.excluded.result)
    stored = {
        row.id: row.result for row in _upsert(connection, insert, leases, set_={"result": first})
    }
    return [stored[lease.id] for lease in leases]


def _upsert(connection: Connection, insert: Any, leases: Sequence[Lease], **conflict: Any) -> Any:
    if not leases:
        return []
    now = connection.execute(select(now_ms())).scalar_one()
    # One row for each id, as PostgreSQL demands, and in one order, so that no two deadlock.
    rows = [
        {
            "id": id,
            "holder": lease.holder,
            "held_until_ms": now + lease.lease_ms,
            "attempts": 1,
            "result": lease.result,
            "keep_until_ms": lease.expires_at_ms + KEEP_MS,
        }
        for id, lease in sorted({lease.id: lease for lease in leases}.items())
    ]
    statement = insert.on_conflict_do_update(index_elements=effects.primary_key, **conflict)
    return connection.execute(statement.returning(effects), rows).all()
