"""What to do when the store and a key's Beam state disagree on its last entry, with no I/O.

Beam's state is right. What only the store has was rolled back, by a retry or by a restore from a
savepoint, and is undone. What only the state has was undone by a worker that went on after the
runner had replaced it, and is made again.
"""

from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ...storage.longterm_records import Entry, Fork, Value, Values
from ..faults import JobFault
from .launches import Build

DRAIN = "drain"
"""The `work` of the entry that a drain adds."""


class Rewind(NamedTuple):
    """How to bring the store back to a key's state.

    The `undo` entries are taken back, newest first, which leaves these `values`. Then the `redo`
    entries are made again, oldest first. The `stuck` ones, also oldest first, were rolled back but
    have to stand, since another job has built on them.
    """

    values: Values
    undo: list[Entry]
    redo: list[Entry]
    stuck: list[Entry]


def rewind(fork: Fork | None, chain: str, build: Build) -> Rewind:
    """Raise `JobFault` if the store can't be made to agree with the state."""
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
    if any(_is_a_rivals(entry, bool(fork.redo), build.at_ms) for entry in fork.undo):
        raise JobFault(
            "another job has gone on from this job's state, and this one would undo its long-term "
            "writes. Stop one of them, if both are running. To go on with this one, as when you "
            "go back to older code, build its pipeline again"
        )
    values, undo = dict(fork.values), []
    # An activation's entries are undone together, and only the oldest of them has writes.
    for _, group in groupby(fork.undo, attrgetter("work")):
        entries = list(group)
        if not _holds(values, written_by(entries[-1], chain)):
            break
        values |= entries[-1].before
        undo += entries
    stuck, redo, redone = fork.undo[len(undo) :][::-1], fork.redo[::-1], dict(values)
    for entry in redo:
        if stuck or not _holds(redone, entry.before):
            raise JobFault(
                "a stale worker undid a key's long-term writes, and another job has written there "
                "since, so they can't be put back. Check its values, and start a job without state"
            )
        redone |= written_by(entry, chain)
    return Rewind(values, undo, redo, stuck)


def written_by(entry: Entry, chain: str) -> dict[str, Value]:
    return {name: Value(text, chain) for name, text in entry.writes.items()}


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
