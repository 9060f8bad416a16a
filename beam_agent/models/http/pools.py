"""One connection pool for each event loop, closed when that loop shuts down."""

import asyncio
import atexit
from collections.abc import AsyncGenerator
from contextlib import suppress

import aiohttp

from ..._runtime.forks import after_fork

_CONNECT_SECONDS = 30

_pools: dict[
    asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]
] = {}
_inherited: list[object] = []


async def session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        _drop_closed_loops()
        created = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        _pools[loop] = created, _close_with(loop, created)
        await anext(_pools[loop][1])
    return _pools[loop][0]


async def _close_with(
    loop: asyncio.AbstractEventLoop, pool: aiohttp.ClientSession
) -> AsyncGenerator[None, None]:
    # Finalizing async generators is the only hook that asyncio offers at a loop's shutdown.
    try:
        yield
    finally:
        _pools.pop(loop, None)
        await pool.close()


@atexit.register
def _drop_closed_loops() -> None:
    """Close the pools of loops that were closed by hand. With no loop, nothing has to wait."""
    for loop, (_, closer) in list(_pools.items()):
        if loop.is_closed():
            with suppress(StopIteration, RuntimeError):
                closer.aclose().send(None)


@after_fork
def _forget_pools() -> None:
    # Their sockets are the parent's: neither use nor close them.
    _inherited.extend(_pools.values())
    _pools.clear()
