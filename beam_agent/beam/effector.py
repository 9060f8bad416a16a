"""Carrying out intents, so that a finished effect never runs again."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic, monotonic_ns, time
from typing import TYPE_CHECKING, Any

import apache_beam as beam
from apache_beam.pvalue import PCollection

from .. import _json
from .._checks import check_count
from .._runtime.threads import invoke
from .._text import encodable
from ..storage import Store, StoreError, effects
from ..storage.grouping import write_grouped
from ..telemetry import unique_id
from ..tools.signature import explain
from ..tools.tool import Tool, Toolbox, ToolContext, ToolError
from ..usage import NANO
from .flight import OverlappingDoFn
from .keyed.records import ToolIntent, ToolResult
from .worker import Once, Setup

if TYPE_CHECKING:
    from ..storage import StoreLike

_FIRST_POLL_S, _LONGEST_POLL_S = 0.02, 1.0
_running: set[asyncio.Task[ToolResult]] = set()


class Effector:
    """`await effector(intent)` runs the intent's tool, or returns the result of an earlier run.

    The lease is renewed while the tool runs, so `lease_ms` is only how long a dead process's
    intents wait. `timeout_ms` applies to tools without a timeout of their own.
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
        self._tools = Toolbox(tools)
        self._store = Store(store)
        self._lease_ms = lease_ms
        self._timeout_ms = timeout_ms
        self._deps = deps

    async def __call__(self, intent: ToolIntent) -> ToolResult:
        """Whatever the tool does is a result. After a `StoreError`, it is safe to call again."""
        if not isinstance(intent, ToolIntent) or intent.kind != "tool":
            raise ValueError("an effector takes a ToolIntent of the kind 'tool'")
        # Shielded, since an effect that is cut short has to run again.
        task = asyncio.create_task(self._settle(intent))
        _running.add(task)
        task.add_done_callback(_running.discard)
        return await asyncio.shield(task)

    async def _settle(self, intent: ToolIntent) -> ToolResult:
        lease = effects.Lease(intent.intent_id, unique_id(), self._lease_ms, intent.expires_at_ms)
        pause = _FIRST_POLL_S
        while (claimed := await write_grouped(self._store, effects.claim, lease)) is None:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_S)
        if isinstance(claimed, bytes):
            return ToolResult.from_json(claimed)
        renewal = asyncio.create_task(self._keep_renewing(lease))
        try:
            result = await self._perform(intent, attempt=claimed)
            return ToolResult.from_json(await self._record(lease._replace(result=result)))
        finally:
            renewal.cancel()

    async def _keep_renewing(self, lease: effects.Lease) -> None:
        while True:
            await asyncio.sleep(self._lease_ms / 3000)
            with suppress(StoreError):
                await self._store.write(partial(effects.renew, lease), durable=False)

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
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # A crash's text may hold what no model should see.
            return result(error=f"the tool crashed ({type(error).__name__})").to_json().encode()
        try:
            ToolResult.from_json(stored := result(value).to_json().encode())
        except Exception:
            # Still a success, or the agent might ask for the effect again.
            note = f"the tool ran, but its result ({type(value).__name__}) has no JSON form"
            stored = result(note).to_json().encode()
        return stored

    async def _call(self, intent: ToolIntent) -> Any:
        found: Tool | None = self._tools.get(intent.name)
        if found is None:
            raise ToolError(f"the effector has no tool named {intent.name!r}")
        try:
            arguments = found.signature.parse(_json.dumps(intent.arguments))
        except ValueError as error:
            raise ToolError(f"invalid arguments: {explain(error)}") from None
        seconds = self._timeout_ms / 1000 if found.timeout_s is None else found.timeout_s
        if name := found.signature.context_parameter:
            deadline = monotonic_ns() + seconds * NANO
            arguments[name] = ToolContext(self._deps, intent.intent_id, deadline)
        try:
            async with asyncio.timeout(seconds) as timeout:
                return await invoke(found.function, **arguments)
        except TimeoutError:
            if timeout.expired():
                raise ToolError(f"timed out after {seconds:g} s, and may yet take effect") from None
            raise


class RunEffector(beam.PTransform[Any, Any]):
    """Turns `ToolIntent`s into `(key, ToolResult)`, which is what `RunAgent` takes.

    Approvals and escalations are for people, and are passed over.
    """

    def __init__(self, effector: Effector, concurrency: int = 256, *, setup: Setup | None = None):
        super().__init__()
        if not isinstance(effector, Effector):
            raise TypeError(f"effector must be an Effector, not {type(effector).__name__}")
        self._dofn = _EffectorDoFn(effector, concurrency, Once("setup", setup))

    def expand(self, intents: PCollection[Any]) -> Any:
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
