"""An ASGI service whose /metrics route has the runtime's metrics and one of its own.

uvicorn --app-dir examples prometheus_service:app
curl localhost:8000/ask -d 'What is 21 + 21?'
curl localhost:8000/metrics
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from beam_agent.handlers import metrics, otel, poller
from calculator import agent
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from beam_agent import drain, telemetry

ASK_DURATION = metrics.distribution("service.ask.stop.duration", tags=["status"], unit="s")


@asynccontextmanager
async def observed(app: Starlette) -> AsyncIterator[None]:
    meters = MeterProvider([PrometheusMetricReader()])
    with (
        otel.attach(meter_provider=meters),
        metrics.attach([ASK_DURATION], meters),
        poller.attach(),
    ):
        yield
        await drain()  # For saves, settlements and handlers' queues, before the process ends.
    meters.shutdown()


async def ask(request: Request) -> Response:
    with telemetry.span("service.ask") as span:
        run = await agent.run((await request.body()).decode(errors="replace"))
        status = span.metadata["status"] = 200 if run.ok else 502
    return JSONResponse({"answer": run.answer} if run.ok else {"error": run.error_type}, status)


def scrape(request: Request) -> Response:
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


app = Starlette(
    routes=[Route("/ask", ask, methods=["POST"]), Route("/metrics", scrape)], lifespan=observed
)
