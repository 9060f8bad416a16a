"""Dividing a run's own limit as it suspends, if runs that it has started are still going.

It may be resumed in another process, which could never hear what they go on to spend. So it takes
half of what is left with it, and leaves them the other half.
"""

import asyncio
from time import monotonic_ns

from .accounts import Claim, MemoryAccount
from .amounts import UNLIMITED, ZERO, Amount, Grant, Quote, reached
from .scope import Scope


async def part_from_children(scope: Scope) -> None:
    ledger, taken = scope.ledger, None
    if ledger.own is None:
        return
    account, limit = ledger.own
    await asyncio.sleep(0)  # A tool's new task may have yet to begin its run.
    while taken is None and ledger.has_runs_inside():
        taken = await _take_half(scope, account, limit)
    if taken is not None and ledger.has_runs_inside():
        scope.given_up = _left(limit, taken)


async def _take_half(scope: Scope, account: MemoryAccount, limit: Amount) -> Amount | None:
    """Queue for it as a call would. Return None if the calls ahead have left less than that."""
    if reached(account.spent, limit) or scope.time_left_s() <= 0:
        return ZERO
    left = _left(limit, account.spent)
    half = Amount(left.tokens // 2, left.cost // 2)
    claim = Claim(Quote(half, 0, 0, 0, 0), limit, monotonic_ns(), scope.ledger.deadline)
    try:
        account.submit(claim)
        with scope.waiting("budget"):
            while claim.verdict is None and (seconds := scope.time_left_s()) > 0:
                await claim.news(seconds)
    finally:
        granted = isinstance(claim.verdict, Grant)
        account.settle(claim, half if granted else ZERO)
    return half if granted else None


def _left(limit: Amount, taken: Amount) -> Amount:
    """It is zero for what has no limit."""
    pairs = zip(limit, taken, strict=True)
    return Amount(*(0 if most == UNLIMITED else most - part for most, part in pairs))
