"""Runs on an in-process model, their memory, and start-up."""

import asyncio
import gc
import resource
import subprocess
import sys
import tracemalloc

from beam_agent import telemetry

from . import ours, peers
from .harness import Row, cpu_each

OTHERS = {
    "pydantic-ai": peers.build_pydantic_ai,
    "openai-agents": peers.build_openai_agents,
    "LangGraph": peers.build_langgraph,
}


async def rows():
    for turns in (1, 10, 100):
        works = ours.build(turns), peers.build_agno(turns)
        bare, agno = await cpu_each(*works)
        yield Row(f"A run, tool turns: {turns}", bare, "agno", agno, 9 if turns == 1 else 10)
        with telemetry.attach("no-op", "*", lambda event, measurements, metadata: None):
            heard, agno = await cpu_each(*works)
        yield Row(f"With a handler on every event, tool turns: {turns}", heard, "agno", agno, 5)
    mine, agno = [await waiting_kib(build) for build in (ours.build, peers.build_agno)]
    yield Row("Memory of a waiting run", mine, "agno", agno, 2, "KiB")
    mine, agno = import_seconds("beam_agent"), import_seconds("agno.agent")
    yield Row("`from beam_agent import Agent`", mine, "agno", agno, 3)
    for command in ("--version", "events", "demo"):
        yield Row(
            f"`beam-agent {command}`, start to end", process_seconds("-m", "beam_agent", command)
        )
    for name, build in OTHERS.items():
        for turns in (1, 10, 100):
            mine, theirs = await cpu_each(ours.build(turns), build(turns), rounds=3)
            yield Row(f"A run, tool turns: {turns}", mine, name, theirs)


async def waiting_kib(build, runs=500):
    gate = asyncio.Event()
    run = build(1, gate.wait)
    gate.set()
    await run()
    gate.clear()
    gc.collect()
    tracemalloc.start()
    tasks = [asyncio.ensure_future(run()) for _ in range(runs)]
    while len(gate._waiters) < runs:
        await asyncio.sleep(0.01)
    gc.collect()
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gate.set()
    await asyncio.gather(*tasks)
    return used / runs / 1024


def import_seconds(module):
    return process_seconds("-c", f"from {module} import Agent") - process_seconds("-c", "pass")


def process_seconds(*arguments):
    def once():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return min(once() for _ in range(7))
