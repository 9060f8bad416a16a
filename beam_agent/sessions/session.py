"""An agent's conversation with one party."""

import asyncio
import builtins
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .._checks import check_count, check_label
from .._runtime.bridge import run_sync
from .._runtime.threads import in_thread
from ..agent.agent import Agent
from ..agent.loop import execute
from ..agent.resume import resumed_state
from ..agent.run import PendingCall, Run
from ..agent.state import RunState
from ..agent.streaming import StreamItem, stream
from ..messages import Message
from .conversation import Conversation
from .keeper import Keeper
from .metrics import SessionMetrics

if TYPE_CHECKING:
    from ..storage import StoreLike
    from .stored import SessionInfo

_Start = Callable[[Conversation], RunState]
_storage_loaded = False


class SessionStateError(ValueError):
    """A goal came while the session was suspended, or answers came while it wasn't."""


class Session:
    """History and metrics across runs. `open` makes one; tasks, threads and loops may share it.

    Runs take turns. Each is saved before it is returned, whether or not it went well; if the save
    fails, the `StoreError` has it as `run`.
    """

    def __init__(self, agent: Agent, id: str, keeper: Keeper) -> None:
        self.agent = agent
        self.id = id
        self._keeper = keeper

    @classmethod
    async def open(cls, agent: Agent, id: str, *, store: "StoreLike | None" = None) -> "Session":
        """Load the session `id`, or begin it. Without a `store`, it lives in this object alone."""
        if not isinstance(agent, Agent):
            raise TypeError(f"a session needs an Agent, not {type(agent).__name__}")
        id = check_label("a session's id", id)
        if store is None:
            return cls(agent, id, Keeper())
        await _load_storage()
        from ..storage import Store, schema
        from .stored import keeper_of

        keeper = keeper_of(Store(store), schema.check_key("a session's id", id))
        await keeper.refresh()
        return cls(agent, id, keeper)

    @classmethod
    def open_sync(cls, agent: Agent, id: str, *, store: "StoreLike | None" = None) -> "Session":
        return run_sync(partial(cls.open, agent, id, store=store))

    @staticmethod
    async def list(
        store: "StoreLike", *, prefix: str = "", after: str = "", limit: int | None = None
    ) -> "builtins.list[SessionInfo]":
        """Describe stored sessions in order of id. The last id of a page is the next's `after`."""
        await _load_storage()
        from ..storage import Store
        from .stored import list_sessions

        if limit is not None:
            check_count("limit", limit)
        return await list_sessions(Store(store), prefix, after, limit)

    @property
    def messages(self) -> builtins.list[Message]:
        """The whole conversation, uncompressed."""
        return self._keeper.conversation.messages()

    @property
    def context(self) -> builtins.list[Message]:
        """What the next run gets as its history."""
        return [*self._keeper.conversation.context]

    @property
    def metrics(self) -> SessionMetrics:
        return SessionMetrics() + self._keeper.conversation.metrics

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """The calls that `resume` has to answer. Empty unless the session is suspended."""
        run = self._keeper.conversation.waiting()
        return run.pending if run else ()

    async def run(self, goal: str, *, deps: Any = None, idempotency_key: str | None = None) -> Run:
        """`Agent.run`, with the conversation so far as its history."""
        return await self._take_turn(partial(self._begin, goal, deps, idempotency_key))

    def run_sync(self, goal: str, **options: Any) -> Run:
        return run_sync(partial(self.run, goal, **options))

    def stream(
        self, goal: str, *, deps: Any = None, idempotency_key: str | None = None
    ) -> AsyncGenerator[StreamItem, None]:
        """`run`, yielding what `Agent.stream` does. The `Run` comes last, once it is saved."""
        return stream(partial(self._take_turn, partial(self._begin, goal, deps, idempotency_key)))

    async def resume(self, answers: Mapping[str, Any], *, deps: Any = None) -> Run:
        """`Agent.resume` for the suspended run. Only one call succeeds, among all processes."""
        return await self._take_turn(partial(self._go_on, answers, deps))

    async def delete(self) -> None:
        """Remove the messages and the metrics. A later run starts afresh."""
        await self._keeper.delete()

    def _begin(self, goal: str, deps: Any, key: str | None, before: Conversation) -> RunState:
        if before.waiting():
            raise SessionStateError("the session is suspended: resume it before giving a new goal")
        return self.agent._begin(goal, [*before.context, *before.loose_ends()], deps, key)

    def _go_on(self, answers: Mapping[str, Any], deps: Any, before: Conversation) -> RunState:
        if (run := before.waiting()) is None:
            raise SessionStateError("the session isn't suspended; it may have been resumed already")
        state = resumed_state(self.agent, run, answers)
        state.deps = deps
        return state

    async def _take_turn(
        self, start: _Start, listener: Callable[[StreamItem], None] | None = None
    ) -> Run:
        limits = self.agent.guardrails
        longest_s = (limits.max_execution_time_ms + limits.timeout_grace_ms) / 1000
        async with self._keeper.turn(longest_s) as before:
            state = start(before)
            state.listener = listener
            if state.answers:
                await self._keeper.mark_resuming()
            closing = before.loose_ends()
            state.folded_away = before.length + len(closing) - len(state.history)
            try:
                run = await execute(state)
            except asyncio.CancelledError:
                # What a cancelled run had done and spent belongs to the session too.
                state.close_calls("cancelled")
                state.pending = ()
                with suppress(Exception):  # The caller is owed its cancellation, not this error.
                    await self._keeper.commit(before, state.to_run(), closing + state.new_messages)
                raise
            await self._keeper.commit(before, run, closing + run.new_messages)
            return run

    def __repr__(self) -> str:
        return f"Session(id={self.id!r}, turns={self._keeper.conversation.turns})"


async def _load_storage() -> None:
    """Import SQLAlchemy in a thread, where the wait stalls no other task."""
    global _storage_loaded
    if not _storage_loaded:
        await in_thread(import_module, ".stored", __package__)
        _storage_loaded = True
