"""A phase whose `on_enter` has returned is owed its `on_exit`, even after a cancellation."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from inspect import isawaitable

from .._runtime.drains import on_drain
from .._runtime.exits import at_exit, wait_for
from .._runtime.forks import after_fork
from .._runtime.threads import ThreadCall, in_background, invoke, is_async, name_of
from ..guard.spans import Span
from .faults import blame_in, call
from .stages import Context, Function, Phase

_CLOSING_SECONDS = 5.0
"""How long a loop that is closing, or the process's exit, waits for a hook."""

_owing: dict[object, Span] = {}
"""Each `on_exit` that is yet to end, with the span of its pipeline."""
after_fork(_owing.clear)


def _none_cut_short() -> bool:
    return all(span.live for span in list(_owing.values()))


on_drain(_none_cut_short)
at_exit(lambda: wait_for(_none_cut_short, _CLOSING_SECONDS))


@contextmanager
def owing_exit(phase: Phase, span: Span) -> Iterator[None]:
    """If the pipeline is cut short in this block, have `drain` and the exit wait for its end."""
    if phase.on_exit is not None:
        _owing[span] = span
    try:
        yield
    finally:
        _owing.pop(span, None)


async def enter(phase: Phase, span: Span, context: Context) -> None:
    """Call `on_enter`. Unlike `call`, this returns whenever the hook has."""
    if (hook := phase.on_enter) is None:
        return
    try:
        if is_async(hook) or phase.on_exit is None:
            await invoke(hook, context)
        elif isawaitable(result := await _enter_in_a_thread(hook, context)):
            await result
    except BaseException as error:
        raise blame_in(span, error, "hook_failed", f"on_enter of {phase.name!r}") from None


async def leave(phase: Phase, span: Span, context: Context) -> None:
    if (hook := phase.on_exit) is None:
        return
    if not span.live:
        # The task's own cancellation may still be on its way, and would hit the hook.
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)
    if not is_async(hook):
        hook = partial(_exit_in_a_thread, hook, span)
    await call(span, hook, context, "hook_failed", f"on_exit of {phase.name!r}")


async def _enter_in_a_thread(hook: Function, context: Context) -> object:
    """The thread goes on after a cancellation, so wait to see whether the hook returns."""
    thread = ThreadCall(name_of(hook))
    try:
        return await thread.make(partial(hook, context))
    except asyncio.CancelledError:
        if not await _returns(thread):
            raise
        return None


async def _returns(thread: ThreadCall) -> bool:
    with suppress(asyncio.CancelledError):  # A second one, as at the end of `asyncio.run`.
        return await thread.returns_after_all()
    with suppress(TimeoutError):
        return await asyncio.wait_for(thread.returns_after_all(), _CLOSING_SECONDS)
    return False


async def _exit_in_a_thread(hook: Function, span: Span, context: Context) -> None:
    """Call the hook exactly once, even if nobody stays to wait for it."""

    def work() -> object:
        try:
            return hook(context)
        finally:
            _owing.pop(thread, None)

    thread = ThreadCall(name_of(hook), owed=True)
    _owing[thread] = span
    try:
        async with asyncio.timeout(None if span.live else _CLOSING_SECONDS):
            result = await thread.make(work)
    finally:
        if not thread.sent:
            in_background(partial(copy_context().run, work))
    if isawaitable(result):
        await result
