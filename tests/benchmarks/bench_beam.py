"""`AgentDoFn` with a 50 ms model and 256 runs in flight, beside Beam's own agent handler."""

import asyncio
import multiprocessing
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import apache_beam as beam

from beam_agent import Agent, Reply, Usage
from beam_agent.beam import AgentDoFn
from tests.beam.support import metrics, pipeline, run

from .harness import Row

LATENCY_S, IN_FLIGHT, ELEMENTS = 0.05, 256, 15_000
PEER_VENV = Path(__file__).parents[2] / ".venv-adk"
OVERHEADS = []


class Slow:
    name = "slow"

    async def chat(self, request):
        await asyncio.sleep(LATENCY_S)
        return Reply("ok", usage=Usage(10, 5))


def note(pair):
    OVERHEADS.append(pair[1].overhead_ms / 1000)


def seconds_each(count, runner="fn_api", then=note):
    built = pipeline(runner)
    goals = built | beam.Create([count]) | beam.FlatMap(lambda n: map(str, range(n)))
    _ = goals | beam.ParDo(AgentDoFn(Agent(Slow()), IN_FLIGHT)) | beam.Map(then)
    started = time.perf_counter()
    result = run(built)
    seconds = time.perf_counter() - started
    assert metrics(result)[0]["activations"] == count
    return seconds / count


def peer_seconds_each(count):
    python, ready = PEER_VENV / "bin" / "python", PEER_VENV / ".ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_VENV], check=True)
        wanted = ["google-adk", f"apache-beam=={beam.__version__}"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        ready.touch()
    script = [python, "-P", Path(__file__).with_name("adk_peer.py"), str(count)]
    return float(subprocess.run(script, check=True, stdout=subprocess.PIPE).stdout)


def peaks_mb(counts):
    """Return the process's peak memory after each count of elements."""
    peaks = []
    for count in counts:
        seconds_each(count, then=len)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peaks.append(peak / (2**20 if sys.platform == "darwin" else 2**10))
    return peaks


async def rows():
    # First, since a child's peak starts from its parent's size.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        small, large = fresh.submit(peaks_mb, [ELEMENTS // 2, 5 * ELEMENTS]).result()

    seconds_each(10, then=len)
    ours, work = seconds_each(ELEMENTS), "An element through `AgentDoFn`"
    p50, p99 = (statistics.quantiles(OVERHEADS, n=100)[rank - 1] for rank in (50, 99))
    yield Row(work, ours, "`ADKAgentModelHandler`", peer_seconds_each(2560), 10)
    yield Row(f"{work}, against its limit", ours, "latency alone", LATENCY_S / IN_FLIGHT, 0.6)
    yield Row("Its `overhead_ms` under that load, p50", p50, "the budget", 0.015, 1)
    yield Row("Its `overhead_ms` under that load, p99", p99, "the budget", 0.060, 1)
    yield Row("Its peak memory for 75,000 elements", large, "for 7,500", small, unit="MB")
