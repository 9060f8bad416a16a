"""A hold in a store lapses unless it is renewed, so a dead process soon gives its room back."""

from collections import defaultdict
from functools import partial
from math import ceil
from time import monotonic, monotonic_ns

from ...storage import Store, budgets
from ...storage.leases import Schedule
from ..limits import MS

LEASE_MS = 30_000
_LENGTHS = 30
"""A renewal rounds each hold's time up to one of so many lengths, and has a statement for each."""


def lease_ms(lapses: float) -> int:
    """Return how long to store a hold for, which is of no use after that `monotonic_ns` time."""
    return int(min(lapses - monotonic_ns(), LEASE_MS * MS)) // MS


class Leases:
    """The holds that a writer has in its store. Use it under the writer's lock.

    Renewals don't touch an account's own row, so they go on while that is locked.
    """

    def __init__(self, store: Store) -> None:
        self._schedule = Schedule(store)
        self._holds: dict[str, tuple[str, float]] = {}
        self._since = 0.0

    def __bool__(self) -> bool:
        return bool(self._holds)

    def add(self, hold: str, account: str, lapses: float) -> None:
        if not self._holds:
            self._since = monotonic()
        self._holds[hold] = account, lapses

    def drop(self, hold: str) -> None:
        self._holds.pop(hold, None)

    def renew_if_due(self) -> None:
        if self._holds and self._schedule.is_due(LEASE_MS, self._since):
            step, holds = LEASE_MS // _LENGTHS, defaultdict(list)
            for id, (account, end) in self._holds.items():
                holds[max(ceil(lease_ms(end) / step), 0) * step].append((account, id))
            self._schedule.start(partial(budgets.renew, holds))
