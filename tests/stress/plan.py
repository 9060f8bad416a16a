"""What the processes of a campaign agree on beforehand."""

from dataclasses import dataclass
from pathlib import Path

from beam_agent import Budget

AMPLE, TIGHT = 10**12, 12_000
BUDGETS = {"ample": AMPLE, "tight": TIGHT}
NUMBERS_EACH = 10**7


@dataclass(frozen=True)
class Size:
    """A round goes on until it has had its `visits` and all its faults."""

    rounds: int = 3
    visits: int = 50_000
    concurrency: int = 10_000
    descriptors: int = 1_024
    log_buffer: int = 50_000
    store_timeout_s: int = 10
    patience_s: int = 900
    runs_on_beam: int = 10_000


FULL = Size()
SHORT = Size(
    rounds=2,
    visits=2_000,
    concurrency=200,
    descriptors=256,
    log_buffer=1_500,
    store_timeout_s=4,
    patience_s=90,
    runs_on_beam=100,
)


@dataclass(frozen=True)
class Plan:
    """`store` is the one that has outages. Without PostgreSQL, it is a second SQLite file."""

    seed: int
    size: Size
    folder: Path
    provider: str
    store: str

    @property
    def stores(self):
        return self.store, f"sqlite:///{self.folder}/sessions.db?timeout={self.size.patience_s}"

    def stored_budgets(self, round):
        return {
            f"{name}, stored": Budget(max_tokens=most, store=self.store, name=f"{name}-{round}")
            for name, most in BUDGETS.items()
        }


def memory_budgets():
    return {f"{name}, in memory": Budget(max_tokens=most) for name, most in BUDGETS.items()}
