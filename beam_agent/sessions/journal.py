"""Keeping a conversation in memory, and having its runs take turns."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from weakref import WeakSet

from .._runtime.forks import after_fork
from .._runtime.tasks import wake
from ..agent.run import Run
from ..messages import Message
from .conversation import Conversation


class Turnstile:
    """A first-come, first-served lock for tasks, whichever threads and loops they are on."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._queue: deque[asyncio.Future[None]] = deque()

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[None]:
        ticket = asyncio.get_running_loop().create_future()
        with self._lock:
            self.pass_over_closed()
            self._queue.append(ticket)
            must_wait = len(self._queue) > 1
        try:
            if must_wait:
                await ticket
            yield
        finally:
            self._leave(ticket)

    def pass_over_closed(self) -> None:
        """Let the next task in, if the one inside will never leave, since its loop has closed."""
        with self._lock:
            if self._queue and self._queue[0].get_loop().is_closed():
                self._leave(self._queue[0])

    def _leave(self, ticket: "asyncio.Future[None]") -> None:
        with self._lock, suppress(ValueError):  # Its loop closed, so it was passed over.
            was_first = self._queue.index(ticket) == 0
            self._queue.remove(ticket)
            while was_first and self._queue and not wake(self._queue[0]):
                self._queue.popleft()


class Journal:
    """Holds a conversation, which only `commit` changes, and only inside a `turn`."""

    commit_unfinished: Callable[[], object] | None = None
    """Set during a turn. It commits what the run has done, if the turn can't get that far."""

    def __init__(self) -> None:
        self.conversation = Conversation()
        self.turnstile = Turnstile()
        _journals.add(self)

    @asynccontextmanager
    async def turn(self, longest_s: float) -> AsyncIterator[Conversation]:
        """Wait for the turn, which its holder needs for `longest_s` at most."""
        async with self.turnstile.admit():
            try:
                yield self.conversation
            except asyncio.CancelledError:
                self._cut_short()
                raise
            finally:
                self.commit_unfinished = None

    def _cut_short(self) -> None:
        commit, self.commit_unfinished = self.commit_unfinished, None
        if commit:
            with suppress(Exception):  # The caller is owed its cancellation, not this error.
                commit()

    async def mark_resuming(self) -> None:
        """Make sure that nobody resumes the suspended run again, whatever becomes of this turn."""
        self.conversation = replace(self.conversation, resuming=True)

    def commit(self, before: Conversation, run: Run, added: list[Message]) -> None:
        """End the turn with this run. Leaving the turn waits until it is saved."""
        self.conversation = before.after(run, added)

    async def delete(self) -> None:
        async with self.turnstile.admit():
            self.conversation = Conversation()


_journals: "WeakSet[Journal]" = WeakSet()


@after_fork
def _forget_the_parents_turns() -> None:
    for journal in _journals:
        journal.turnstile = Turnstile()
