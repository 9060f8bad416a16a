"""A budget's books in a store, which every process that names it shares.

A process works in rounds, one at a time. Each is one transaction that stores the charges made since
the last, frees their holds, and answers the waiting claims. So a thousand waiting runs cost the
store no more than one does.

The process's running total is stored with each charge, as a receipt. A round that failed, or whose
commit went unconfirmed, can therefore be tried again without charging anything twice.
"""

from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from time import monotonic, monotonic_ns, sleep
from typing import Any
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from .._runtime import chores, notices
from .._runtime.drains import on_drain
from .._runtime.exits import at_exit
from .._runtime.forks import after_fork
from ..storage import Store, budgets
from ..telemetry import unique_id
from .accounts import Account, Claim
from .amounts import UNLIMITED, ZERO, Amount, Grant
from .limits import MS, Breach

_ROUND_SIZE = 500
_RETRY_SECONDS = 0.25
_EXIT_SECONDS = 5.0
_log = notices.divert("beam_agent.budgets")
_accounts: "WeakValueDictionary[tuple[Store, str], StoredAccount]" = WeakValueDictionary()


def open_account(store: Store, name: str) -> "StoredAccount":
    """Return the process's one account of that name."""
    return _accounts.setdefault((store, name), StoredAccount(store, name))


@dataclass(slots=True)
class _Round:
    charged: Amount
    freed: list[str]
    tried: "Future[None]"
    verdicts: list[tuple[Claim, Grant | Breach, str]] = field(default_factory=list)
    must_wait: bool = False


class StoredAccount(Account):
    """`spent` is this process's running total, of which `_stored` is known to be in the store."""

    def __init__(self, store: Store, name: str) -> None:
        super().__init__(f"{name} in {store.database_id}")
        self._store, self._name = store, name
        self._payer = unique_id()
        self._stored = ZERO
        self._hold_ids: dict[Claim, str] = {}
        self._to_free: list[str] = []
        self._next_try: Future[None] = Future()
        self._busy = self._must_wait = False
        self._retry_at = 0.0

    async def total(self) -> Amount:
        def read(connection: Connection) -> Amount:
            stored = self._stored
            spent = Amount(*budgets.spent(connection, self._name))
            return spent.plus(self._unstored(connection, stored, None))

        return await self._store.read(read)

    def settle(self, claim: Claim | None, amount: Amount) -> "Future[None]":
        with self._lock:
            tried, self._must_wait = self._next_try, False
            super().settle(claim, amount)
            return tried

    def _free(self, claim: Claim, grant: Grant) -> None:
        if id := self._hold_ids.pop(claim, None):
            self._to_free.append(id)

    def _owing(self) -> bool:
        return bool(self._to_free) or self.spent != self._stored

    def _serve(self) -> None:
        """Start a round, if there is something new for it to do."""
        if self._busy or not (self._owing() or self._queue):
            return
        chores.add(self._look_again)
        if self._must_wait or (not self._queue and monotonic() < self._retry_at):
            return
        round = _Round(self.spent, self._to_free[:_ROUND_SIZE], self._next_try)
        work = partial(self._transact, round)
        with suppress(RuntimeError):  # No thread could start. The chore tries again.
            job = self._store.write_soon(work, durable=self.spent != self._stored)
            self._busy, self._next_try = True, Future()
            job.add_done_callback(partial(self._finish, round))

    def _look_again(self) -> None:
        """Retry after a fault, and see whether another process has left room."""
        with self._lock:
            chores.remove(self._look_again)
            self._must_wait = False
            self._serve()

    def _transact(self, round: _Round, connection: Connection) -> None:
        spent = Amount(*budgets.lock(connection, self._name))
        if round.charged != self._stored:
            spent = _storable(spent.plus(self._unstored(connection, self._stored, round.charged)))
            budgets.record(connection, self._name, spent, self._payer, _storable(round.charged))
        if round.freed:
            budgets.release(connection, self._name, round.freed)
        with self._lock:
            claims = [claim for claim in islice(self._queue, _ROUND_SIZE) if not claim.settled]
        held, holds = Amount(*budgets.held(connection, self._name)) if claims else ZERO, []
        for claim in claims:
            if (verdict := self._allot(claim, spent, held)) is None:
                round.must_wait = True
                break
            round.verdicts.append((claim, verdict, id := unique_id()))
            if isinstance(verdict, Grant):
                held = held.plus(verdict.held)
                holds.append((id, verdict.held, int(claim.lapses - monotonic_ns()) // MS))
        if holds:
            budgets.hold(connection, self._name, holds)

    def _unstored(self, connection: Connection, known: Amount, charged: Amount | None) -> Amount:
        # A receipt is deleted after a week without use, and `known` is then still right.
        stored = max(known, Amount(*budgets.receipt(connection, self._payer)))
        return (charged or self.spent).minus(stored)

    def _finish(self, round: _Round, job: "Future[None]") -> None:
        with self._lock:
            if error := job.exception():
                self._retry_at = monotonic() + _RETRY_SECONDS
                while self._queue:
                    self._queue.popleft().answer(error)
            else:
                self._stored = round.charged
                del self._to_free[: len(round.freed)]
            for claim, verdict, id in round.verdicts:
                heard = not error and claim.answer(verdict)
                if isinstance(verdict, Grant) and heard:
                    self._hold_ids[claim] = id
                elif isinstance(verdict, Grant):  # Even a round that failed may have committed.
                    self._to_free.append(id)
            while self._queue and (self._queue[0].verdict or self._queue[0].settled):
                self._queue.popleft()
            self._busy, self._must_wait = False, round.must_wait and not (self._owing() or error)
            self._serve()
        round.tried.set_result(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_account, (self._store, self._name)


def _storable(amount: Amount) -> Amount:
    return Amount(min(amount.tokens, UNLIMITED), min(amount.cost, UNLIMITED))


def _store_the_rest() -> None:
    latest = monotonic() + _EXIT_SECONDS
    for account in list(_accounts.values()):
        deadline = min(latest, monotonic() + account._store.patience_s())
        while (owed := account.spent.minus(account._stored)) != ZERO and monotonic() < deadline:
            sleep(0.01)
        if owed != ZERO:
            message = "The budget %s in %s is out of reach, and lacks %d tokens (%d nano-USD)"
            _log.error(message, account._name, account._store, *owed)


at_exit(_store_the_rest)
on_drain(lambda: not any(account._owing() for account in list(_accounts.values())))


@after_fork
def _leave_the_charges_to_the_parent() -> None:
    for (store, name), account in list(_accounts.items()):
        StoredAccount.__init__(account, store, name)
