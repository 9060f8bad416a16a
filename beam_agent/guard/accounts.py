"""The books behind a limit on spending, with the queue of calls that wait for room under it."""

import asyncio
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from threading import RLock
from typing import NamedTuple

from .._runtime.tasks import wake
from .amounts import ZERO, Amount, Grant, Quote, allot
from .limits import Breach


@dataclass(slots=True, eq=False)
class Claim:
    """One call's request for room. It is of no use after `lapses`, on the `monotonic_ns` clock."""

    quote: Quote
    limit: Amount
    lapses: float
    verdict: Grant | Breach | BaseException | None = None
    waiter: "asyncio.Future[None] | None" = None
    settled: bool = False

    def answer(self, verdict: Grant | Breach | BaseException) -> bool:
        """Return False if nobody is there to hear it, so that nobody will settle it either."""
        self.verdict = verdict
        if self.settled or (self.waiter is not None and not wake(self.waiter)):
            self.verdict, self.settled = None, True
        return not self.settled


class Account:
    """Books in memory. Claims are decided in their order of arrival, from any thread.

    It is `shared` once calls have overlapped on it, and `arrivals` counts those that have come.
    """

    def __init__(self, identity: str = "", spent: Amount = ZERO) -> None:
        self.identity = identity
        self.spent = spent
        self.longest_reply = self.arrivals = 0
        self.shared = False
        self._held = ZERO
        self._queue: deque[Claim] = deque()
        self._lock = RLock()

    async def total(self) -> Amount:
        return self.spent

    def submit(self, claim: Claim) -> None:
        """Answer the claim now, or as soon as those before it have left room."""
        with self._lock:
            self._queue.append(claim)
            self._serve()

    def settle(self, claim: Claim | None, amount: Amount) -> "Future[None] | None":
        """Charge `amount`, and free whatever the claim holds, or else withdraw it.

        It never waits or fails. Books that are kept elsewhere return the first try to store it.
        """
        with self._lock:
            self.spent = self.spent.plus(amount)
            if claim is not None:
                claim.settled = True
                if isinstance(claim.verdict, Grant):
                    self._free(claim, claim.verdict)
            self._serve()
        return None

    def _allot(self, claim: Claim, spent: Amount, held: Amount) -> Grant | Breach | None:
        self.shared = self.shared or held != ZERO
        return allot(claim.quote, claim.limit, spent, held, self.shared)

    def _free(self, claim: Claim, grant: Grant) -> None:
        self._held = self._held.minus(grant.held)

    def _serve(self) -> None:
        while self._queue:
            claim = self._queue[0]
            verdict = self._allot(claim, self.spent, self._held)
            if verdict is None and not claim.settled:
                return
            self._queue.popleft()
            if verdict and claim.answer(verdict) and isinstance(verdict, Grant):
                self._held = self._held.plus(verdict.held)


class Allowance(NamedTuple):
    """A limit on an account. A stored account may be under different limits for different runs."""

    account: Account
    limit: Amount
