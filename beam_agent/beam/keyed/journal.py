"""A key's long-term memory during one bundle, in which each event writes once.

Each activation that uses it adds an entry to the bundle's `Branch` of the key's journal. What was
rolled back is undone, but two kinds of entry can't be: one that another job has built on, and one
of an earlier launch under the user's `job_id`. Their events are recognised when they come again,
and write nothing more.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...guard.limits import digest
from ...storage.longterm import EMPTY, Entry, last_entry
from ...storage.schema import check_key
from ..faults import JobFault
from .branch import Branch
from .calls import StoreCalls
from .config import AgentConfig
from .keys import key_to_text
from .launches import Build
from .records import AlreadyWritten
from .rewinding import DRAIN
from .settling import Claim
from .state import KeyState

Rows = Mapping[str, str]
"""JSON text by name."""


class WorkId(NamedTuple):
    """Digests of an activation's input with all that came before it, and of each event alone."""

    in_order: str
    events: Sequence[str]


class Journal:
    """Once it is saved, it has a `claim` if its entries are waiting to stand."""

    claim: Claim | None = None

    def __init__(
        self, calls: StoreCalls, config: AgentConfig, key: object, state: KeyState, build: Build
    ) -> None:
        self._namespace = config.longterm_namespace
        owner = f"{json.dumps(self._namespace)} {key_to_text(key)}"
        chain = digest(state.place, self._namespace, state.launch_id, build.step)
        self._branch = Branch(calls, owner, chain, state, build)
        self._build, self._has_job_id = build, config.job_id is not None
        # A timer that is handed over brings no job id, so the chain depends on whether it or an
        # event came first. After a rollback, the other chain's entries are like another launch's.
        self._may_be_a_rerun = self._has_job_id or build.has_handover
        self._caught_up = state.caught_up or not build.is_stream
        self._by_others: dict[str, list[Entry]] = {}
        self._gaps = 0
        self._drained = False

    @property
    def may_repeat(self) -> bool:
        """Whether a release with no journal may have done this work, before a rerun or update."""
        return self._has_job_id or not self._caught_up

    def record_in(self, state: KeyState) -> None:
        state.ahead, state.caught_up = self._branch.ahead, self._caught_up
        if self._branch.tip != EMPTY:
            state.tips = {**state.tips, self._branch.chain: self._branch.tip}
        if last_entry(self._branch.tip) != EMPTY:
            state.awaits_drain = self._build.has_savepoints and not self._drained

    def note_input(self) -> None:
        """Count an activation that begins, or an error. It is a gap unless it adds an entry."""
        self._gaps += 1

    def note_drain(self) -> None:
        """A drain clears the key's state, which would later pass for a rollback of all it did."""
        self._drained = True

    def check_owner(self) -> None:
        check_key("the key, with its longterm_namespace,", self._branch.owner)

    async def read(self, work: WorkId, name: str, limit: int | None) -> Rows:
        """Return one name, or with a `limit`, at least that many of those that start with it.

        Work that is done again reads what it did before.
        """
        if limit is None:
            names = {name}
            await self._learn(work, [name])
        else:
            names = await self._branch.search(name, limit)
            await self._learn(work, [])
        own = self._branch.earlier_attempt(work.in_order) or self._done_ahead(work)
        for earlier in filter(None, (own, *self._done_by_others(work))):
            if question(name, limit) in earlier.reads:
                return earlier.reads[question(name, limit)]
        return {each: value.text for each in names if (value := self._branch.value(each))}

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
            del self._branch.ahead[ahead.id]
            return
        others = self._done_by_others(work)
        self._caught_up |= bool(reads) and not (others or replayed)
        if not others and (written := self._take_written(work)):
            raise AlreadyWritten(written)
        self._gaps -= 1
        made = {name for other in others for name in other.writes}
        new = {name: text for name, text in writes.items() if name not in made}
        if not writes and not any(other.events for other in others):
            self._append(work, reads=reads)
            return
        first, *rest = events = sorted(work.events)
        self._append(work, first, reads=reads, writes=new, events=events)
        for event in rest if self._may_be_a_rerun else ():
            self._append(work, event)

    async def save(self) -> None:
        if not self._branch.is_open:
            await self._ask()
        if self._drained and self._branch.tip != EMPTY:
            self._append(WorkId(DRAIN, ()))
        self.claim = await self._branch.save(has_gaps=self._gaps > 0)

    def _append(self, work: WorkId, event: str | None = None, **content: Any) -> None:
        """Add an entry that a rerun will know by `event`, or else by its place in the order."""
        alias, counted = self._alias(work.in_order), None
        if event and self._may_be_a_rerun:
            [alias], counter = self._aliases([event]), self._counter(event)
            counted = counter, self._count(event)
        self._branch.append(work.in_order, alias, counted=counted, **content)

    def _done_ahead(self, work: WorkId) -> Entry | None:
        """Return the entry for these very events that was rolled back, but couldn't be undone."""
        entries = (self._branch.by_id[id] for id in self._ids_ahead(work))
        return next((entry for entry in entries if entry and entry.is_for(work.events)), None)

    def _ids_ahead(self, work: WorkId) -> list[str]:
        events = tuple(sorted(work.events))
        return [id for id, to_come in self._branch.ahead.items() if to_come == events]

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
        positions, ahead = [], self._branch.ahead
        for position, event in enumerate(work.events):
            if id := next((id for id, left in ahead.items() if event in left), None):
                to_come = list(ahead.pop(id))
                to_come.remove(event)
                ahead |= {id: tuple(to_come)} if to_come else {}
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
        return digest(self._branch.chain, event)

    def _count(self, event: str) -> int:
        return self._branch.count(self._counter(event)) or 0

    async def _learn(self, work: WorkId, names: Sequence[str]) -> None:
        """Ask until all is known. One answer can raise a second question, as a count does."""
        while any((asked := self._unknown(work, names)).values()) or not self._branch.is_open:
            await self._ask(**asked)

    def _unknown(self, work: WorkId, names: Sequence[str]) -> dict[str, list[str]]:
        unknown = {
            "names": [name for name in names if not self._branch.knows(name)],
            "ids": [id for id in self._ids_ahead(work) if id not in self._branch.by_id],
        }
        if self._may_be_a_rerun:
            aliases = [self._alias(work.in_order), *self._aliases(work.events)]
            counters = map(self._counter, work.events)
            unknown["aliases"] = [each for each in aliases if each not in self._by_others]
            unknown["counters"] = [each for each in counters if self._branch.count(each) is None]
        return unknown

    async def _ask(self, aliases: Sequence[str] = (), **more: Any) -> None:
        found = await self._branch.ask(aliases=aliases, **more)
        for alias in aliases:
            self._by_others[alias] = [each for each in found.entries if each.alias == alias]


def question(name: str, limit: int | None) -> str:
    return f"{limit} {name}"
