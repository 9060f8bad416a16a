"""Several sync stages in one trip to a thread, since the trip costs more than a stage does."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from .._runtime.threads import in_thread

Invoke = Callable[[Callable[[Any], Any], Any], Awaitable[Any]]


async def relay(work: Callable[[Invoke], Coroutine[Any, Any, None]]) -> None:
    """Run `work(invoke)` in a thread. It may await nothing but `invoke`, which calls in place."""
    loop = asyncio.get_running_loop()
    on_the_loop: list[Any] = []  # For a lambda that returns a coroutine, say.
    given_up = False

    async def invoke(function: Callable[[Any], Any], argument: Any) -> Any:
        result = copy_context().run(function, argument)
        if not inspect.isawaitable(result):
            return result
        value, error = asyncio.run_coroutine_threadsafe(awaited(result), loop).result()
        if error is not None:
            raise error
        return value

    async def awaited(result: Awaitable[Any]) -> tuple[Any, BaseException | None]:
        on_the_loop.append(asyncio.current_task())
        try:
            if given_up and inspect.iscoroutine(result):
                result.close()  # It must not start now.
            return await result, None
        except BaseException as error:  # As a value, so that SystemExit can't stop the loop.
            return None, error

    def drive() -> None:
        with suppress(StopIteration):
            work(invoke).send(None)

    try:
        await in_thread(drive)
    finally:
        given_up = True
        for task in on_the_loop:
            task.cancel()
