"""Keeping a conversation in a store, where a lease makes processes take turns."""

import asyncio
import random
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from threading import RLock
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from .._runtime import chores, notices
from .._runtime.drains import on_drain
from .._runtime.exits import at_exit
from .._runtime.forks import after_fork
from .._runtime.tasks import result_of
from ..agent.run import Run
from ..messages import Message
from ..storage import Store, StoreError, sessions
from ..storage.leases import Renewer, renewer
from ..storage.shutdown import outliving_uvicorn
from .conversation import Conversation
from .journal import Journal
from .records import catch_up, encode

LEASE_SECONDS = 10.0
"""How long a dead process keeps others from its session. A live one renews in good time."""

_log = notices.divert("beam_agent.sessions")
_T = TypeVar("_T")
_E = TypeVar("_E", bound=BaseException)
_in_use: "WeakValueDictionary[tuple[Store, str], StoredJournal]" = WeakValueDictionary()


@lru_cache(maxsize=128)
def journal_of(store: Store, id: str) -> "StoredJournal":
    """Return the session's one journal. Recent ones are kept, so reopening reads only new turns."""
    return _in_use.setdefault((store, id), StoredJournal(store, id))


@dataclass(slots=True, eq=False)
class _Turn:
    lease: sessions.Lease
    task: "asyncio.Task[object]"
    earlier_cancellations: int
    began: float = field(default_factory=monotonic)
    saved: tuple[Run, Conversation] | None = None
    last_write: "Future[None] | None" = None
    """The save or else the release. Either frees the lease, and outlasts the task and its loop."""


class StoredJournal(Journal):
    def __init__(self, store: Store, id: str) -> None:
        super().__init__()
        self._store = store
        self._id = id
        # Leases that may still be held, after a write that failed. The next one frees them first.
        self._unreleased: deque[sessions.Lease] = deque(maxlen=16)

    @property
    def _renewer(self) -> Renewer:
        return renewer(self._store, sessions.heads)

    async def refresh(self) -> None:
        if any(lease.marking for lease in list(self._unreleased)):
            # A resume failed before it began. Releasing its lease shows the session as suspended.
            await self._when_free(lambda _: True, self._store.write)
        known = self.conversation

        def read(connection: Connection) -> Conversation:
            return catch_up(connection, known, sessions.head(connection, self._id))

        found = await self._store.read(read, create=True)
        if self.conversation is known:
            self.conversation = found

    @asynccontextmanager
    async def turn(self, longest_s: Callable[[Conversation], float]) -> AsyncIterator[Conversation]:
        async with self._admit() as lease:
            renewing = self._renewer.during_block(self._id, lease.holder, lease.lease_ms)
            with outliving_uvicorn(), renewing as renew_for:
                turn = await self._begin(lease, lambda found: renew_for(longest_s(found)))
                try:
                    renew_for(longest_s(self.conversation))  # The run's clock starts only now.
                    yield self.conversation
                except BaseException as error:
                    self._end(turn)
                    if isinstance(error, Exception | asyncio.CancelledError):
                        with suppress(StoreError):
                            await self._await_last_write(turn)
                    raise
                self.commit_unfinished = None
                self._end(turn)
                await self._await_last_write(turn)

    async def mark_resuming(self) -> None:
        lease = _open[self].lease
        lease.marking = True
        await self._store.write(lease.mark_resuming)
        lease.marking = False
        await super().mark_resuming()

    def commit(self, before: Conversation, run: Run, added: list[Message]) -> None:
        turn, after, self.commit_unfinished = _open[self], before.after(run, added), None
        try:
            write = partial(turn.lease.commit, *encode(after, before.turns))
        except StoreError as error:
            error.run = run
            raise
        turn.saved, turn.last_write = (run, after), self._store.save_soon(write)
        lease = turn.lease
        self._renewer.until_done(self._id, lease.holder, lease.lease_ms, turn.last_write)
        turn.last_write.add_done_callback(partial(self._after_save, lease))

    def _after_save(self, lease: sessions.Lease, save: "Future[None]") -> None:
        if error := save.exception():
            self._release(lease)
            # Its caller may have gone.
            _log.error("The save of a session's turn failed: %s", _explained(error))

    async def edit(self, change: Callable[[Conversation], Conversation], *, removes: bool) -> None:
        def write(connection: Connection) -> Conversation | None:
            if (head := lease.take(connection)) is None:
                return None
            before = catch_up(connection, self.conversation, head)
            after = change(before)
            lease.commit(*encode(after, before.turns), connection)
            return replace(after, epoch=sessions.head(connection, self._id).epoch)

        async with self._admit() as lease:
            transact = self._store.retract if removes else self._store.write
            try:
                self.conversation = await self._when_free(write, transact)
            except StoreError as error:
                raise _explained(error) from None

    async def delete(self) -> None:
        async with self._admit() as lease:
            await self._when_free(lease.delete, self._store.erase)
            self.conversation = Conversation()

    @asynccontextmanager
    async def _admit(self) -> AsyncIterator[sessions.Lease]:
        asked = monotonic()
        async with self.turns.held():
            self._end_if_stranded()
            self._store.check_queued(since=asked)
            yield sessions.Lease(self._id, LEASE_SECONDS)

    async def _when_free(
        self, work: Callable[[Connection], _T | None], write: Callable[..., Awaitable[_T | None]]
    ) -> _T:
        """Repeat `work` until it has a result, which it lacks while another holds the lease."""

        def attempt(stale: list[sessions.Lease], connection: Connection) -> _T | None:
            for lease in stale:
                lease.release(connection)
            return work(connection)

        pause = 0.002
        while not (result := await write(partial(attempt, stale := list(self._unreleased)))):
            await asyncio.sleep(random.uniform(0, pause := min(2 * pause, 0.1)))
        for lease in stale:
            self._forget(lease)
        return result

    async def _begin(self, lease: sessions.Lease, taken: Callable[[Conversation], None]) -> _Turn:
        """`taken` is called in the store's thread, since a busy loop may be slow to hear."""

        def take(connection: Connection) -> Conversation | None:
            if (head := lease.take(connection)) is None:
                return None
            taken(found := catch_up(connection, self.conversation, head))
            return found

        try:  # If a server's crash undid the lease, the turn couldn't be saved.
            write = partial(self._store.write, durable=self._store.is_server, undo=lease.release)
            self.conversation = await self._when_free(take, write)
        except StoreError:
            self._unreleased.append(lease)
            raise
        task = asyncio.current_task()
        assert task is not None
        turn = _open[self] = _Turn(lease, task, task.cancelling())
        chores.add(self._end_if_stranded)
        return turn

    def _end(self, turn: _Turn) -> None:
        """Start the turn's last write, once, from any thread."""
        with _ending:
            if _open.get(self) is not turn:
                return
            try:
                self._cut_short()
                turn.last_write = turn.last_write or self._release(turn.lease)
            finally:
                chores.remove(self._end_if_stranded)
                del _open[self]

    def _end_if_stranded(self, exiting: bool = False) -> None:
        """End a turn whose task will never run again."""
        if turn := _open.get(self):
            loop = turn.task.get_loop()
            if loop.is_closed() or (exiting and not loop.is_running()):
                self._end(turn)
                self.turns.pass_over_closed()

    async def _await_last_write(self, turn: _Turn) -> None:
        if turn.last_write is None:
            return
        if turn.saved is None:
            with suppress(StoreError):
                self._store.check_queued(since=turn.began)  # One timeout is enough for a turn.
                await result_of(turn.last_write)
            return
        run, after = turn.saved
        try:
            await result_of(turn.last_write)
        except StoreError as error:
            failure = _explained(error)
            failure.run = run
            raise failure from None
        self.conversation = after

    def _release(self, lease: sessions.Lease) -> "Future[None]":
        self._unreleased.append(lease)
        job = self._store.write_soon(lease.release, durable=False)
        job.add_done_callback(lambda _: None if job.exception() else self._forget(lease))
        return job

    def _forget(self, lease: sessions.Lease) -> None:
        with suppress(ValueError, IndexError):  # Another thread was first.
            self._unreleased.remove(lease)


def _explained(error: _E) -> _E | StoreError:
    """A change that the server never confirmed mustn't be retried, or it may be made twice."""
    if isinstance(error, StoreError) and error.unconfirmed:
        told = StoreError(f"{error}. The change may be stored: open the session again to see")
        told.unconfirmed = True
        return told
    return error


_open: dict[StoredJournal, _Turn] = {}
_ending = RLock()


def _no_save_is_to_come() -> bool:
    """Say whether every turn that was cancelled, or has lost its loop, has queued its save."""
    return not any(
        turn.task.cancelling() > turn.earlier_cancellations or turn.task.get_loop().is_closed()
        for turn in list(_open.values())
    )


def _end_stranded_turns() -> None:
    for journal in list(_open):
        journal._end_if_stranded(exiting=True)


on_drain(_no_save_is_to_come)
at_exit(_end_stranded_turns)


@after_fork
def _leave_the_turns_to_the_parent() -> None:
    global _ending
    _ending = RLock()
    _open.clear()
