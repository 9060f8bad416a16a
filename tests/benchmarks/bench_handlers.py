"""What observing a run costs: whole runs with OpenTelemetry on, and each handler for one event."""

import asyncio
import gc
import logging
import os
import socket
import tempfile
import time
from contextlib import redirect_stdout

import psutil
import structlog
from beam_agent.handlers import alerts, history, logs, metrics, otel, poller
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from beam_agent import Agent, Guardrails, drain, telemetry
from beam_agent.testing import ScriptedModel, capture

from . import ours, peers
from .harness import Row, cpu_each


async def traced_runs(turns):
    tracers, meters, exporter, _ = peers.otel_providers()
    with otel.attach(tracers, meters):
        run = ours.build(turns)
        await run()
        tracers.force_flush()
        assert exporter.spans == 2 * turns + 3
        mine, pydantic_ai, agno = await cpu_each(
            run, peers.build_pydantic_ai_otel(turns), peers.build_agno(turns)
        )
    work = f"A run of {turns} tool turn{'s' * (turns > 1)} with traces and metrics"
    return [
        Row(work, mine, "pydantic-ai, instrumented", pydantic_ai, 15),
        Row(work, mine, "agno, no tracing", agno, 1),
    ]


async def hanging_collector():
    """Wall time, with the real exporter stuck on a port that accepts and never answers."""

    async def cost(tracers):
        with otel.attach(tracers, peers.otel_providers()[1]):
            [seconds] = await cpu_each(ours.build(1), clock=time.perf_counter)
        return seconds

    healthy = await cost(peers.otel_providers()[0])
    with socket.create_server(("127.0.0.1", 0)) as port:
        exporter = OTLPSpanExporter(f"http://127.0.0.1:{port.getsockname()[1]}", timeout=60)
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(BatchSpanProcessor(exporter))
        stuck = await cost(tracers)
    exporter.shutdown()
    return Row("A traced run while the collector hangs", stuck, "ours, exporter healthy", healthy)


def handlers(log):
    """Each is set to act on as many of the events as it can."""
    stops = [f"beam_agent.{span}.stop" for span in ("run", "model", "tool", "verification")]
    timings = [
        metrics.distribution(f"{stop}.duration", tags=["agent"], unit="ms") for stop in stops
    ]
    rule = alerts.Rule("failures", stops, keep={"outcome": "error"}, share=0.05, group_by=["agent"])
    return {
        "logs": lambda: logs.attach(log, in_place=True),  # So that the write is counted.
        "otel": lambda: otel.attach(*peers.otel_providers()[:2]),
        "metrics": lambda: metrics.attach(timings, peers.otel_providers()[1]),
        "alerts": lambda: alerts.attach([rule]),
        "poller": poller.attach,
    }


async def one_event(name, recorded, log):
    """Replay those of a real run's events that the handler takes, beside logging each by hand."""
    heard = [event for event in recorded if telemetry.listening(event.name)]

    def replay():
        for event in heard:
            telemetry.execute(*event)

    def log_lines():
        for event, measurements, metadata in heard:
            log.info(event, **measurements, **metadata)

    mine, line = (cost / len(heard) for cost in await cpu_each(replay, log_lines, rounds=5))
    return Row(f"One event through `{name}`", mine, "a structlog JSON line", line)


async def memory():
    """Resident memory after 100,000 runs, beside that after the first 10,000."""
    run, sizes = ours.build(0), []
    tracers, meters, _, reader = peers.otel_providers()
    with otel.attach(tracers, meters), alerts.attach(), poller.attach():
        for runs in (10_000, 90_000):
            for _ in range(runs):
                await run()
            tracers.force_flush()
            reader.get_metrics_data()
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss / 2**20)
    work = "Memory after 100,000 observed runs"
    return Row(work, sizes[1], "ours, after 10,000", sizes[0], unit="MiB")


async def hung_runs(count=10_000, limit_s=5):
    """Wall time from the latest run's deadline to its caller having the result."""
    limits = Guardrails(max_execution_time_ms=limit_s * 1000, timeout_grace_ms=0)
    agent = Agent(ScriptedModel("never", delay_s=3600, repeat=True), guardrails=limits)

    async def late():
        started = time.monotonic()
        run = await agent.run("go")
        assert run.error_type == "execution_timeout", run.error
        return time.monotonic() - started - limit_s

    async def latest():
        gc.collect()
        return max(await asyncio.gather(*(late() for _ in range(count))))

    bare = await latest()
    with (
        tempfile.TemporaryDirectory() as folder,
        open(f"{folder}/log", "w") as log,
        redirect_stdout(log),
        logs.attach(),
        otel.attach(*peers.otel_providers()[:2]),
        history.attach(f"{folder}/history.db"),
    ):
        observed = await latest()
        await drain(60)
    work = f"The latest timeout of {count:,} hung runs, with logs, OpenTelemetry and history"
    return Row(work, observed, "ours, no handlers", bare)


async def rows():
    flat = await memory()  # First, while the peers are not yet loaded.
    late = await hung_runs()
    for turns in (1, 10):
        for row in await traced_runs(turns):
            yield row
    with capture() as recorded:
        await ours.build(1)()
    with open(os.devnull, "w") as sink:
        json_lines = [structlog.processors.JSONRenderer()]
        log = structlog.wrap_logger(structlog.WriteLogger(sink), json_lines).bind()
        for name, attach in handlers(log).items():
            with attach():
                yield await one_event(name, recorded, log)
    yield flat
    yield late
    logging.disable()  # The SDK reports its full queue, and then the closed port.
    yield await hanging_collector()
