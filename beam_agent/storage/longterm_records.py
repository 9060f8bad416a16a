"""What goes into long-term memory's tables, and what comes out of them."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple


class Value(NamedTuple):
    """JSON text, and the chain that wrote it. Release 0.1.0 had no chains."""

    text: str
    writer: str | None


Values = Mapping[str, Value | None]
"""By name. None stands for a name that has no value."""

Tip = tuple[int, str]
"""How many entries a chain has, and the id of the last."""

EMPTY: Tip = 0, ""
_NONE: Mapping[str, Any] = MappingProxyType({})


class Head(NamedTuple):
    """A chain's tip in the store, and which worker last stored the chain, and when.

    Those tell a tip that was stored again from one that has stayed as it was.
    """

    tip: Tip = EMPTY
    worker: str | None = None
    stored_ms: int | None = None


class Entry(NamedTuple):
    """One activation's dealings with long-term memory. `before` is filled in as it is stored.

    A retry knows it by its `parent` and `work`, and another launch by its `alias`. If the
    activation wrote, `events` has their digests. An entry that isn't `whole` only ticks off an
    event that had written before. `counted` is a counter that the entry raised, and its count
    before. `built_ms` is when the pipeline that stored it was built, and `redone` says that it had
    been undone before that.
    """

    id: str
    step: int
    parent: str
    work: str
    alias: str
    reads: Mapping[str, Mapping[str, str]] = _NONE
    writes: Mapping[str, str] = _NONE
    before: Values = _NONE
    events: Sequence[str] = ()
    whole: bool = True
    counted: tuple[str, int] | None = None
    built_ms: int = 0
    redone: bool = False

    def is_for(self, events: Sequence[str]) -> bool:
        """Say whether it has the writes of just these events, in any order."""
        return self.whole and list(self.events) == sorted(events)


class Query(NamedTuple):
    """Asks for `names`, `pages` by prefix and limit, `counters`, and entries by alias or id."""

    owner: str
    chain: str
    names: Sequence[str] = ()
    pages: Sequence[tuple[str, int]] = ()
    aliases: Sequence[str] = ()
    ids: Sequence[str] = ()
    counters: Sequence[str] = ()


class Found(NamedTuple):
    """The chain's head and its age, and what exists of all that was asked for.

    `entries` are those of other chains that aren't undone.
    """

    head: Head
    age_ms: int | None
    values: Mapping[str, Value]
    entries: Sequence[Entry]
    by_id: Mapping[str, Entry]
    counts: Mapping[str, int]


class Fork(NamedTuple):
    """What only the store's tip has and what only the job's has, newest first, and their values."""

    undo: list[Entry]
    redo: list[Entry]
    values: Values


class Commit(NamedTuple):
    """Sets the `restored` values and adds the `entries`, if nothing `seen` has changed since.

    `undone` has the ids of the entries that the restoring takes back. A `lasting` tip outlives its
    entries, so that state of any age can be seen to be behind it.
    """

    owner: str
    chain: str
    worker: str
    seen_head: Head
    seen: Values
    restored: Values
    undone: Sequence[str]
    entries: Sequence[Entry]
    counts: Mapping[str, int]
    tip: Tip
    lasting: bool
