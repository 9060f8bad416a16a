"""Who is running each side effect, and what came of it."""

from typing import NamedTuple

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
    update,
)

from .expiry import KEEP_MS, sweep_sometimes
from .schema import Key, metadata, now_ms, upsert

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

_THIS = effects.c.id == bindparam("effect")
_UNTIL = now_ms() + bindparam("lease_ms", type_=BigInteger)
_RESULT = select(effects.c.result).where(_THIS)
_RENEW = update(effects).where(_THIS, effects.c.holder == bindparam("me"))
_RENEW = _RENEW.values(held_until_ms=_UNTIL)
_FINISH = (
    update(effects)
    .where(_THIS)
    .values(result=func.coalesce(effects.c.result, bindparam("outcome", type_=LargeBinary)))
    .returning(effects.c.result)
)


class Lease(NamedTuple):
    """One caller's bid to run an effect. The field names are the statements' parameters."""

    effect: str
    me: str
    lease_ms: int


def claim(lease: Lease, expires_at_ms: int, connection: Connection) -> int | bytes | None:
    """Take the lease and return the attempt's number; or return the effect's stored result.

    Return None while someone else holds it.
    """
    sweep_sometimes(connection, effects)
    statement = (
        upsert(connection, effects)
        .values(id=lease.effect, holder=lease.me, held_until_ms=_UNTIL, attempts=1)
        .values(keep_until_ms=expires_at_ms + KEEP_MS)
        .on_conflict_do_update(
            index_elements=effects.primary_key,
            set_={"holder": lease.me, "held_until_ms": _UNTIL, "attempts": effects.c.attempts + 1},
            where=effects.c.result.is_(None) & (effects.c.held_until_ms < now_ms()),
        )
        .returning(effects.c.attempts)
    )
    if attempt := connection.scalar(statement, {"lease_ms": lease.lease_ms}):
        return int(attempt)
    result: bytes | None = connection.scalar(_RESULT, {"effect": lease.effect})
    return result


def renew(lease: Lease, connection: Connection) -> None:
    connection.execute(_RENEW, lease._asdict())


def finish(lease: Lease, result: bytes, connection: Connection) -> bytes:
    """Store `result`, unless there is one already. Return whichever is stored."""
    return connection.scalar(_FINISH, {"effect": lease.effect, "outcome": result}) or result
