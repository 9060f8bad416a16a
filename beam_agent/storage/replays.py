"""What a keyed agent was told the first time, so that a retried bundle is told the same."""

from sqlalchemy import BigInteger, Column, Connection, LargeBinary, Table, bindparam, select

from .expiry import KEEP_MS, sweep_sometimes
from .schema import Key, metadata, now_ms, upsert

replays = Table(
    "beam_agent_replays",
    metadata,
    Column("id", Key, primary_key=True),
    Column("value", LargeBinary, nullable=False),
    Column("keep_until_ms", BigInteger, nullable=False, index=True),
)

_FIND = select(replays.c.value).where(replays.c.id == bindparam("id"))


def find(id: str, connection: Connection) -> bytes | None:
    value: bytes | None = connection.scalar(_FIND, {"id": id})
    return value


def keep(id: str, value: bytes, connection: Connection) -> bytes:
    """Store `value`, unless another worker was first. Return whichever is stored."""
    sweep_sometimes(connection, replays)
    insert = upsert(connection.dialect.name, replays).values(keep_until_ms=now_ms() + KEEP_MS)
    added = insert.on_conflict_do_nothing().returning(replays.c.id)
    if connection.scalar(added, {"id": id, "value": value}):
        return value
    return find(id, connection) or value
