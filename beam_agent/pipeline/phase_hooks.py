"""A phase whose `on_enter` has returned is owed its `on_exit`, even after a cancellation."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from threading import Lock

from .._runtime.drains import on_drain
from .._runtime.exits import at_exit, wait_for
from .._runtime.forks import after_fork
from .._runtime.tasks import result_of
from .._runtime.threads import ThreadCall, in_background, invoke, is_async, name_of
from ..guard.spans import Span
from .faults import blame_in, call
from .stages import Context, Function, Phase

_CLOSING_SECONDS = 5.0
"""How long a loop that is closing, or the process's exit, waits for a hook."""


class _SyncHook:
    """One call of a sync hook, which only the first thread to ask for it makes."""

    def __init__(self, hook: Function) -> None:
        self.returned: Future[bool] = Future()
        self.claim = Lock()
        self._hook = hook

    def call(self, context: Context) -> object:
        if not self.claim.acquire(blocking=False):
            return None
        returned = False
        try:
            returned = not isawaitable(result := self._hook(context))
            return result
        finally:
            self.returned.set_result(returned)

    async def in_a_thread(self, context: Context) -> object:
        return await ThreadCall(name_of(self._hook)).make(partial(self.call, context))

    def call_off(self) -> None:
        """Make sure that the call never begins, unless it has."""
        if self.claim.acquire(blocking=False):
            self.returned.set_result(False)


class PhaseHooks:
    """The hooks of one pass through a phase. In a `with` block, await `enter` and then `leave`.

    If its task never gets as far as a sync `on_exit`, that is called without the task.
    """

    def __init__(self, phase: Phase, span: Span, context: Callable[[], Context]) -> None:
        self._phase, self._span, self._context = phase, span, context
        self._loop, self._variables = asyncio.get_running_loop(), copy_context()
        self._entering: _SyncHook | None = None
        hook = phase.on_exit
        self._exiting = None if hook is None or is_async(hook) else _SyncHook(hook)
        self._entered = self._taskless = False

    def __enter__(self) -> "PhaseHooks":
        if self._phase.on_exit is not None:
            _unsettled.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._go_on_without_the_task()

    async def enter(self) -> None:
        """Call `on_enter`. Unlike `call`, this returns whenever the hook has."""
        phase, hook = self._phase, self._phase.on_enter
        try:
            if hook is None:
                pass
            elif is_async(hook) or phase.on_exit is None:
                await invoke(hook, self._context())
            elif isawaitable(result := await self._enter_in_a_thread(hook)):
                await result
        except BaseException as error:
            what = f"on_enter of {phase.name!r}"
            raise blame_in(self._span, error, "hook_failed", what) from None
        self._entered = True

    async def leave(self) -> None:
        if (hook := self._phase.on_exit) is None:
            return
        if not self._span.live:
            # The task's own cancellation may still be on its way, and would hit the hook.
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0)
        if self._exiting:
            hook = partial(self._exit_in_a_thread, self._exiting)
        what = f"on_exit of {self._phase.name!r}"
        await call(self._span, hook, self._context(), "hook_failed", what)

    async def _enter_in_a_thread(self, hook: Function) -> object:
        """The thread goes on after a cancellation, so wait to see whether the hook returns."""
        entering = self._entering = _SyncHook(hook)
        try:
            return await entering.in_a_thread(self._context())
        except asyncio.CancelledError:
            entering.call_off()
            if not await _returns(entering):
                raise
            return None

    async def _exit_in_a_thread(self, exiting: _SyncHook, context: Context) -> None:
        async with asyncio.timeout(None if self._span.live else _CLOSING_SECONDS):
            result = await exiting.in_a_thread(context)
        if isawaitable(result):
            await result

    def _go_on_without_the_task(self) -> None:
        if self not in _unsettled:  # In a forked child, it is the parent's to call.
            return
        self._taskless = True
        if self._entering and not self._entered:
            self._entering.call_off()
            self._entering.returned.add_done_callback(lambda ended: self._settle(ended.result()))
        else:
            self._settle(self._entered)

    def _settle(self, entered: bool) -> None:
        if not (entered and (exiting := self._exiting)):
            _unsettled.discard(self)
            return
        if not exiting.claim.locked():
            in_background(partial(self._variables.copy().run, exiting.call, self._context()))
        exiting.returned.add_done_callback(lambda _: _unsettled.discard(self))


async def _returns(hook: _SyncHook) -> bool:
    with suppress(asyncio.CancelledError):  # A second one, as at the end of `asyncio.run`.
        return await result_of(hook.returned)
    with suppress(TimeoutError):
        return await asyncio.wait_for(result_of(hook.returned), _CLOSING_SECONDS)
    return False


_unsettled: set[PhaseHooks] = set()
"""Those whose `on_exit` is yet to end, and may be owed."""
after_fork(_unsettled.clear)


def _none_cut_short() -> bool:
    return all(each._span.live and not each._taskless for each in list(_unsettled))


def _finish_at_exit() -> None:
    for each in list(_unsettled):
        if not each._loop.is_running():
            each._go_on_without_the_task()
    wait_for(_none_cut_short, _CLOSING_SECONDS)


on_drain(_none_cut_short)
at_exit(_finish_at_exit)
