"""A real MCP server: over stdio, or over HTTP if given the descriptor of a listening socket."""

import asyncio
import os
import socket
import sys
import time

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")
cancelled = []


@server.tool()
def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@server.tool(name="files.read")
def read(name: str) -> list:
    return [f"contents of {name}", Image(data=b"png", format="png")]


@server.tool()
def refuse() -> str:
    raise ToolError("not on a Sunday")


@server.tool()
async def hang() -> str:
    try:
        await asyncio.Event().wait()
    finally:
        cancelled.append(True)


@server.tool()
async def freeze() -> str:
    time.sleep(120)


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
def about(context: Context) -> dict:
    request = context.request_context.request
    return {
        "pid": os.getpid(),
        "cancelled": len(cancelled),
        "env": sorted(os.environ),
        "authorization": request and request.headers.get("authorization"),
    }


if __name__ == "__main__":
    if len(sys.argv) > 1:
        import uvicorn

        config = uvicorn.Config(server.streamable_http_app(), log_level="critical", ws="none")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
