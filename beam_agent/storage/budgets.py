"""Budgets' rows: what each account has spent, what calls in flight hold, and receipts for charges.

Amounts are pairs of tokens and nano-USD. Each function serves many accounts with one statement,
and finds their rows by primary key. `charge` locks an account until the transaction ends.

A hold that has lapsed stands for a lost call, whose prompt counts as spent. If its process was only
frozen, it releases the hold as it charges the call, so the call still counts once.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, Connection, Table, bindparam, case, exists, func, select

from .expiry import KEEP_MS, sweep_by, sweep_sometimes
from .schema import Key, batches, metadata, now_ms, upsert

Pair = tuple[int, int]

_MOST = 2**62 - 1  # Two of these add up within a 64-bit column.
_DAY_MS = 86_400_000


def _table(name: str, *columns: Column[Any]) -> Table:
    amounts = (Column(each, BigInteger, nullable=False) for each in ("tokens", "cost"))
    return Table(name, metadata, *columns, *amounts)


accounts = _table(
    "beam_agent_budgets",
    Column("name", Key, primary_key=True),
    Column("warned_tokens", BigInteger),
    Column("warned_cost", BigInteger),
    Column("keep_until_ms", BigInteger, index=True),
)
holds = _table(
    "beam_agent_budget_holds",
    Column("budget", Key, primary_key=True),
    Column("id", Key, primary_key=True),
    Column("expires_ms", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger),
    Column("prompt_cost", BigInteger),
)
# A receipt's `tokens` and `cost` are unused. They are written as 0, since they can't be null.
receipts = _table(
    "beam_agent_budget_receipts",
    Column("id", Key, primary_key=True),
    Column("number", BigInteger),
    Column("keep_until_ms", BigInteger, nullable=False, index=True),
)

_LATER = now_ms() + bindparam("ms", type_=BigInteger)
_SPENT = select(accounts.c.tokens, accounts.c.cost).where(accounts.c.name == bindparam("account"))
_NOTE_WARNING = (
    accounts.update()
    .where(accounts.c.name == bindparam("account"))
    .values(warned_tokens=bindparam("at_tokens"), warned_cost=bindparam("at_cost"))
)
_RECEIPT = select(receipts.c.number).where(receipts.c.id == bindparam("payer"))
_LIVE = holds.c.expires_ms >= select(now_ms()).scalar_subquery()
_LONG_LOST = holds.c.expires_ms < select(now_ms() - _DAY_MS).scalar_subquery()
_OF_ACCOUNTS = holds.c.budget.in_(bindparam("accounts", expanding=True))
_HELD = (
    select(
        holds.c.budget,
        *(func.sum(each).filter(_LIVE) for each in (holds.c.tokens, holds.c.cost)),
        *(func.sum(each).filter(~_LIVE) for each in (holds.c.prompt_tokens, holds.c.prompt_cost)),
        func.count().filter(_LONG_LOST),
    )
    .where(_OF_ACCOUNTS)
    .group_by(holds.c.budget)
)
_HELD_BY_OTHERS = _HELD.where(holds.c.id.not_in(bindparam("but", expanding=True)))
_GIVE_UP = (
    holds.delete()
    .where(_OF_ACCOUNTS, _LONG_LOST)
    .returning(holds.c.budget, holds.c.prompt_tokens, holds.c.prompt_cost)
)
_CHARGES_NOTHING = holds.c.prompt_tokens.is_(None) | ~exists().where(
    accounts.c.name == holds.c.budget
)
_HOLD = holds.insert().values(expires_ms=_LATER)
# As one text, or the database would look up every pairing of an account with an id.
_HOLD_KEY = holds.c.budget + holds.c.id
_THE_HOLDS = _OF_ACCOUNTS & _HOLD_KEY.in_(bindparam("holds", expanding=True))
_RELEASE = holds.delete().where(_THE_HOLDS)
_UNLESS_LOCKED = select(_HOLD_KEY).where(_THE_HOLDS).with_for_update(skip_locked=True)
_RENEW = (
    holds.update()
    .where(_OF_ACCOUNTS, _HOLD_KEY.in_(_UNLESS_LOCKED.correlate(None)))
    .values(expires_ms=_LATER)
)


class Balance(NamedTuple):
    """What an account has spent, and the level of its last warning."""

    spent: Pair
    warned: Pair


class Hold(NamedTuple):
    """Room for one call in the account `budget`, which lapses after `ms` unless it is renewed."""

    budget: str
    id: str
    tokens: int
    cost: int
    prompt_tokens: int
    prompt_cost: int
    ms: int


class Held(NamedTuple):
    """The room that an account's calls in flight hold, and the prompts of its lost calls."""

    room: Pair = (0, 0)
    lost: Pair = (0, 0)
    to_write_off: bool = False


def charged(connection: Connection, account: str) -> Pair:
    tokens, cost = connection.execute(_SPENT, {"account": account}).first() or (0, 0)
    return tokens, cost


def held(connection: Connection, ids: Collection[str], but: Sequence[str] = ()) -> dict[str, Held]:
    """Add up each account's holds, `but` for those with these ids."""
    found = dict.fromkeys(ids, Held())
    query, values = _HELD_BY_OTHERS if but else _HELD, {"accounts": list(ids), "but": but}
    for account, *sums in connection.execute(query, values):
        tokens, cost, lost_tokens, lost_cost, long_lost = (int(each or 0) for each in sums)
        found[account] = Held((tokens, cost), (lost_tokens, lost_cost), long_lost > 0)
    return found


def write_off(connection: Connection, ids: Collection[str]) -> None:
    """Turn locked accounts' holds into charges once they have been lost for a day."""
    totals: dict[str, Pair] = {}
    rows = connection.execute(_GIVE_UP, {"accounts": list(ids)}) if ids else ()
    for account, tokens, cost in rows:
        earlier = totals.get(account, (0, 0))
        totals[account] = earlier[0] + (tokens or 0), earlier[1] + (cost or 0)
    charge(connection, {account: (total, None) for account, total in totals.items()})


def receipt(connection: Connection, payer: str) -> int:
    """Return the number of the payer's last transaction with charges."""
    return connection.scalar(_RECEIPT, {"payer": payer}) or 0


def sign(connection: Connection, payer: str, number: int) -> bool:
    """Store the receipt for a transaction's charges. Return False if an earlier try has done so."""
    values = {"id": payer, "number": number}
    return connection.execute(_sign(connection.dialect.name), values).first() is not None


def charge(
    connection: Connection, charges: Mapping[str, tuple[Pair, int | None]]
) -> dict[str, Balance]:
    """Wait for other writers, add an amount to each account, and return their balances.

    With each amount come the milliseconds until the account's period ends, if it has one. Rows
    are locked in the order given.
    """
    rows = [
        {
            "name": id,
            "tokens": min(tokens, _MOST),
            "cost": min(cost, _MOST),
            "ms": None if ms is None else max(ms, 0) + KEEP_MS,
        }
        for id, ((tokens, cost), ms) in charges.items()
    ]
    found = connection.execute(_charge(connection.dialect.name), rows) if rows else ()
    return {
        id: Balance((tokens, cost), (warned_tokens or 0, warned_cost or 0))
        for id, warned_tokens, warned_cost, _, tokens, cost in found
    }


def note_warnings(connection: Connection, levels: Mapping[str, Pair]) -> None:
    rows = [{"account": id, "at_tokens": at[0], "at_cost": at[1]} for id, at in levels.items()]
    if rows:
        connection.execute(_NOTE_WARNING, rows)


def hold(connection: Connection, wanted: Sequence[Hold]) -> None:
    if wanted:
        connection.execute(_HOLD, [each._asdict() for each in wanted])


def renew(by_ms: Mapping[int, Sequence[tuple[str, str]]], connection: Connection) -> None:
    """Give holds, each named by its account and its id, so many milliseconds from now."""
    for ms, wanted in by_ms.items():
        for some in batches(wanted):
            connection.execute(_RENEW, {**_naming(some), "ms": ms})


def release(connection: Connection, freed: Sequence[tuple[str, str]]) -> None:
    """Remove holds, each named by its account and its id."""
    for some in batches(freed):
        connection.execute(_RELEASE, _naming(some))


def _naming(some: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    return {"accounts": list(dict(some)), "holds": [account + id for account, id in some]}


def sweep(connection: Connection, written: int) -> None:
    """Delete past periods, lapsed holds that stand for no charge, and old receipts.

    It comes last in a transaction, which then waits for nothing while it has those rows locked.
    """
    sweep_by(connection, accounts.c.name, accounts.c.keep_until_ms, written)
    sweep_by(connection, holds.c.id, holds.c.expires_ms, written, _CHARGES_NOTHING)
    sweep_sometimes(connection, receipts, written)


@functools.cache
def _sign(dialect: str) -> Any:
    insert = upsert(dialect, receipts).values(tokens=0, cost=0, keep_until_ms=now_ms() + KEEP_MS)
    is_new = receipts.c.number < insert.excluded.number
    update = insert.on_conflict_do_update(
        index_elements=["id"], set_=dict(insert.excluded), where=is_new
    )
    return update.returning(receipts.c.id)


@functools.cache
def _charge(dialect: str) -> Any:
    insert = upsert(dialect, accounts).values(keep_until_ms=_LATER)
    parts = {name: (accounts.c[name], insert.excluded[name]) for name in ("tokens", "cost")}
    totals = {name: case((a > _MOST - b, _MOST), else_=a + b) for name, (a, b) in parts.items()}
    update = insert.on_conflict_do_update(index_elements=[accounts.c.name], set_=totals)
    return update.returning(accounts)
