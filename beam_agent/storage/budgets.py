"""A budget's rows: what is spent, what calls in flight hold, and who has charged what.

Amounts are pairs of tokens and nano-USD. A writer starts with `lock`, and so has the budget alone.
"""

import functools
from collections.abc import Sequence
from typing import Any

from sqlalchemy import BigInteger, Column, Connection, Table, bindparam, func, select

from .expiry import KEEP_MS, sweep_sometimes
from .schema import Key, metadata, now_ms, upsert

Pair = tuple[int, int]


def _table(name: str, *columns: Column[Any]) -> Table:
    amounts = (Column(each, BigInteger, nullable=False) for each in ("tokens", "cost"))
    return Table(name, metadata, *columns, *amounts)


budgets = _table("beam_agent_budgets", Column("name", Key, primary_key=True))
holds = _table(
    "beam_agent_budget_holds",
    Column("budget", Key, primary_key=True),
    Column("id", Key, primary_key=True),
    Column("expires_ms", BigInteger, nullable=False),
)
receipts = _table(
    "beam_agent_budget_receipts",
    Column("id", Key, primary_key=True),
    Column("keep_until_ms", BigInteger, nullable=False, index=True),
)

_this, _its_holds = budgets.c.name == bindparam("key"), holds.c.budget == bindparam("key")
_SPENT = select(budgets.c.tokens, budgets.c.cost).where(_this)
_LOCK = _SPENT.with_for_update()
_SET = budgets.update().where(_this)
_RECEIPT = select(receipts.c.tokens, receipts.c.cost).where(receipts.c.id == bindparam("key"))
_HELD = select(func.sum(holds.c.tokens), func.sum(holds.c.cost)).where(
    _its_holds, holds.c.expires_ms >= now_ms()
)
_HOLD = holds.insert().values(expires_ms=now_ms() + bindparam("ms", type_=BigInteger))
_RELEASE = holds.delete().where(
    _its_holds, holds.c.id.in_(bindparam("ids", expanding=True)) | (holds.c.expires_ms < now_ms())
)


def spent(connection: Connection, name: str) -> Pair:
    return _pair(connection, _SPENT, name)


def held(connection: Connection, name: str) -> Pair:
    return _pair(connection, _HELD, name)


def receipt(connection: Connection, payer: str) -> Pair:
    """Return the total of the payer's charges that have been stored."""
    return _pair(connection, _RECEIPT, payer)


def lock(connection: Connection, name: str) -> Pair:
    """Wait for other writers, and return what is spent."""
    while (row := connection.execute(_LOCK, {"key": name}).first()) is None:
        opening = upsert(connection.dialect.name, budgets).values(name=name, tokens=0, cost=0)
        connection.execute(opening.on_conflict_do_nothing())
    return row.tokens, row.cost


def record(connection: Connection, name: str, spent: Pair, payer: str, paid: Pair) -> None:
    """Store the budget's new total, and with it the payer's."""
    connection.execute(_SET, {"key": name, "tokens": spent[0], "cost": spent[1]})
    values = {"id": payer, "tokens": paid[0], "cost": paid[1]}
    connection.execute(_write_receipt(connection.dialect.name), values)
    sweep_sometimes(connection, receipts)


def hold(connection: Connection, name: str, wanted: Sequence[tuple[str, Pair, int]]) -> None:
    """Add holds, each with its id, its amount and the milliseconds after which it lapses."""
    rows = [
        {"budget": name, "id": id, "tokens": tokens, "cost": cost, "ms": ms}
        for id, (tokens, cost), ms in wanted
    ]
    connection.execute(_HOLD, rows)


def release(connection: Connection, name: str, ids: Sequence[str]) -> None:
    """Remove these holds, and those that dead processes have left."""
    connection.execute(_RELEASE, {"key": name, "ids": ids})


def _pair(connection: Connection, query: Any, key: str) -> Pair:
    tokens, cost = connection.execute(query, {"key": key}).first() or (0, 0)
    return int(tokens or 0), int(cost or 0)


@functools.cache
def _write_receipt(dialect: str) -> Any:
    insert = upsert(dialect, receipts).values(keep_until_ms=now_ms() + KEEP_MS)
    return insert.on_conflict_do_update(index_elements=["id"], set_=dict(insert.excluded))
