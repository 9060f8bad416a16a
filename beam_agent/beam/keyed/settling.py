"""Moving the store from one branch of a key's journal to another.

A worker that the runner has replaced looks just like a retry, and only the runner knows which of
them it will commit. So a bundle never takes an entry back. It stores its own as a branch that
doesn't stand yet, and emits a `Claim`. The runner delivers only the claims of committed bundles,
and those are settled. Each committed tip descends from the one before, and so claims can come late,
twice and in any order.
"""

import asyncio
import json
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from ...storage import Store, StoreError
from ...storage.grouping import write_grouped
from ...storage.longterm import Commit, Entry, Fork, Tip, Verdict, commit, find_fork
from .launches import Build
from .rewinding import Conflict, check_fork, rewind

FORMAT_VERSION = 1
FORK = "fork"
"""The `work` of an entry that may stand only when it has been claimed."""

_PATIENCE_IN_TIMEOUTS = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 1.0


class Claim(NamedTuple):
    """Says that a key's Beam state has `tip` as the last entry of `chain`."""

    owner: str
    chain: str
    tip: Tip

    def to_bytes(self) -> bytes:
        return bytes([FORMAT_VERSION]) + json.dumps(self).encode()

    @staticmethod
    def from_bytes(stored: bytes) -> "Claim":
        if stored[0] != FORMAT_VERSION:
            raise ValueError(f"a claim has format version {stored[0]}, of a later release")
        owner, chain, (step, id) = json.loads(stored[1:])
        return Claim(owner, chain, (step, id))


def overtaken() -> StoreError:
    message = "another worker changed a key's long-term memory while this bundle used it"
    return StoreError(message, retryable=True)


async def commit_in_turn(store: Store, change: Commit) -> bool:
    """Say whether it was applied. Another job's waiting branch goes first, if claimed soon."""
    patience_s = _PATIENCE_IN_TIMEOUTS * store.timeout_s
    change = change._replace(patience_ms=round(patience_s * 1000))
    # A branch that keeps growing keeps its turn, so waiting needs a limit of its own.
    deadline, pause_s = monotonic() + 2 * patience_s, _FIRST_PAUSE_S
    while (verdict := await write_grouped(store, commit, change)) is Verdict.TOO_SOON:
        if monotonic() > deadline:
            message = "another job's long-term writes to a key keep waiting for its step `Settle`"
            raise StoreError(message, retryable=True)
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
    return verdict is Verdict.APPLIED


async def propose(store: Store, claim: Claim, entries: Sequence[Entry], build: Build) -> bool:
    """Store a bundle's `entries`, which end at the claim's tip. Say whether they now stand."""
    new = {entry.id for entry in entries}
    while (fork := await _find(store, claim, entries, build)).redo:
        try:
            change = _switch(fork, claim, build)
        except Conflict:
            raise overtaken() from None
        if waits := bool(fork.undo) or any(entry.work == FORK for entry in fork.redo):
            change = _put_aside(fork, claim, [entry for entry in fork.redo if entry.id in new])
        if await commit_in_turn(store, change):
            return not waits
    return True


async def settle(store: Store, claim: Claim, build: Build) -> None:
    """Make a committed claim's tip stand, unless it does already."""
    while (fork := await _find(store, claim, (), build)).redo:
        if await write_grouped(store, commit, _switch(fork, claim, build)) is Verdict.APPLIED:
            return


async def _find(store: Store, claim: Claim, unstored: Sequence[Entry], build: Build) -> Fork:
    fork = await store.read(partial(find_fork, *claim, unstored))
    return fork if fork and not fork.redo else check_fork(fork, build)


def _put_aside(fork: Fork, claim: Claim, entries: Sequence[Entry]) -> Commit:
    """Change no value, but check that none which the claim will change has changed."""
    return Commit(
        claim.owner,
        claim.chain,
        seen_tip=fork.stored,
        tip=fork.stored,
        seen=fork.values,
        restored=fork.values,
        undone=entries,
        waiting=claim.tip[1],
    )


def _switch(fork: Fork, claim: Claim, build: Build) -> Commit:
    plan = rewind(fork, claim.chain, claim.tip)
    return Commit(
        claim.owner,
        claim.chain,
        seen_tip=fork.stored,
        tip=plan.tip,
        lasting=build.is_stream,
        seen=fork.values,
        restored=plan.restored,
        entries=[entry._replace(built_ms=build.at_ms) for entry in plan.redo],
        unapplied=[entry._replace(built_ms=build.at_ms) for entry in plan.covered + plan.ahead],
        undone=[entry._replace(redone=True) for entry in plan.undo],
        counts=plan.counts(),
    )
