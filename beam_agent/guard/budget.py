"""Tokens or money that many runs share."""

import asyncio
import random
from copy import copy
from time import monotonic_ns
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._checks import check_count, check_number
from .._runtime.shared import SharedState
from ..usage import NANO
from .limits import Breach, overspent, to_nano

if TYPE_CHECKING:
    from ..storage import StoreLike

_POLL_SECONDS = 0.02


class Amount(NamedTuple):
    tokens: int
    cost: int
    """In nano-USD."""


class Account(Protocol):
    """Where a budget's books are kept. Each method is atomic."""

    identity: str

    async def spent(self) -> tuple[int, int]:
        """Return the tokens and cost settled so far."""

    async def reserve(
        self, amount: Amount, max_tokens: int | None, max_cost: int | None, seconds: float
    ) -> object | None:
        """Hold `amount` for a call of at most `seconds`, and return the hold.

        Return None, holding nothing, if what is spent and held already reaches either limit.
        """

    async def settle(self, hold: Any, amount: Amount) -> None:
        """Release a hold, and add what the call really used."""


class _MemoryAccount(SharedState):
    def __init__(self) -> None:
        self._spent = self._held = Amount(0, 0)

    async def spent(self) -> Amount:
        return self._spent

    async def reserve(
        self, amount: Amount, max_tokens: int | None, max_cost: int | None, seconds: float
    ) -> Amount | None:
        with self.lock:
            if overspent(*_add(self._spent, self._held), max_tokens, max_cost):
                return None
            self._held = _add(self._held, amount)
            return amount

    async def settle(self, hold: Amount, amount: Amount) -> None:
        with self.lock:
            self._held = _add(self._held, hold, sign=-1)
            self._spent = _add(self._spent, amount)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "a Budget without a store can't be pickled, or each worker would get the whole of it"
        )


def _add(left: Amount, right: Amount, sign: int = 1) -> Amount:
    return Amount(left.tokens + sign * right.tokens, left.cost + sign * right.cost)


def _open_account(store: "StoreLike | None", name: str | None) -> Account:
    if (store is None) != (name is None):
        raise ValueError("a Budget that processes share needs both a store and a name")
    if store is None:
        return _MemoryAccount.create()
    from ..storage.budgets import StoredAccount

    return StoredAccount(store, name)


def _lesser(left: Any, right: Any) -> Any:
    return right if left is None else left if right is None else min(left, right)


class Budget:
    """A limit on what all the runs that share it may spend together.

    Each model call first reserves an estimate, and then settles for what it used. A call that
    finds the rest of the budget reserved waits to see what is left. With a `store`, all budgets
    of one `name` share their books, in any process.
    """

    def __init__(
        self,
        *,
        max_tokens: int | None = None,
        max_cost_usd: float | None = None,
        store: "StoreLike | None" = None,
        name: str | None = None,
    ) -> None:
        if max_tokens is None and max_cost_usd is None:
            raise ValueError("a Budget needs max_tokens, max_cost_usd or both")
        if max_tokens is not None:
            check_count("max_tokens", max_tokens)
        if max_cost_usd is not None:
            check_number("max_cost_usd", max_cost_usd)
        self.max_tokens = max_tokens
        self.max_cost_usd = max_cost_usd
        self.account: Account = _open_account(store, name)

    async def spent_tokens(self) -> int:
        return (await self.account.spent())[0]

    async def spent_usd(self) -> float:
        return (await self.account.spent())[1] / NANO

    async def reserve(self, amount: Amount, deadline: float) -> object | Breach | None:
        """Return a hold; a `Breach` if the budget is spent; None if the deadline came first."""
        limits = self.max_tokens, to_nano(self.max_cost_usd)
        while (seconds := (deadline - monotonic_ns()) / NANO) > 0:
            hold = await self.account.reserve(amount, *limits, seconds)
            if hold is not None:
                return hold
            if breach := overspent(*await self.account.spent(), *limits):
                return breach
            await asyncio.sleep(min(seconds, _POLL_SECONDS * random.uniform(0.5, 1.5)))
        return None

    def among(self, others: tuple["Budget", ...]) -> tuple["Budget", ...]:
        """Add this budget. An account is charged only once, under the strictest of its limits."""
        by_account = {other.account.identity: other for other in others}
        twin = by_account.get(self.account.identity, self)
        merged = by_account[self.account.identity] = copy(self)
        merged.max_tokens = _lesser(self.max_tokens, twin.max_tokens)
        merged.max_cost_usd = _lesser(self.max_cost_usd, twin.max_cost_usd)
        # In one order for all runs, so that no two wait for each other's holds.
        return tuple(by_account[identity] for identity in sorted(by_account))

    def __repr__(self) -> str:
        return f"Budget(max_tokens={self.max_tokens}, max_cost_usd={self.max_cost_usd})"
