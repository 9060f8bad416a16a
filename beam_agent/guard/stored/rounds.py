"""A round is one transaction, for many accounts: it stores charges and answers waiting claims."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

from sqlalchemy import Connection

from ...storage import StoreError, budgets
from ...storage.isolation import isolating_faults
from ...telemetry import unique_id
from ..accounts import Claim, Verdict
from ..amounts import ZERO, Amount, Grant
from .account import Settlement, StoredAccount, total_of
from .leases import lease_ms
from .receipts import Receipts


@dataclass(slots=True, eq=False)
class Entry:
    """One account's part in a round.

    `verdicts` has each claim that was decided, with the id for its hold. `blocked` is the first
    that has to wait.
    """

    account: StoredAccount
    claims: list[Claim]
    settlements: list[Settlement]
    tried: "Future[None] | None"
    verdicts: list[tuple[Claim, Verdict, str]] = field(default_factory=list)
    blocked: Claim | None = None
    warned: Amount = ZERO
    spent: Amount = ZERO

    def unsaved(self) -> list[Settlement]:
        return [each for each in self.settlements if not each.saved]

    def find_warning(self, spent: Amount, warned: Amount) -> bool:
        self.spent, self.warned = spent, warned
        for each in self.unsaved():
            each.warn = None
            if each.watch and (level := each.watch.due(spent, self.warned)):
                self.warned, each.warn = level, partial(each.watch.warn, spent, level)
        return self.warned != warned

    def announce(self) -> None:
        """Once the round has committed, tell of the account's level, and give any warning."""
        tellers = [each.watch.tell for each in self.settlements if each.watch and each.watch.tell]
        if tellers:
            tellers[-1](self.spent)
        for each in self.settlements:
            if each.warn:
                each.warn()

    def decide(self, spent: Amount, held: Amount) -> None:
        self.verdicts, self.blocked = [], None
        for claim in self.claims:
            if (verdict := self.account.allot(claim, spent, held)) is None:
                self.blocked = claim
                return
            self.verdicts.append((claim, verdict, unique_id()))
            if isinstance(verdict, Grant):
                held = held.plus(verdict.held)

    def holds(self) -> Iterator[budgets.Hold]:
        for claim, verdict, id in self.verdicts:
            if isinstance(verdict, Grant):
                prompt, ms = claim.quote.prompt, lease_ms(claim.lapses)
                yield budgets.Hold(self.account.id, id, *verdict.held, *prompt, ms)


@dataclass(slots=True)
class Round:
    """One transaction, and the accounts that take part in it.

    Only a `durable` round, which no power cut undoes, stores settlements, and it signs a receipt.
    That goes for an unused hold too: if a crash brought it back, it would pass for a lost call.

    An entry with one of the `faults` is left out of the commit, and the others go ahead.
    """

    durable: bool
    entries: list[Entry] = field(default_factory=list)
    faults: dict[Entry, StoreError] = field(default_factory=dict)
    began: float = field(default_factory=monotonic)

    def transact(self, connection: Connection, receipts: Receipts, timeout_s: float) -> None:
        if self.durable:
            receipts.sign(connection)
        # In one order for all writers, so that no two wait for each other's rows.
        entries = sorted(self.entries, key=lambda entry: entry.account.id)
        self.faults = isolating_faults(connection, _write, entries, timeout_s)
        if self.durable:
            written = (entry for entry in entries if entry not in self.faults)
            receipts.cover(each for entry in written for each in entry.unsaved())
        if not self.faults:
            budgets.sweep(connection, len(entries))


def _write(connection: Connection, entries: Sequence[Entry]) -> None:
    charges = {e.account.id: (total_of(e.unsaved()), e.account.ms_left()) for e in entries}
    balances = budgets.charge(connection, charges)
    freed = [(e.account.id, each.hold) for e in entries for each in e.unsaved() if each.hold]
    budgets.release(connection, freed)
    held = budgets.held(connection, charges)
    budgets.write_off(connection, [id for id, each in held.items() if each.to_write_off])
    warnings = {}
    for entry in entries:
        id = entry.account.id
        spent, warned = (Amount(*pair) for pair in balances[id])
        spent = spent.plus(Amount(*held[id].lost))
        if entry.find_warning(spent, warned):
            warnings[id] = entry.warned
        entry.decide(spent, Amount(*held[id].room))
    budgets.note_warnings(connection, warnings)
    budgets.hold(connection, [hold for entry in entries for hold in entry.holds()])
