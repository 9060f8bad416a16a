"""Group commit: writes that arrive while one is under way share the next transaction."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from sqlalchemy import Connection

from .store import Store

_Item = TypeVar("_Item")
_T = TypeVar("_T")
_Waiting = list[tuple[Any, asyncio.Future[Any]]]

_MAX_GROUP = 500
_groups: dict[object, tuple[_Waiting, asyncio.Task[None]]] = {}


async def write_grouped(
    store: Store, work: Callable[[Sequence[_Item], Connection], Sequence[_T]], item: _Item
) -> _T:
    """Return `work`'s result for `item`. It is given many items, and returns a result for each."""
    loop = asyncio.get_running_loop()
    key = loop, store, work
    if key not in _groups:
        waiting: _Waiting = []
        _groups[key] = waiting, loop.create_task(_drain(waiting, store, work, key))
    future: asyncio.Future[_T] = loop.create_future()
    _groups[key][0].append((item, future))
    return await future


async def _drain(waiting: _Waiting, store: Store, work: Callable[..., Any], key: object) -> None:
    try:
        while group := waiting[:_MAX_GROUP]:
            del waiting[:_MAX_GROUP]
            try:
                results = await store.write(partial(work, [item for item, _ in group]))
                settle: Any = asyncio.Future.set_result
            except Exception as error:
                results, settle = [error] * len(group), asyncio.Future.set_exception
            for (_, future), result in zip(group, results, strict=True):
                if not future.done():
                    settle(future, result)
    finally:
        del _groups[key]
