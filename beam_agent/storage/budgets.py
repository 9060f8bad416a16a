"""A budget's books, shared by every process that names it."""

import math
from functools import partial
from typing import Any
from uuid import uuid4

from sqlalchemy import BigInteger, Column, Connection, Table, bindparam, func, select

from .schema import Key, check_key, metadata, now_ms, upsert
from .store import Store, StoreLike

budgets = Table(
    "beam_agent_budgets",
    metadata,
    Column("name", Key, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    Column("cost", BigInteger, nullable=False),
)
holds = Table(
    "beam_agent_budget_holds",
    metadata,
    Column("budget", Key, primary_key=True),
    Column("id", Key, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
    Column("cost", BigInteger, nullable=False),
    Column("expires_ms", BigInteger, nullable=False),
)

_UNLIMITED = 2**63 - 1
_number: Any = partial(bindparam, type_=BigInteger)
_ours = holds.c.budget == bindparam("key")
_SPENT = select(budgets.c.tokens, budgets.c.cost).where(budgets.c.name == bindparam("key"))
_LOCK = _SPENT.with_for_update()
_lapsed = select(holds.c.id).where(_ours, holds.c.expires_ms < now_ms())
_EXPIRE = holds.delete().where(_ours, holds.c.id.in_(_lapsed.with_for_update(skip_locked=True)))
_held = select(*(func.coalesce(func.sum(holds.c[n]), 0).label(n) for n in ("tokens", "cost")))
_promised = _held.where(_ours).subquery()
_wanted = select(
    *(bindparam(name, type_=Key) for name in ("key", "hold")),
    *(_number(name) for name in ("used", "paid")),
    now_ms() + _number("ms"),
).where(_promised.c.tokens < _number("tokens_left"), _promised.c.cost < _number("cost_left"))
_HOLD = holds.insert().from_select(list(holds.c), _wanted).returning(holds.c.id)
_RELEASE = holds.delete().where(_ours, holds.c.id == bindparam("hold"))
_CHARGE = (
    budgets.update()
    .where(budgets.c.name == bindparam("key"))
    .values(tokens=budgets.c.tokens + bindparam("used"), cost=budgets.c.cost + bindparam("paid"))
)


class StoredAccount:
    """The `Account` of a `Budget` with a store. A hold lapses at its run's deadline."""

    def __init__(self, store: StoreLike, name: object) -> None:
        self._store = Store(store)
        self._name = check_key("a budget's name", name)
        self.identity = f"{self._name} in {self._store}"

    async def spent(self) -> tuple[int, int]:
        row = await self._store.read(lambda db: db.execute(_SPENT, {"key": self._name}).first())
        return (row.tokens, row.cost) if row else (0, 0)

    async def reserve(
        self, amount: tuple[int, int], max_tokens: int | None, max_cost: int | None, seconds: float
    ) -> str | None:
        hold, key = uuid4().hex, {"key": self._name}

        def try_to_hold(connection: Connection) -> str | None:
            connection.execute(_EXPIRE, key)
            # Every process waits on this lock, so as little as possible comes after it.
            spent = self._lock(connection)
            left = {"tokens_left": _left(max_tokens, spent.tokens)}
            left["cost_left"] = _left(max_cost, spent.cost)
            wanted = {"used": amount[0], "paid": amount[1], "ms": math.ceil(seconds * 1000)}
            granted: str | None = connection.scalar(_HOLD, {**key, "hold": hold, **wanted, **left})
            return granted

        undo = partial(self._settle, hold, (0, 0))
        return await self._store.write(try_to_hold, durable=False, undo=undo)

    async def settle(self, hold: str, amount: tuple[int, int]) -> None:
        await self._store.write(partial(self._settle, hold, amount))

    def _settle(self, hold: str, amount: tuple[int, int], connection: Connection) -> None:
        connection.execute(_RELEASE, {"key": self._name, "hold": hold})
        connection.execute(_CHARGE, {"key": self._name, "used": amount[0], "paid": amount[1]})

    def _lock(self, connection: Connection) -> Any:
        while (spent := connection.execute(_LOCK, {"key": self._name}).first()) is None:
            opening = upsert(connection, budgets).values(name=self._name, tokens=0, cost=0)
            connection.execute(opening.on_conflict_do_nothing())
        return spent


def _left(limit: int | None, spent: int) -> int:
    return _UNLIMITED if limit is None else min(limit - spent, _UNLIMITED)
