"""What to do when the store and a key's Beam state disagree on its last entry, with no I/O.

What only the store has was rolled back, by a retry or by a restore from a savepoint, and is undone.
What only the state has is waiting to stand, and is applied. But an entry that another job has built
on can't be undone. Its writes stay, in place of any that the state has for the same events.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ...guard.limits import digest
from ...storage.longterm import Entry, Fork, Tip, Value, Values
from ..faults import JobFault
from .launches import Build

DRAIN = "drain"
"""The `work` of the entry that a drain adds."""

_CONFLICT = (
    "another job changed a key's long-term values while this job's writes were waiting to stand, "
    "so they can't be applied. Check its values, and start a job without state"
)


class Conflict(JobFault):
    """Another job's writes leave no exact way to bring the store to the state."""


class Rewind(NamedTuple):
    """How the store comes to `tip`. It undoes `undo`, which leaves `restored`, and applies `redo`.

    The writes of `covered` and `ahead` are there already. The state has the first, and goes on with
    the second, whose events are yet to come again. Only `undo` has the newest first.
    """

    tip: Tip
    undo: list[Entry]
    restored: Values
    redo: list[Entry]
    covered: list[Entry]
    ahead: list[Entry]

    def values(self, chain: str) -> Values:
        values = dict(self.restored)
        for entry in self.redo:
            values |= written_by(entry, chain)
        return values

    def counts(self) -> dict[str, int]:
        counts = dict(entry.counted for entry in self.undo if entry.counted)
        standing = sorted((*self.redo, *self.covered, *self.ahead), key=attrgetter("step"))
        return counts | {each.counted[0]: each.counted[1] + 1 for each in standing if each.counted}


def check_fork(fork: Fork | None, build: Build) -> Fork:
    """Raise `JobFault` if this job has no right to bring the store to its state, or no way."""
    if fork is None:
        raise JobFault(
            "this job's state is older than the journal of long-term memory, so the store can't be "
            "brought back to it. Restore the latest savepoint, or start a job without state"
        )
    if _was_cleared_by_a_drain(fork.undo, build):
        raise JobFault(
            "this job has no state for a key whose long-term memory it wrote before a drain. It "
            "seems to have started from the drain's savepoint, and would undo all those writes. "
            "Start a job without state"
        )
    redoing = any(entry.redone for entry in fork.redo)
    if any(_is_a_rivals(entry, redoing, build.at_ms) for entry in fork.undo):
        raise JobFault(
            "another job has gone on from this job's state, and this one would undo its long-term "
            "writes. Stop one of them, if both are running. To go on with this one, as when you "
            "go back to older code, build its pipeline again"
        )
    return fork


def rewind(fork: Fork, chain: str, own: Tip) -> Rewind:
    """Raise `Conflict` if the store can't be made to agree with the state."""
    restored, undo = dict(fork.values), []
    for entries in _by_activation(fork.undo):
        if not _holds(restored, written_by(entries[-1], chain)):
            break
        restored |= entries[-1].before
        undo += entries
    stuck = fork.undo[len(undo) :][::-1]
    if not fork.redo:
        return Rewind(tip_of(stuck[-1]) if stuck else own, undo, restored, [], [], stuck)
    values, to_come, redo, covered = dict(restored), _events(stuck), [], []
    for entries in _by_activation(fork.redo[::-1]):
        if _take(entries, to_come):
            covered += entries
        elif _events(entries) & to_come or not _holds(values, entries[0].before):
            raise Conflict(_CONFLICT)
        else:
            values |= written_by(entries[0], chain)
            redo += entries
    ahead = _copy_onto(own, stuck, to_come)
    # A rerun knows equal events by their numbers, and other batches may have used the same ones.
    if {each.counted for each in ahead if each.counted} & {each.counted for each in fork.redo}:
        raise Conflict(_CONFLICT)
    return Rewind(tip_of(ahead[-1]) if ahead else own, fork.undo, restored, redo, covered, ahead)


def tip_of(entry: Entry) -> Tip:
    return entry.step, entry.id


def written_by(entry: Entry, chain: str) -> dict[str, Value]:
    return {name: Value(text, chain) for name, text in entry.writes.items()}


def _by_activation(entries: Iterable[Entry]) -> list[list[Entry]]:
    """An activation's entries stand or fall together, and only the oldest of them has writes."""
    return [list(group) for _, group in groupby(entries, attrgetter("work"))]


def _events(entries: Iterable[Entry]) -> Counter[str]:
    return Counter(event for entry in entries for event in entry.events)


def _take(entries: list[Entry], events: Counter[str]) -> bool:
    """Remove an activation's events from `events`, if it wrote for any and they are all there."""
    own = _events(entries)
    if found := bool(own) and own <= events:
        events -= own
    return found


def _copy_onto(tip: Tip, stuck: list[Entry], to_come: Counter[str]) -> list[Entry]:
    """Carry the entries for the events `to_come` over to another branch, so that it knows them."""
    newest_first = [each for each in _by_activation(stuck)[::-1] if _take(each, to_come)]
    if to_come:
        raise Conflict(_CONFLICT)
    copies: list[Entry] = []
    for entry in (entry for entries in newest_first[::-1] for entry in entries):
        copies.append(entry._replace(id=digest(tip[1], entry.id), step=tip[0] + 1, parent=tip[1]))
        tip = tip_of(copies[-1])
    return copies


def _was_cleared_by_a_drain(undo: list[Entry], build: Build) -> bool:
    """The build that drained can only be retrying its drain, unless it is a jar."""
    drains = [entry.built_ms for entry in undo if entry.work == DRAIN]
    if not drains or undo[-1].parent or not any(entry.writes for entry in undo):
        return False
    return build.is_jar or drains[0] != build.at_ms


def _is_a_rivals(entry: Entry, redoing: bool, built_ms: int) -> bool:
    """Of two builds, the later wins. Two jobs of one build show by each redoing its own entries."""
    return entry.built_ms > built_ms or (redoing and entry.redone and entry.built_ms == built_ms)


def _holds(values: Values, expected: Values) -> bool:
    return all(values[name] == expected[name] for name in expected)
