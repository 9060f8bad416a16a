"""What a worker writes down for the audit. Times are `monotonic`, which processes share."""

import pickle
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic

current_visit = ContextVar("current_visit")


@dataclass(slots=True)
class Visit:
    """One user's goal, with its resumes and child runs.

    `attempts` has the reported and the estimated tokens of each. A `disturbed` visit may have
    walked away from a request.
    """

    number: int
    budget: str | None
    disturbed: bool
    began: float = field(default_factory=monotonic)
    ended: float = 0.0
    ending: str = ""
    late_s: float | None = None
    attempts: list = field(default_factory=list)
    recorded: int = 0
    returned: int = 0
    approved: dict = field(default_factory=dict)
    paid: list = field(default_factory=list)
    refused_answers: int = 0
    session: tuple | None = None
    goal: str = "unsent"
    store_errors: list = field(default_factory=list)

    @property
    def charged(self):
        return sum(map(sum, self.attempts))


@dataclass
class Report:
    """One process's share of a round."""

    role: str
    visits: list = field(default_factory=list)
    problems: list = field(default_factory=list)
    spent: dict = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)
    lag_s: float = 0.0

    def save(self, folder):
        (folder / f"{self.role}.report").write_bytes(pickle.dumps(self))

    @staticmethod
    def take(folder, role):
        path = folder / f"{role}.report"
        report = pickle.loads(path.read_bytes())
        path.unlink()
        return report


def charge(usage):
    return (usage.total_tokens or 0) + (usage.estimated_tokens or 0)
