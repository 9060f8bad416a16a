"""Reaching an MCP server whose URL may be its password."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from .._runtime.descriptors import descriptor_limit


class _Discreet(httpx2.URL):
    """Is sent whole, but shows only its origin in the HTTP client's logs and errors."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}/"

    __repr__ = __str__


@asynccontextmanager
async def over_http(url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
    real = httpx2.URL(url)
    shown = str(_Discreet(real))  # The SDK logs the URL that it is given.

    async def address(request: httpx2.Request) -> None:
        target = real.copy_with(userinfo=b"") if request.url == shown else request.url
        request.url = _Discreet(target)

    client = httpx2.AsyncClient(
        headers=headers,
        auth=(real.username, real.password) if real.userinfo else None,
        timeout=None,  # The guardrails decide how long a call may take, or wait for a connection.
        limits=httpx2.Limits(max_connections=max(4, descriptor_limit() // 8)),
        event_hooks={"request": [address]},
    )
    async with (
        client,
        streamable_http_client(shown, http_client=client, keep_open_on_network_error=True) as ends,
    ):
        yield ends
