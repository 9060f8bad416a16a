"""A web service that attaches a handler for as long as it runs.

python examples/service.py 8080
curl localhost:8080/ask -d 'What is 21 + 21?'
curl localhost:8080/outcomes
"""

import sys
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from calculator import agent

from beam_agent import drain, telemetry

outcomes: Counter[str] = Counter()


def count_outcome(event: str, measurements: dict[str, int], metadata: dict[str, Any]) -> None:
    outcomes[metadata.get("error_type", "ok")] += 1


async def observed(app: web.Application) -> AsyncIterator[None]:
    with telemetry.attach("outcomes", "beam_agent.run.stop", count_outcome):
        yield
        await drain()  # For saves, settlements and handlers' queues, before the process ends.


async def ask(request: web.Request) -> web.Response:
    run = await agent.run(await request.text())
    if run.ok:
        return web.json_response({"answer": run.answer})
    return web.json_response({"error": run.error_type}, status=502)


async def report(request: web.Request) -> web.Response:
    return web.json_response(outcomes)


app = web.Application()
app.cleanup_ctx.append(observed)
app.add_routes([web.post("/ask", ask), web.get("/outcomes", report)])

if __name__ == "__main__":
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8080)
