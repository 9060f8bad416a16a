"""When a process works on a store's budgets, and for which accounts.

It does so in rounds, one at a time, each for all the accounts that have something new. So a
thousand waiting runs cost the store about as many transactions as one does.
"""

from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from threading import RLock
from time import monotonic
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from ..._runtime import chores
from ...storage import Store, StoreError, budgets
from ..accounts import Claim, Watch
from ..amounts import ZERO, Amount, Grant
from ..periods import Period
from .account import Settlement, StoredAccount, total_of
from .leases import Leases
from .receipts import Receipts
from .rounds import Entry, Round

_ROUND_SIZE = 500
_RETRY_SECONDS = 0.25
_SECONDS_PER_LOOK = 0.001
_REST_PER_SECOND_STUCK = 3
_LONGEST_REST_SECONDS = 2.0
"""A try can also be slow because this process stalled, which says nothing about the lock."""

_Accounts = dict[StoredAccount, None]


class Writer:
    """Does the rounds for all of a process's budgets in one store.

    An account with work is in a round, or `_due` for one, or `_blocked` until calls in flight
    settle, or `_failed` and to be tried again. Idle accounts are forgotten. Those that are `owing`
    have settlements to store.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._accounts: WeakValueDictionary[str, StoredAccount] = WeakValueDictionary()
        self.start_afresh()

    def start_afresh(self) -> None:
        self._lock = RLock()
        self._receipts, self._leases = Receipts(), Leases(self.store)
        self.owing: _Accounts = {}
        self._due: _Accounts = {}
        self._blocked: _Accounts = {}
        self._failed: _Accounts = {}
        self._busy = False
        self._retry_at = self._look_at = 0.0
        for account in self._accounts.values():
            account.start_afresh()

    def account(self, id: str, period: Period) -> StoredAccount:
        with self._lock:
            if (account := self._accounts.get(id)) is None:
                account = self._accounts[id] = StoredAccount(self, id, period)
            return account

    async def total(self, account: StoredAccount) -> Amount:
        with self._lock:
            settlements = account.settlements.copy()

        def read(connection: Connection) -> Amount:
            missing = self._receipts.missing(connection, settlements)
            ours = [each.hold for each in missing if each.hold]
            lost = Amount(*budgets.held(connection, [account.id], but=ours)[account.id].lost)
            charged = Amount(*budgets.charged(connection, account.id))
            return charged.plus(lost).plus(total_of(missing))

        return await self.store.read(read)

    def unsaved(self) -> dict[str, Amount]:
        with self._lock:
            return {account.id: total_of(account.settlements) for account in self.owing}

    def submit(self, account: StoredAccount, claim: Claim) -> None:
        with self._lock:
            first = account.enqueue(claim)
            if account.stuck_since is not None or (account in self._blocked and not first):
                claim.block(first)
            else:
                self._move(account, self._due)
                self._serve()

    def settle(
        self, account: StoredAccount, claim: Claim | None, amount: Amount, watch: Watch | None
    ) -> "Future[None] | None":
        with self._lock:
            hold = None
            if claim is not None:
                claim.settled, hold = True, account.holds.pop(claim, None)
            if amount == ZERO and not (watch and watch.due(ZERO, account.warned)):
                if hold is None:
                    return None
                watch = None
            self._owe(account, Settlement(amount, hold, watch))
            if account.stuck_since is not None:
                return None
            tried = account.tried = account.tried or Future()
            self._move(account, self._due)
            self._serve()
            return tried

    def _owe(self, account: StoredAccount, settlement: Settlement) -> None:
        account.settlements.append(settlement)
        self.owing[account] = None

    def _move(self, account: StoredAccount, to: _Accounts | None) -> None:
        for accounts in (self._due, self._blocked, self._failed):
            if accounts is to:
                accounts[account] = None
            else:
                accounts.pop(account, None)

    def _serve(self) -> None:
        """Start a round, if there is something new for it to do."""
        if self._busy or not (self._due or self._blocked or self._failed or self._leases):
            return
        chores.add(self._tend)
        # Failed accounts get a round of their own, so that it locks no others while it waits.
        accounts = self._failed if self._failed and monotonic() >= self._retry_at else self._due
        if accounts:
            work = Round(any(each.settlements for each in islice(accounts, _ROUND_SIZE)))
            with suppress(RuntimeError):  # No thread could start. The chore tries again.
                transact = partial(self._transact, work, accounts)
                job = self.store.write_soon(transact, durable=work.durable)
                self._busy = True
                job.add_done_callback(partial(self._finish, work))

    def _tend(self) -> None:
        """Renew holds, retry after a fault, and see whether another process has left room."""
        with self._lock:
            self._leases.renew_if_due()
            if not self._busy:
                chores.remove(self._tend)
            if (now := monotonic()) >= self._look_at:
                # The more accounts wait, the less often, so that looking takes a bounded share.
                self._look_at = now + len(self._blocked) * _SECONDS_PER_LOOK
                self._due |= self._blocked
                self._blocked.clear()
            self._serve()

    def _transact(self, work: Round, accounts: _Accounts, connection: Connection) -> None:
        with self._lock:  # The round is filled only now, since more arrive while it connects.
            for account in list(islice(accounts, _ROUND_SIZE)):
                if work.durable or not account.settlements:
                    self._move(account, None)
                    claims = list(islice(filter(Claim.is_open, account.queue), _ROUND_SIZE))
                    settlements, tried, account.tried = account.settlements, account.tried, None
                    work.entries.append(Entry(account, claims, settlements.copy(), tried))
        work.began = monotonic()
        work.transact(connection, self._receipts, self.store.timeout_s)

    def _finish(self, work: Round, job: "Future[None]") -> None:
        tried = [entry.tried for entry in work.entries]
        stored = []
        with self._lock:
            if error := job.exception():
                tried += self._turn_all_away(work, error)
            else:
                if work.durable:
                    self._receipts.confirm()
                for entry in work.entries:
                    if entry in work.faults:
                        tried.append(self._set_aside(entry.account, work.faults[entry], work.began))
                    else:
                        self._answer(entry)
                        stored.append(entry)
            self._busy = False
            self._serve()
        for entry in stored:
            entry.announce()
        for future in filter(None, tried):
            future.set_result(None)

    def _answer(self, entry: Entry) -> None:
        account = entry.account
        account.warned, account.stuck_since = entry.warned, None
        del account.settlements[: len(entry.settlements)]
        for settlement in entry.settlements:
            if settlement.hold:
                self._leases.drop(settlement.hold)
        for claim, verdict, hold in entry.verdicts:
            heard = claim.answer(verdict)
            if isinstance(verdict, Grant) and heard:
                account.holds[claim] = hold
                self._leases.add(hold, account.id, claim.lapses)
            elif isinstance(verdict, Grant):
                self._owe(account, Settlement(ZERO, hold))
        while account.queue and not account.queue[0].is_open():
            account.queue.popleft()
        if not account.settlements:
            self.owing.pop(account, None)
        if account.queue and account.queue[0] is entry.blocked:
            account.block_all()
            self._move(account, self._due if account.settlements else self._blocked)
        else:
            self._move(account, self._due if account.settlements or account.queue else None)

    def _set_aside(
        self, account: StoredAccount, fault: StoreError, began: float
    ) -> "Future[None] | None":
        """Its rows alone have failed. Its claims wait for a lock as long as the store's timeout."""
        now = monotonic()
        if self._retry_at <= now:  # A try holds up the other accounts, so rest after each.
            rest_s = min(_REST_PER_SECOND_STUCK * (now - began), _LONGEST_REST_SECONDS)
            self._retry_at = now + max(_RETRY_SECONDS, rest_s)
        account.stuck_since = since = account.stuck_since or now
        if not fault.retryable or now - since >= self.store.timeout_s:
            message = f"can't use the store {self.store}: {fault}"
            account.turn_away(StoreError(message, retryable=fault.retryable))
        account.block_all()
        return self._retry_later(account)

    def _turn_all_away(self, work: Round, error: BaseException) -> "list[Future[None] | None]":
        self._retry_at = monotonic() + _RETRY_SECONDS
        for entry in work.entries:
            for _, verdict, hold in entry.verdicts:
                if isinstance(verdict, Grant):  # Even a round that failed may have committed.
                    self._owe(entry.account, Settlement(ZERO, hold))
        accounts = [*(e.account for e in work.entries), *self._due, *self._blocked, *self._failed]
        for account in accounts:
            account.turn_away(error)
        return [self._retry_later(account) for account in accounts]

    def _retry_later(self, account: StoredAccount) -> "Future[None] | None":
        """Return the future to resolve, for the calls that await this try."""
        if account.settlements or account.queue:
            self._move(account, self._failed)
        else:
            self._move(account, None)
            account.stuck_since = None
        tried, account.tried = account.tried, None
        return tried
