"""Short runs and streams over loopback HTTP, and a process's first run.

The server is another process, so its CPU time isn't counted.
"""

import asyncio
import compileall
import statistics
import sys
from pathlib import Path

from agno.agent import Agent as AgnoAgent
from aiohttp import web

import beam_agent
from beam_agent import Agent, TextDelta
from beam_agent.models import OpenAIChat
from tests.support import wire
from tests.support.remote import server_process
from tests.support.server import obliging

from .clients import AUTOAGENTS_BACKENDS, CHAT, FORMATS, Clients, Job
from .harness import Row, cpu_after, cpu_each


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def answer(request, body):
    if not body.get("stream"):
        return obliging
    count, pause = body["messages"][-1]["content"].split()
    events = wire.events("chat", ["word "] * int(count))
    if float(pause):
        return [each for event in events for each in (event, float(pause))]
    return web.Response(body=wire.sse(*events), content_type="text/event-stream")


ONE_TOOL = Job(answer, "go", "The answer is 42.", [add], turns=1, at_once=200)


async def one_tool_rows(clients, format):
    job, label = ONE_TOOL, f"A one-tool run, {ONE_TOOL.at_once} at once, {format}"
    peers = {("agno", 5): clients.agno(job, format)}
    if format in AUTOAGENTS_BACKENDS:
        peers["AutoAgents", 1] = clients.autoagents(job, format)
    if format == CHAT:
        peers["bare aiohttp", None] = await clients.bare_aiohttp(job)
    mine, *costs = await cpu_after(clients.ours(job, format), *peers.values(), repeats=8)
    for (peer, target), cost in zip(peers, costs, strict=True):
        yield Row(label, mine / job.at_once, peer, cost / job.at_once, target)


async def stream_row(clients, count, pause, target):
    agent = Agent(OpenAIChat("gpt-5-mini", base_url=f"{clients.root}/v1", api_key="none"))
    agno = AgnoAgent(model=clients.agno_model(CHAT), telemetry=False)

    async def ours():
        items = agent.stream(f"{count} {pause}")
        assert len([item async for item in items if isinstance(item, TextDelta)]) == count

    async def theirs():
        items = agno.arun(f"{count} {pause}", stream=True)
        assert len([item async for item in items if item.content]) == count

    mine, peer = await cpu_each(ours, theirs, rounds=5 if count <= 2000 else 3)
    pace = f"{pause * 1000:g} ms apart" if pause else "in a burst"
    return Row(f"A stream of {count:,} deltas, {pace}", mine, "agno", peer, target)


async def first_run_rows(root):
    compileall.compile_dir(Path(beam_agent.__file__).parent, quiet=1)  # As installing it does.

    async def measured():
        command = sys.executable, "-m", "tests.benchmarks.first_run", root
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        printed, _ = await process.communicate()
        assert process.returncode == 0
        return map(float, printed.split())

    stalls, spans = zip(*[await measured() for _ in range(5)], strict=True)
    for work, seconds in (("The loop's longest stall", stalls), ("The longest model span", spans)):
        yield Row(f"{work} in a first run", statistics.median(seconds), "the limit", 0.02, 1)


async def rows():
    with server_process(answer) as root:
        async with Clients(root) as clients:
            for format in FORMATS:
                async for row in one_tool_rows(clients, format):
                    yield row
            for case in ((2000, 0, 5), (20_000, 0, 5), (500, 0.0005, 2.5)):
                yield await stream_row(clients, *case)
        async for row in first_run_rows(root):
            yield row
