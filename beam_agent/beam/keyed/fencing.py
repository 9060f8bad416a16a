"""Keeping a worker that the runner has replaced from undoing its replacement's long-term writes.

Such a worker holds old state, and so does a retry. Both find entries in the store that their state
doesn't name, but only the retry may undo them. Three things tell them apart:

- A retry begins after the entries were stored, and a worker never replaces itself.
- Flink rolls back by restarting its workers. So there a retry's worker is newer than the entries,
  and its state is from before them, not from beside them.
- A runner retries only the bundles that it still wants. So a bundle that is still in doubt leaves a
  note in the store and fails. The bundle that finds the note is a retry.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from ...telemetry import unique_id
from ..faults import JobFault
from .launches import Build

if TYPE_CHECKING:
    from ...storage import Store
    from ...storage.longterm_records import Fork

_ROUNDING_MS = 5


@dataclass(frozen=True)
class Worker:
    """One copy of the DoFn, from the time that it was set up."""

    build: Build = field(default_factory=Build)
    id: str = field(default_factory=unique_id)
    began: float = field(default_factory=monotonic)

    def may_have_been_replaced(self, by: str | None, stored_at: float, fork: "Fork") -> bool:
        """Judge the worker that stored what is to be undone. An update replaces earlier builds."""
        build = self.build
        if build.keeps_workers or by == self.id or fork.undo[0].built_ms != build.at_ms:
            return False
        return not build.may_be_flink or stored_at > self.began or bool(fork.redo)


class Takeover(NamedTuple):
    """Entries of another worker that may be committed. It `undoes` them if values would change."""

    id: str
    undoes: bool


def earliest(asked_at: float, age_ms: int | None) -> float:
    """Turn an age that the store gave into the earliest `time.monotonic` that it could mean.

    With a later guess, or after a clock is set back, a plain retry could seem to be overtaken.
    """
    return -inf if age_ms is None or age_ms < 0 else asked_at - (age_ms + _ROUNDING_MS) / 1000


async def check_wanted(store: "Store", takeovers: Sequence[Takeover]) -> None:
    """Fail a bundle's first attempt at them. Its retry may undo others, so all are noted."""
    if not (undoing := {each.id for each in takeovers if each.undoes}):
        return
    from ...storage.longterm import note  # Needs the [sql] extra.

    if not undoing <= await store.write(partial(note, [each.id for each in takeovers])):
        raise JobFault(
            "this bundle would undo another worker's long-term writes, and can't tell if they "
            "were committed. It fails once on purpose: if they weren't, its retry undoes them"
        )
