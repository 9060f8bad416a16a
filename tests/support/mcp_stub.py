"""An MCP server with sessions, whose replies a test dictates, against the spec if it likes."""

from aiohttp import web

from beam_agent import Agent
from beam_agent.testing import ScriptedModel, call

WORK = {"name": "work", "inputSchema": {"type": "object"}}


def text(words):
    return {"type": "text", "text": words}


def rpc_error(status, message, id=None, code=-32000):
    error = {"code": code, "message": message}
    return web.json_response({"jsonrpc": "2.0", "id": id, "error": error}, status=status)


class Stub:
    """An entry for `Server`. `on_call(request, body)` returns a result or an HTTP response."""

    def __init__(self):
        self.pages = {None: {"tools": [WORK]}}
        self.on_call = lambda request, body: {"content": [text("fine")]}
        self.on_lost_session = lambda: web.Response(status=404)
        self.session, self.sessions, self.calls = None, 0, []

    async def __call__(self, request, body):
        method, headers = body["method"], {}
        if "id" not in body:
            return web.Response(status=202)
        if method == "initialize":
            self.sessions += 1
            self.session = headers["Mcp-Session-Id"] = str(self.sessions)
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "stub", "version": "1"},
            }
        elif request.headers.get("Mcp-Session-Id", "") != self.session:
            return self.on_lost_session()
        elif method == "tools/list":
            result = self.pages.get(body.get("params", {}).get("cursor"))
            if result is None:
                return rpc_error(200, "no such cursor", body["id"], -32602)
        else:
            self.calls.append(body["params"])
            result = self.on_call(request, body)
        if not isinstance(result, dict):
            return result
        reply = {"jsonrpc": "2.0", "id": body["id"], "result": result}
        return web.json_response(reply, headers=headers)


async def work(tools, times=1):
    """Return a run that calls `work` so many times, and the calls' results."""
    model = ScriptedModel([*(call("work", n=n) for n in range(times)), "done"])
    run = await Agent(model, tools=[tools]).run("go")
    return run, [message.content for message in run.messages if message.role == "tool"]
