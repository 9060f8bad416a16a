"""Carrying out intents, so that a finished effect never runs again."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from operator import attrgetter
from time import monotonic, time
from typing import TYPE_CHECKING, Any

import apache_beam as beam
from apache_beam.pvalue import PCollection

from .. import _json
from .._checks import check_count
from .._runtime.tasks import cancels_this_task, spawn
from .._text import encodable
from ..events import ErrorType
from ..guard.failures import Failure
from ..guard.limits import Guardrails
from ..guard.scope import Scope
from ..guard.spans import current
from ..messages import ToolCall
from ..storage import Store, StoreError, effects
from ..storage.grouping import write_grouped
from ..storage.leases import renewer
from ..telemetry import unique_id
from ..tools.errors import CallError
from ..tools.executor import Executor
from ..tools.tool import Tool, Toolbox, ToolError
from .keyed.records import ToolIntent, ToolResult
from .overlap import OverlappingDoFn
from .uploads import refuse_secrets
from .worker import Once, Setup

if TYPE_CHECKING:
    from ..storage import StoreLike

_FIRST_POLL_S, _LONGEST_POLL_S = 0.02, 1.0
_running: set[asyncio.Task[ToolResult]] = set()


class Effector:
    """Carries out keyed agents' side effects, and gives a duplicate intent the first result.

    `await effector(intent)` returns a `ToolResult`. If a process dies while a tool runs, the tool
    runs again, so have it pass on `context.idempotency_key`.

    Args:
        tools: The functions that intents may name.
        store: An SQLite path or a PostgreSQL URL, shared by all effectors.
        lease_ms: How long a dead process's intents wait. A live one renews its leases.
        timeout_ms: The limit for tools without a `timeout_s` of their own.
        deps: Becomes the tools' `context.deps`.
    """

    def __init__(
        self,
        tools: Sequence[Callable[..., Any]],
        *,
        store: "StoreLike",
        lease_ms: int = 30_000,
        timeout_ms: int = 300_000,
        deps: Any = None,
    ) -> None:
        check_count("lease_ms", lease_ms, minimum=1)
        check_count("timeout_ms", timeout_ms)
        self._tools = Toolbox(_ungated(each, timeout_ms) for each in Toolbox(tools).values())
        self._store = Store(store)
        self._lease_ms = lease_ms
        # Each tool has its own timeout, which has to be the one that ends a call.
        longest_s = max((each.timeout_s or 0 for each in self._tools.values()), default=0)
        self._limits = Guardrails(max_execution_time_ms=round(longest_s * 1000) + 1000)
        self._deps = deps

    async def __call__(self, intent: ToolIntent) -> ToolResult:
        """Whatever the tool does is a result. After a `StoreError`, it is safe to call again."""
        if not isinstance(intent, ToolIntent) or intent.kind != "tool":
            raise ValueError("an effector takes a ToolIntent of the kind 'tool'")
        # Shielded, and no part of the caller's run, since an effect cut short has to run again.
        (context := copy_context()).run(current.set, None)
        task = spawn(self._carry_out(intent), context)
        _running.add(task)
        task.add_done_callback(_running.discard)
        return await asyncio.shield(task)

    async def _carry_out(self, intent: ToolIntent) -> ToolResult:
        lease = effects.Lease(intent.intent_id, unique_id(), self._lease_ms, intent.expires_at_ms)
        longest_s = (self._limits.max_execution_time_ms + self._lease_ms) / 1000
        pause, leases = _FIRST_POLL_S, renewer(self._store, effects.effects)
        with leases.during_block(lease.id, lease.holder, self._lease_ms) as renew_for:
            while True:
                renew_for(longest_s)  # The loop may be slow to hear that the claim has succeeded.
                if (claimed := await write_grouped(self._store, effects.claim, lease)) is not None:
                    break
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_POLL_S)
            if isinstance(claimed, bytes):
                return ToolResult.from_json(claimed)
            renew_for(longest_s)
            result = await self._perform(intent, attempt=claimed)
            return ToolResult.from_json(await self._record(lease._replace(result=result)))

    async def _record(self, lease: effects.Lease) -> bytes:
        """The effect has happened, so ride out the store's trouble for as long as a lease lasts."""
        deadline = monotonic() + self._lease_ms / 1000
        while monotonic() < deadline:
            with suppress(StoreError):
                return await write_grouped(self._store, effects.finish, lease)
            await asyncio.sleep(_LONGEST_POLL_S / 4)
        return await write_grouped(self._store, effects.finish, lease)

    async def _perform(self, intent: ToolIntent, attempt: int) -> bytes:
        result = partial(ToolResult, intent.intent_id, key=intent.key)
        try:
            if time() * 1000 >= intent.expires_at_ms:
                ran = "before it ran" if attempt == 1 else "after an attempt that may have run"
                raise ToolError(f"the intent expired {ran}")
            value = await self._call(intent)
        except ToolError as error:
            return result(error=encodable(str(error))).to_json().encode()
        except BaseException as error:
            if cancels_this_task(error):
                raise
            crash = (isinstance(error, Failure) and error.exception) or error
            # A crash's text may hold what no model should see.
            return result(error=f"the tool crashed ({type(crash).__name__})").to_json().encode()
        try:
            ToolResult.from_json(stored := result(value).to_json().encode())
        except Exception:
            # Still a success, or the agent might ask for the effect again.
            note = f"the tool ran, but its result ({type(value).__name__}) has no JSON form"
            stored = result(note).to_json().encode()
        return stored

    async def _call(self, intent: ToolIntent) -> Any:
        if intent.name not in self._tools:
            raise ToolError(f"the effector has no tool named {intent.name!r}")
        call = ToolCall(intent.intent_id, intent.name, _json.dumps(intent.arguments).decode())
        scope = Scope("effector", self._limits, labels=intent.labels)
        executor = Executor(scope, self._tools, attrgetter("id"), self._deps)
        outcome: Any = None

        async def work() -> None:
            nonlocal outcome
            try:
                outcome = await executor.run(call)
            except ToolError as error:
                outcome = error

        if failure := await scope.guard(work):
            scope.close("failed", failure.error_type)
            raise failure
        if not isinstance(outcome, ToolError):
            scope.close("finished")
            return outcome
        scope.close("failed", ErrorType.EXECUTION_FAILED)
        if isinstance(outcome, CallError) and outcome.error_type == "timeout":
            seconds = self._tools[call.name].timeout_s
            raise ToolError(f"timed out after {seconds:g} s, and may yet take effect")
        raise outcome


def _ungated(tool: Tool, timeout_ms: int) -> Tool:
    """A tool's intent is only ever emitted once any approval for it has been given."""
    timeout_s = timeout_ms / 1000 if tool.timeout_s is None else tool.timeout_s
    return replace(tool, needs_approval=False, side_effect=False, timeout_s=timeout_s)


class RunEffector(beam.PTransform[Any, Any]):
    """Turns `ToolIntent`s into `(key, ToolResult)`, which is what `RunAgent` takes.

    Approvals and escalations are for people, and are skipped. Up to `concurrency` intents are in
    flight in each copy of the DoFn. `setup` is called once in each worker process.
    """

    def __init__(self, effector: Effector, concurrency: int = 256, *, setup: Setup | None = None):
        super().__init__()
        if not isinstance(effector, Effector):
            raise TypeError(f"effector must be an Effector, not {type(effector).__name__}")
        self._dofn = _EffectorDoFn(effector, concurrency, Once("setup", setup))

    def expand(self, intents: PCollection[Any]) -> Any:
        refuse_secrets(intents.pipeline, self._dofn)
        tools = intents | beam.Filter(lambda intent: intent.kind == "tool")
        # Fused with `RunAgent`, this would carry out the intents of a bundle that then rolls back.
        return tools | beam.Reshuffle() | beam.ParDo(self._dofn)


class _EffectorDoFn(OverlappingDoFn):
    def __init__(self, effector: Effector, concurrency: int, setup: Once) -> None:
        super().__init__(concurrency)
        self._effector = effector
        self._setup = setup

    def setup(self) -> None:
        self._setup()

    def work(self, intent: ToolIntent) -> Any:
        return partial(self._effector, intent)

    def output(self, intent: ToolIntent, result: ToolResult) -> tuple[Any, ToolResult]:
        return intent.key, result
