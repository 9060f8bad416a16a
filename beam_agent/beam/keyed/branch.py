"""One bundle's branch of a key's journal: the store as its Beam state has it, and what it adds.

The store is written before Beam commits, so it may hold writes that were then rolled back. Each
entry therefore has the values that it replaced, and the key's Beam state names the last entry. That
name rolls back with the rest of the state. A bundle that finds another tip in the store reads as if
the store were at its own, and leaves it to `settling` to bring it there.
"""

import asyncio
from functools import partial
from typing import Any

from ...guard.limits import digest
from ...storage.grouping import read_grouped
from ...storage.longterm import (
    EMPTY,
    Commit,
    Entry,
    Fork,
    Found,
    Query,
    Tip,
    Value,
    find_fork,
    last_entry,
    look_up,
)
from ...telemetry import unique_id
from .calls import StoreCalls
from .launches import Build
from .rewinding import check_fork, rewind, tip_of, written_by
from .settling import FORK, Claim, commit_in_turn, overtaken, propose
from .state import KeyState

_GAP = "gap"


class Branch:
    """`tip` and `ahead` are as in `KeyState`, and `by_id` has the entries that were asked for."""

    def __init__(
        self, calls: StoreCalls, owner: str, chain: str, state: KeyState, build: Build
    ) -> None:
        self._calls, self._build = calls, build
        self.owner, self.chain, self._began_at = owner, chain, state.tips.get(chain, EMPTY)
        self.tip = last_entry(self._began_at)
        self.ahead = dict(state.ahead)
        self._opening = asyncio.Lock()
        # What the store has said.
        self.by_id: dict[str, Entry | None] = {}
        self._fork: Fork | None = None
        self._known_tips: set[Tip] = set()
        self._rolled_back: dict[tuple[str, str], Entry] = {}
        self._seen: dict[str, Value | None] = {}
        self._stored_counts: dict[str, int] = {}
        # How this branch differs from that.
        self._changed: dict[str, Value | None] = {}
        self._counts: dict[str, int] = {}
        self._entries: list[Entry] = []

    @property
    def is_open(self) -> bool:
        return self._fork is not None

    def knows(self, name: str) -> bool:
        return name in self._changed or name in self._seen

    def value(self, name: str) -> Value | None:
        return self._changed[name] if name in self._changed else self._seen[name]

    def count(self, counter: str) -> int | None:
        """Return None if the store hasn't been asked yet."""
        return self._counts.get(counter, self._stored_counts.get(counter))

    def earlier_attempt(self, work: str) -> Entry | None:
        """Return the entry that this work added at this point, if it has been rolled back."""
        return self._rolled_back.get((self.tip[1], work))

    def append(self, work: str, alias: str, **content: Any) -> None:
        (step, parent), writes = self.tip, content.get("writes", {})
        id = digest(self.chain, parent, work, sorted(writes.items()))
        before = {name: self.value(name) for name in writes if self.knows(name)}
        entry = Entry(id, step + 1, parent, work, alias, before=before, **content)
        self._add(entry)
        self._changed |= written_by(entry, self.chain)
        if entry.counted:
            self._counts[entry.counted[0]] = entry.counted[1] + 1

    async def search(self, prefix: str, limit: int) -> set[str]:
        """Return names among which are the first `limit` with this prefix that have a value."""
        found = await self.ask(pages=[(prefix, limit)])
        if gone := sum(value is None for value in self._changed.values()):
            found = await self.ask(pages=[(prefix, limit + gone)])
        return {*found.values, *(name for name in self._changed if name.startswith(prefix))}

    async def ask(self, **asked: Any) -> Found:
        """Take the fields of a `Query`. The first answer opens the branch."""
        query = Query(self.owner, self.chain, **asked)
        found = await self._calls.make(self._look_up(query))
        for name in (*query.names, *found.values):
            self._seen.setdefault(name, found.values.get(name))
        for id in query.ids:
            self.by_id.setdefault(id, found.by_id.get(id))
        self._stored_counts |= found.counts
        return found

    async def save(self, has_gaps: bool) -> Claim | None:
        """Store the new entries, and return a claim if they have to wait for one.

        `has_gaps` says that some input has left no entry. Another attempt might write for it, and
        must then find a fork. So the branch gets a tip that no other attempt can repeat.
        """
        assert self._fork is not None
        store, (stored, undo, redo, _) = self._calls.store, self._fork
        if forks := self._forks(self._fork):
            self._mark(FORK)
        elif has_gaps and self.tip != EMPTY:
            self._mark(_GAP)
        if forks or undo or redo:
            claim = Claim(self.owner, self.chain, self.tip)
            return None if await propose(store, claim, self._entries, self._build) else claim
        if self._entries:
            change = Commit(self.owner, self.chain, stored, self.tip, self._build.is_stream)
            change = change._replace(seen=self._seen, entries=self._entries, counts=self._counts)
        elif has_gaps:  # A key that may never write gets no entry, and its tip expires.
            self.tip = 0, unique_id()
            change = Commit(self.owner, self.chain, stored, self.tip)
        else:
            return None
        if not await commit_in_turn(store, change):
            raise overtaken()
        return None

    def _forks(self, fork: Fork) -> bool:
        """Say whether this bundle departs from another attempt, which may be the committed one."""
        if any(entry.work == FORK for entry in fork.redo):  # The branch is waiting already.
            return False
        if last_entry(fork.stored) == last_entry(self._began_at) == EMPTY:
            return fork.stored not in (EMPTY, self._began_at)
        return not {entry.id for entry in fork.undo} <= {entry.id for entry in self._entries}

    def _mark(self, work: str) -> None:
        step, parent = self.tip
        id = digest(self.chain, parent, unique_id())
        self._add(Entry(id, step + 1, parent, work, alias=id))

    def _add(self, entry: Entry) -> None:
        self._entries.append(entry._replace(built_ms=self._build.at_ms))
        self.tip = tip_of(entry)

    async def _look_up(self, query: Query) -> Found:
        """The store may move along this branch meanwhile, as claims are settled, but no other."""
        store, was_open = self._calls.store, self.is_open
        found = await read_grouped(store, look_up, query)
        async with self._opening:
            if not self.is_open:
                await self._open(found.tip)
        if found.tip in self._known_tips:
            return found
        if was_open:
            raise overtaken()
        return await self._look_up(query)

    async def _open(self, stored: Tip) -> None:
        fork = Fork(stored, [], [], {})
        if last_entry(stored) != self.tip:
            find = partial(find_fork, self.owner, self.chain, self.tip, ())
            fork = check_fork(await self._calls.store.read(find), self._build)
            self._follow(fork)
        self._known_tips |= {fork.stored, *map(tip_of, (*fork.redo, *self._entries))}
        self._fork = fork

    def _follow(self, fork: Fork) -> None:
        plan = rewind(fork, self.chain, self.tip)
        self._changed, self._counts = dict(plan.values(self.chain)), plan.counts()
        self._rolled_back = {(entry.parent, entry.work): entry for entry in plan.undo}
        for copy in plan.ahead if fork.redo else ():
            self._add(copy)
        self.tip = plan.tip
        self.by_id |= {entry.id: entry for entry in plan.ahead}
        self.ahead |= {entry.id: tuple(entry.events) for entry in plan.ahead if entry.events}
