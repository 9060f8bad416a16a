"""What a process knows of one account in a store."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from ..accounts import Account, Claim, Watch
from ..amounts import ZERO, Amount
from ..periods import ALL_TIME, Period

SEPARATOR = "\x1f"
"""Between the parts of an account's id."""


@dataclass(slots=True, eq=False)
class Settlement:
    """A charge to add, a hold to free and a warning to consider. Any of them may be missing.

    `receipt` is the number of the transaction that wrote it, and `warn` the warning that this made
    due. It is `saved` once that transaction is known to have committed.
    """

    amount: Amount
    hold: str | None
    watch: Watch | None = None
    receipt: int | None = None
    warn: Callable[[], None] | None = None
    saved: bool = False


def total_of(settlements: Iterable[Settlement]) -> Amount:
    return Amount(*map(sum, zip(*(each.amount for each in settlements), strict=True)))


class _Writer(Protocol):
    async def total(self, account: "StoredAccount") -> Amount: ...

    def submit(self, account: "StoredAccount", claim: Claim) -> None: ...

    def settle(
        self, account: "StoredAccount", claim: Claim | None, amount: Amount, watch: Watch | None
    ) -> "Future[None] | None": ...


class StoredAccount(Account):
    """An account whose totals are in a store. Its writer does the work.

    All that changes in it is under its writer's lock.

    `tried` resolves at the next try to store its `settlements`. `warned` is as the store last had
    it. `stuck_since` is when its rows began to fail, in a store that otherwise works.
    """

    def __init__(self, writer: _Writer, id: str, period: Period) -> None:
        super().__init__()
        self.id = id
        self._writer, self._period = writer, period
        self.start_afresh()

    def start_afresh(self) -> None:
        self.queue.clear()
        self.holds: dict[Claim, str] = {}
        self.settlements: list[Settlement] = []
        self.tried: Future[None] | None = None
        self.warned = ZERO
        self.stuck_since: float | None = None

    async def total(self) -> Amount:
        return await self._writer.total(self)

    def submit(self, claim: Claim) -> None:
        self._writer.submit(self, claim)

    def settle(
        self, claim: Claim | None, amount: Amount, watch: Watch | None = None
    ) -> "Future[None] | None":
        return self._writer.settle(self, claim, amount, watch)

    def ms_left(self) -> int | None:
        return None if self._period == ALL_TIME else int((self._period.ends - time.time()) * 1000)
