"""A key's long-term memory during one bundle, exact however often the bundle is tried.

The store is written before Beam commits, so it may hold writes that were then rolled back. Each
activation that uses it therefore adds an entry to a journal, with the values that it replaced, and
the key's Beam state names the last entry. That name rolls back with the rest of the state. A bundle
that finds another tip in the store reads as if those entries had never been, and undoes them in the
transaction that stores its own. An update or a restore goes on with the chain, as with the state.

Two kinds of entry can't be undone: one that another job has built on, and one of an earlier launch
under the user's `job_id`. Their events are recognised when they come again, and write nothing more.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from ...guard.limits import digest
from ...storage import StoreError
from ...storage.grouping import read_grouped, write_grouped
from ...storage.longterm import commit, find_fork, look_up
from ...storage.longterm_records import EMPTY, Commit, Entry, Found, Head, Query, Value, Values
from ...storage.schema import check_key
from ..faults import JobFault
from .calls import StoreCalls
from .config import AgentConfig
from .fencing import Takeover, Worker, earliest
from .keys import key_to_text
from .records import AlreadyWritten
from .rewinding import DRAIN, Rewind, rewind, written_by
from .state import KeyState

Rows = Mapping[str, str]
"""JSON text by name."""

_OVERTAKEN = "another worker changed a key's long-term memory while this bundle used it"


class WorkId(NamedTuple):
    """Digests of an activation's input with all that came before it, and of each event alone."""

    in_order: str
    events: Sequence[str]


class Journal:
    """Gathers one key's long-term reads and writes during a bundle, for `save` to store."""

    def __init__(
        self, calls: StoreCalls, config: AgentConfig, key: object, state: KeyState, worker: Worker
    ) -> None:
        self._worker, build = worker, worker.build
        self._calls, self._namespace = calls, config.longterm_namespace
        self._owner = f"{json.dumps(self._namespace)} {key_to_text(key)}"
        self._chain = digest(state.place, self._namespace, state.launch_id, build.step)
        self._tip = state.tips.get(self._chain, EMPTY)
        self._build, self._has_job_id = build, config.job_id is not None
        # A timer that is handed over brings no job id, so the chain depends on whether it or an
        # event came first. After a rollback, the other chain's entries are like another launch's.
        self._may_be_a_rerun = self._has_job_id or build.has_handover
        self._caught_up = state.caught_up or not build.is_stream
        self._ahead = dict(state.ahead)
        self._opening = asyncio.Lock()
        # What the store has said.
        self._head: Head | None = None
        self._seen: dict[str, Value | None] = {}
        self._stored_counts: dict[str, int] = {}
        self._by_others: dict[str, list[Entry]] = {}
        self._by_id: dict[str, Entry | None] = {}
        self._may_be_replaced = False
        # What this bundle will change in it.
        self._restored: Values = {}
        self._undone: dict[tuple[str, str], Entry] = {}
        self._written: dict[str, Value] = {}
        self._counts: dict[str, int] = {}
        self._entries: list[Entry] = []
        self._drained = False

    @property
    def may_repeat(self) -> bool:
        """Whether a release with no journal may have done this work, before a rerun or update."""
        return self._has_job_id or not self._caught_up

    def record_in(self, state: KeyState) -> None:
        state.ahead, state.caught_up = self._ahead, self._caught_up
        if self._tip != EMPTY:
            state.tips = {**state.tips, self._chain: self._tip}
            state.awaits_drain = self._build.has_savepoints and not self._drained

    def note_drain(self) -> None:
        """A drain clears the key's state, which would later pass for a rollback of all it did."""
        self._drained = True

    def check_owner(self) -> None:
        check_key("the key, with its longterm_namespace,", self._owner)

    async def read(self, work: WorkId, name: str, limit: int | None) -> Rows:
        """Return one name, or with a `limit`, at least that many of those that start with it.

        Work that is done again reads what it did before.
        """
        if limit is None:
            names = {name}
            await self._learn(work, [name])
        else:
            names = await self._search(name, limit)
            await self._learn(work, [])
        own = self._undone.get((self._tip[1], work.in_order)) or self._done_ahead(work)
        for earlier in filter(None, (own, *self._done_by_others(work))):
            if question(name, limit) in earlier.reads:
                return earlier.reads[question(name, limit)]
        return {each: value.text for each in names if (value := self._value(each))}

    async def add(
        self, work: WorkId, reads: Mapping[str, Rows], writes: Rows, replayed: bool
    ) -> None:
        """Take in an activation that has succeeded, unless only some of its batch is new.

        `replayed` says that it was given a read that release 0.1.0 had kept.
        """
        if writes and self._build.is_jar and not self._has_job_id:
            raise JobFault(
                "a job that runs from a jar needs AgentConfig(job_id=...) to write long-term "
                "memory, or a restart before its first checkpoint would repeat its writes. Build "
                "a jar with a new job_id for each new input"
            )
        await self._learn(work, [])
        if ahead := self._done_ahead(work):
            del self._ahead[ahead.id]
            return
        others = self._done_by_others(work)
        self._caught_up |= bool(reads) and not (others or replayed)
        if not others and (written := self._take_written(work)):
            raise AlreadyWritten(written)
        made = {name for other in others for name in other.writes}
        new = {name: text for name, text in writes.items() if name not in made}
        if not writes and not any(other.events for other in others):
            self._append(work, reads=reads)
            return
        first, *rest = events = sorted(work.events)
        self._append(work, first, reads=reads, writes=new, events=events)
        for event in rest if self._may_be_a_rerun else ():
            self._append(work, event)

    @property
    def is_open(self) -> bool:
        return self._head is not None

    async def open(self) -> None:
        """Learn what has to be undone. Any read or write does that too."""
        await self._ask()

    def close(self) -> Takeover | None:
        """End the bundle's entries. Return what it would take over, if that is in doubt."""
        if self._drained and self._tip != EMPTY:
            self._append(WorkId(DRAIN, ()))
        if not self._may_be_replaced:
            return None
        assert self._head is not None
        repeated = any(entry.id == self._head.tip[1] for entry in self._entries)
        changes = bool(self._restored or self._written) and not repeated
        return Takeover(digest(self._chain, *self._head), undoes=changes)

    async def save(self) -> None:
        """Bring the store to our tip, even if this bundle has only undone another's writes."""
        assert self._head is not None
        if not self._entries and not self._undone:
            return
        change = Commit(
            self._owner,
            self._chain,
            self._worker.id,
            seen_head=self._head,
            seen=self._seen,
            restored=self._restored,
            undone=[entry.id for entry in self._undone.values()],
            entries=self._entries,
            counts=self._counts,
            tip=self._tip,
            lasting=self._build.is_stream,
        )
        if not await write_grouped(self._calls.store, commit, change):
            raise StoreError(_OVERTAKEN, retryable=True)

    def _append(self, work: WorkId, event: str | None = None, **content: Any) -> None:
        """Add an entry that a rerun will know by `event`, or else by its place in the order."""
        (step, parent), alias, counted = self._tip, self._alias(work.in_order), None
        if event and self._may_be_a_rerun:
            [alias], counter = self._aliases([event]), self._counter(event)
            counted = counter, self._count(event)
        id = digest(self._chain, parent, work.in_order, sorted(content.get("writes", {}).items()))
        self._apply(Entry(id, step + 1, parent, work.in_order, alias, counted=counted, **content))

    def _apply(self, entry: Entry) -> None:
        self._entries.append(entry._replace(built_ms=self._build.at_ms))
        self._written |= written_by(entry, self._chain)
        self._tip = entry.step, entry.id
        if entry.counted:
            self._counts[entry.counted[0]] = entry.counted[1] + 1

    def _done_ahead(self, work: WorkId) -> Entry | None:
        """Return the entry for these very events that was rolled back, but couldn't be undone."""
        entries = (self._by_id[id] for id in self._ids_ahead(work))
        return next((entry for entry in entries if entry and entry.is_for(work.events)), None)

    def _ids_ahead(self, work: WorkId) -> list[str]:
        events = tuple(sorted(work.events))
        return [id for id, to_come in self._ahead.items() if to_come == events]

    def _done_by_others(self, work: WorkId) -> list[Entry]:
        """Return earlier launches' entries for these very events, grouped as they are now."""
        if not self._may_be_a_rerun:
            return []
        if same_place := self._by_others[self._alias(work.in_order)]:
            return same_place
        events = sorted(work.events)
        found = [self._by_others[alias] for alias in self._aliases(events)]
        return [each for each in found[0] if each.is_for(events)] if all(found) else []

    def _take_written(self, work: WorkId) -> list[int]:
        """Return the positions of the events that wrote in another batch, and tick those off."""
        positions = []
        for position, event in enumerate(work.events):
            if id := next((id for id, left in self._ahead.items() if event in left), None):
                to_come = list(self._ahead.pop(id))
                to_come.remove(event)
                self._ahead |= {id: tuple(to_come)} if to_come else {}
            elif self._may_be_a_rerun and self._by_others[self._aliases([event])[0]]:
                self._append(work, event, events=[event], whole=False)
            else:
                continue
            positions.append(position)
        return positions

    def _aliases(self, events: Sequence[str]) -> list[str]:
        """Equal events are told apart by how many of them this launch has written for."""
        aliases, earlier = [], Counter[str]()
        for event in events:
            aliases.append(self._alias(f"{event} {self._count(event) + earlier[event]}"))
            earlier[event] += 1
        return aliases

    def _alias(self, name: str) -> str:
        return digest(self._namespace, name)

    def _counter(self, event: str) -> str:
        return digest(self._chain, event)

    def _count(self, event: str) -> int:
        counter = self._counter(event)
        return self._counts.get(counter, self._stored_counts.get(counter, 0))

    def _value(self, name: str) -> Value | None:
        layers = self._written, self._restored, self._seen
        return next(layer[name] for layer in layers if name in layer)

    async def _learn(self, work: WorkId, names: Sequence[str]) -> None:
        """Ask until all is known. One answer can raise a second question, as a count does."""
        while any((asked := self._unknown(work, names)).values()) or not self.is_open:
            await self._ask(**asked)

    def _unknown(self, work: WorkId, names: Sequence[str]) -> dict[str, list[str]]:
        unknown = {
            "names": [n for n in names if n not in self._seen and n not in self._written],
            "ids": [id for id in self._ids_ahead(work) if id not in self._by_id],
        }
        if self._may_be_a_rerun:
            aliases = [self._alias(work.in_order), *self._aliases(work.events)]
            counters = map(self._counter, work.events)
            unknown["aliases"] = [each for each in aliases if each not in self._by_others]
            unknown["counters"] = [each for each in counters if each not in self._stored_counts]
        return unknown

    async def _search(self, prefix: str, limit: int) -> set[str]:
        found = await self._ask(pages=[(prefix, limit)])
        if gone := sum(value is None for value in self._restored.values()):
            found = await self._ask(pages=[(prefix, limit + gone)])
        changed = (name for name in (*self._restored, *self._written) if name.startswith(prefix))
        return {*found.values, *changed}

    async def _ask(self, **asked: Any) -> Found:
        """The first answer also tells what has to be undone."""
        calls, query = self._calls, Query(self._owner, self._chain, **asked)
        asked_at = monotonic()
        found = await calls.make(read_grouped(calls.store, look_up, query))
        async with self._opening:
            if not self.is_open:
                if found.head.tip != self._tip:
                    stored_at = earliest(asked_at, found.age_ms)
                    self._follow(await calls.make(self._rewind(found.head, stored_at)))
                self._head = found.head
        for name in (*query.names, *found.values):
            self._seen.setdefault(name, found.values.get(name))
        for alias in query.aliases:
            self._by_others[alias] = [each for each in found.entries if each.alias == alias]
        self._by_id |= {id: found.by_id.get(id) for id in query.ids}
        self._stored_counts |= found.counts
        return found

    async def _rewind(self, head: Head, stored_at: float) -> Rewind:
        find = partial(find_fork, self._owner, self._chain, head.tip, self._tip)
        fork = await self._calls.store.read(find)
        if fork and fork.undo:
            if stored_at > self._calls.began:
                raise StoreError(_OVERTAKEN, retryable=True)
            self._may_be_replaced = self._worker.may_have_been_replaced(
                head.worker, stored_at, fork
            )
        self._seen |= fork.values if fork else {}
        return rewind(fork, self._chain, self._build)

    def _follow(self, plan: Rewind) -> None:
        self._restored = plan.values
        self._undone = {(entry.parent, entry.work): entry for entry in plan.undo}
        self._counts = dict(entry.counted for entry in plan.undo if entry.counted)
        for entry in plan.redo:
            self._apply(entry._replace(redone=True))
        for entry in plan.stuck:
            self._tip = entry.step, entry.id
            self._ahead |= {entry.id: tuple(entry.events)} if entry.events else {}


def question(name: str, limit: int | None) -> str:
    return f"{limit} {name}"
