"""The room that one model call holds under every limit and budget, from asking to settling.

A call asks its accounts in one order. When one makes it wait, it gives back what it has from the
others, and asks them again afterwards. So a queue keeps nobody else from room, and can't deadlock.
"""

import asyncio
import math
from concurrent.futures import Future
from operator import attrgetter
from time import monotonic, monotonic_ns

from .._runtime.bridge import stalled_loops
from ..events import ErrorType
from .accounts import Account, Claim, Watch
from .allowances import Allowance
from .amounts import ZERO, Amount, Quote
from .budget_events import watch_charge, watch_refusal
from .failures import Failure
from .keys import as_label
from .limits import MS, Breach
from .scope import Scope

_STORE_PATIENCE_S = 1.0
_SHORTEST_HOLD_ON_S = 0.01
_LONGEST_HOLD_ON_S = 1.0
_DEADLOCK_LOOK_S = 0.05
_DEADLOCK = (
    "a sync call is blocking an event loop, and needs room under a limit that a call on that loop "
    "holds; make it with the async API, or in asyncio.to_thread"
)
_longest_reply: "attrgetter[int]" = attrgetter("longest_reply")


class Reservation:
    """One request's claims, one in each account that limits it.

    A call is charged to the period in which it was sent, even if it ends in the next.

    `cap` is the most that the reply may have, and `breach` the limit that it stands for, if any.
    """

    def __init__(self, scope: Scope, allowances: tuple[Allowance, ...]) -> None:
        self.cap: int | None = None
        self.breach: Breach | None = None
        self._scope, self._allowances = scope, allowances
        self._accounts = [allowance.account() for allowance in allowances]
        self._claims: dict[Account, Claim] = {}
        self._storing: list[Future[None]] = []
        self._hold_on_s = 0.0
        self._waited = False

    def longest_reply(self) -> int:
        return max(map(_longest_reply, self._accounts))

    async def take(self, quote: Quote) -> None:
        """Hold room in every account, or end the run."""
        if quote.expected < quote.most and (alone := self._alone_in(quote)):
            self._waited = True
            await _detect_sharing(alone)
            self._scope.span.check_live()
        arrived = monotonic_ns()
        refusal = await self._ask_each(quote, arrived)
        while self._waited:
            accounts = [allowance.account() for allowance in self._allowances]
            if accounts == self._accounts:
                break
            self.release()  # A period ended while it waited, so it starts again in the next.
            self._accounts = accounts
            refusal = await self._ask_each(quote, arrived)
        if refusal:
            raise await self._refuse(*refusal, quote)

    def settle(self, amount: Amount, reply_tokens: int) -> None:
        for allowance, account in zip(self._allowances, self._accounts, strict=True):
            account.longest_reply = max(account.longest_reply, reply_tokens)
            watch = None
            if allowance.budget and allowance.account() is account:  # Its period isn't over.
                watch = watch_charge(self._scope.ledger, allowance)
            self._settle(account, amount, watch)

    def release(self, but: Account | None = None) -> None:
        """Free whatever room is still held, as it is for a call that was never sent."""
        if self._claims:
            with self._scope.ledger.lock:  # The span may be ending in another thread.
                for account in [each for each in self._claims if each is not but]:
                    self._settle(account, ZERO)

    async def stored(self) -> None:
        """Wait for the charge to reach its stores, but briefly: the accounts keep trying alone."""
        if self._storing:
            patience_s = min(_STORE_PATIENCE_S, self._scope.time_left_s() / 2)
            await asyncio.wait(map(asyncio.wrap_future, self._storing), timeout=patience_s)

    def _settle(self, account: Account, amount: Amount, watch: Watch | None = None) -> None:
        if claim := self._claims.pop(account, None):
            account.claims.pop(claim, None)
        if storing := account.settle(claim, amount, watch):
            self._storing.append(storing)

    def _alone_in(self, quote: Quote) -> list[Account]:
        """Return the accounts that no calls have shared yet, where this might take all the room."""
        return [
            account
            for account, allowance in zip(self._accounts, self._allowances, strict=True)
            if not account.shared and account.may_cap(quote, allowance.limit)
        ]

    async def _ask_each(self, quote: Quote, arrived: int) -> tuple[int, Breach] | None:
        """Return the first refusal with its account's place, or None once all have given room."""
        lapses = self._scope.ledger.deadline + self._scope.limits.timeout_grace_ms * MS
        place, asking = 0, quote
        self.cap = self.breach = None
        while place < len(self._accounts):
            allowance, account = self._allowances[place], self._accounts[place]
            if (claim := self._claims.get(account)) is None:
                claim = self._claims[account] = Claim(asking, allowance.limit, arrived, lapses)
                account.claims[claim] = asyncio.get_running_loop()
                account.submit(claim)
                if claim.verdict is None:
                    await self._wait_for(claim, place)
            if isinstance(verdict := claim.verdict, Breach):
                return place, verdict
            if isinstance(verdict, BaseException):
                raise Failure.of(verdict, ErrorType.RUNNER_CRASHED, "the budget failed")
            if self._accounts[0] not in self._claims:  # It gave back the rest while it waited.
                place, asking = 0, quote
                self.cap = self.breach = None
                continue
            if verdict and verdict.cap < asking.most:
                self.cap = verdict.cap
                self.breach = verdict.breach and _named(verdict.breach, allowance)
                asking = asking.capped(self.cap)
            place += 1
        return None

    async def _wait_for(self, claim: Claim, place: int) -> None:
        scope, self._waited = self._scope, True
        with scope.waiting("budget"):
            if len(self._claims) > 1:
                await self._give_way(claim, place)
            while claim.verdict is None and scope.time_left_s() > 0:
                stalled = stalled_loops.get()
                if stalled and claim.blocked and self._accounts[place].waits_on(stalled):
                    raise Failure(ErrorType.RUNNER_CRASHED, _DEADLOCK)
                await self._news_of(claim, _DEADLOCK_LOOK_S if stalled else math.inf)
        scope.span.check_live()
        scope.check_time("before_step")

    async def _give_way(self, claim: Claim, place: int) -> None:
        """Give back the other accounts' room, if the claim has to wait for more than a store.

        Two calls that each hold what the other lacks could keep giving way to each other. So a call
        that holds just the accounts before this one, and is next in line here, waits a moment
        before it gives way, and longer each time.
        """
        while claim.verdict is None and not claim.blocked and self._scope.time_left_s() > 0:
            await self._news_of(claim, blocking=True)
        if claim.first and len(self._claims) == place + 1:
            until = monotonic() + min(self._hold_on_s, self._scope.time_left_s())
            while claim.verdict is None and (seconds := until - monotonic()) > 0:
                await self._news_of(claim, seconds)
        if claim.verdict is None:
            self.release(but=self._accounts[place])
            longer = max(2 * self._hold_on_s, _SHORTEST_HOLD_ON_S)
            self._hold_on_s = min(longer, _LONGEST_HOLD_ON_S)

    async def _news_of(
        self, claim: Claim, most_s: float = math.inf, blocking: bool = False
    ) -> None:
        """Wait for the claim to be answered or blocked, which another thread may be doing now."""
        claim.waiter = asyncio.get_running_loop().create_future()
        if claim.verdict is None and not (blocking and claim.blocked):
            await asyncio.wait([claim.waiter], timeout=min(most_s, self._scope.time_left_s()))

    async def _refuse(self, place: int, breach: Breach, quote: Quote) -> Failure:
        """Return the run's failure, after the budget's `low` warning if that is still due."""
        allowance = self._allowances[place]
        self.release()
        if watch := watch_refusal(self._scope.ledger, allowance, quote, breach):
            self._settle(self._accounts[place], ZERO, watch)
            await self.stored()
        return self._scope.reject(_named(breach, allowance), "before_step")


def _named(breach: Breach, allowance: Allowance) -> Breach:
    if allowance.budget is None:
        return breach
    # A key that can't be shown is empty, so that it doesn't pass for none.
    key = (as_label(allowance.key) or "") if allowance.key else None
    return breach._replace(budget=allowance.budget.name, budget_key=key)


async def _detect_sharing(accounts: list[Account]) -> None:
    """Let calls that start together arrive, so that the first doesn't take all the room."""
    for account in accounts:
        account.arrivals += 1
    arrivals = [account.arrivals for account in accounts]
    await asyncio.sleep(0)
    for account, before in zip(accounts, arrivals, strict=True):
        account.shared = account.shared or account.arrivals != before
