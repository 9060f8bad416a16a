"""One HTTP exchange with a model's server, whatever the wire format."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import aiohttp
from yarl import URL

from .. import _json
from .._text import describe
from ..usage import Usage
from . import errors, pools
from .codec import Reader
from .protocol import ModelError, Reply
from .sse import EventParser

MAX_BODY_BYTES = 64 * 2**20
_MAX_ERROR_BYTES = 2**16
_LINGER_SECONDS = 0.1
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


class Endpoint(NamedTuple):
    url: URL
    headers: Mapping[str, str]
    proxy: str | None
    secrets: tuple[str, ...]

    def __repr__(self) -> str:
        return f"Endpoint({self.url.host})"


async def post(endpoint: Endpoint, body: bytes, reader: Reader, idle_s: float | None) -> Reply:
    """Send a request and read the reply. Every fault is a `ModelError` with no credential in it."""
    accepted = False
    session = await pools.session()
    try:
        async with (
            asyncio.timeout(idle_s) as idle,
            session.post(
                endpoint.url,
                data=body,
                headers=endpoint.headers,
                proxy=endpoint.proxy,
                allow_redirects=False,
            ) as response,
        ):
            if response.status >= 300:
                said = await _read(response, _MAX_ERROR_BYTES)
                raise errors.from_response(response.status, response.headers, bytes(said))
            accepted = True
            kind = response.headers.get("Content-Type", "")
            if "event-stream" in kind or (idle_s is not None and "text/plain" in kind):
                await _read_events(response, reader, idle, idle_s)
            else:
                whole = await _read(response, MAX_BODY_BYTES)
                _check_size(len(whole))
                reader.whole(_json.loads(whole))
            return reader.reply()
    except ModelError as caught:
        error = caught
    except TimeoutError:
        error = ModelError("timeout", f"{endpoint.url.host} sent nothing in time")
    except aiohttp.ClientSSLError as caught:
        error = ModelError("other", describe(caught))
    except (aiohttp.ClientError, OSError) as caught:
        error = ModelError("connection", describe(caught))
    except _MALFORMED as caught:
        error = ModelError("invalid_response", f"the reply can't be read: {describe(caught)}")
    message = error.message
    for secret in endpoint.secrets:
        message = message.replace(secret, "[redacted]")
    usage = error.usage or (Usage() if accepted else None)
    raise ModelError(error.kind, message, retry_after=error.retry_after, usage=usage)


async def _read(response: aiohttp.ClientResponse, limit: int) -> bytearray:
    body = bytearray()
    while len(body) <= limit and (chunk := await response.content.readany()):
        body += chunk
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ModelError("invalid_response", f"the reply is over {MAX_BODY_BYTES >> 20} MiB")


async def _read_events(
    response: aiohttp.ClientResponse, reader: Reader, idle: asyncio.Timeout, idle_s: float | None
) -> None:
    parser, loop, size = EventParser(), asyncio.get_running_loop(), 0
    while not reader.ended:
        chunk = await response.content.readany()
        _check_size(size := size + len(chunk))
        progress = False
        for data in parser.feed(chunk) if chunk else parser.finish():
            if data == b"[DONE]" or reader.ended:
                reader.ended = True
            elif chunk or data.endswith(b"}"):
                progress |= reader.event(_json.loads(data))
        if not chunk:
            return
        # Moving a timer costs more than reading a delta, so it moves seldom, and a little too far.
        if progress and idle_s is not None and (due := loop.time() + idle_s) > (idle.when() or 0):
            idle.reschedule(due + idle_s / 50)
    idle.reschedule(None)
    await _linger(response)


async def _linger(response: aiohttp.ClientResponse) -> None:
    """Wait briefly for the body's end, without which the connection can't go back to the pool."""
    if not response.content.at_eof():
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_LINGER_SECONDS):
                await _read(response, _MAX_ERROR_BYTES)
