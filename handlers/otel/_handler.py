"""The one handler that routes events to the tracers and meters."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from opentelemetry.metrics import MeterProvider, get_meter_provider
from opentelemetry.trace import Tracer, TracerProvider, get_tracer_provider

from beam_agent import events, telemetry

from ..toolkit import FaultLog, Fields, check_label, label
from ._agents import SPAN_KEY, Agents
from ._conventions import error_type
from ._pipelines import Pipelines
from ._spans import OpenSpans

# A span says these in its own way, so they are no attributes.
_SPAN_FIELDS = {SPAN_KEY, "system_time", "monotonic_time", "duration", "error_type"}


class _Providers(NamedTuple):
    """None stands for the global provider, which may be set after a handler is attached."""

    tracers: TracerProvider | None
    meters: MeterProvider | None

    def resolved(self) -> tuple[TracerProvider, MeterProvider]:
        return self.tracers or get_tracer_provider(), self.meters or get_meter_provider()


def attach(
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    *,
    spans: str | Iterable[str] = (),
    meter_name: str = "beam_agent",
    tracer_name: str | None = None,
    pipeline_meter_name: str = "beam_agent.pipelines",
    pipeline_tracer_name: str | None = None,
    on_detach: Callable[[], object] | None = None,
) -> telemetry.Attachment:
    """Report runs and pipelines through the providers, or else the global ones.

    Each `telemetry.span` at or below a prefix in `spans` becomes a span too, with its metadata.
    A tracer's name defaults to its meter's. The providers stay the caller's to shut down, which
    `on_detach` may do.
    """
    given = _Providers(tracer_provider, meter_provider)
    tracers, meters = given.resolved()
    if not isinstance(tracers, TracerProvider) or not isinstance(meters, MeterProvider):
        raise TypeError("attach takes a TracerProvider and then a MeterProvider")
    check_not_attached(tracer_provider, meter_provider)
    patterns = span_patterns(spans)
    tracer = tracers.get_tracer(check_label("tracer_name", tracer_name or meter_name))
    open_spans = OpenSpans()
    pipelines = Pipelines(
        open_spans,
        tracers.get_tracer(pipeline_tracer_name or pipeline_meter_name),
        meters.get_meter(check_label("pipeline_meter_name", pipeline_meter_name)),
    )
    meter = meters.get_meter(check_label("meter_name", meter_name))
    agents = Agents(open_spans, tracer, meter, pipelines.tool_failed)
    routes = {**agents.routes(), **pipelines.routes()}
    faults = FaultLog("The OpenTelemetry handler")

    def handle(event: str, measurements: Fields, metadata: Fields) -> None:
        try:
            if route := routes.get(event):
                route(measurements, metadata)
            else:
                _application_span(open_spans, tracer, event, measurements, metadata)
        except Exception as error:
            faults.report(error)

    def close() -> None:
        try:
            open_spans.end_all()
        except Exception as error:
            faults.report(error)
        if on_detach:
            on_detach()

    name = f"beam_agent.otel-{id(tracers):x}-{id(meters):x}"
    return telemetry.attach_many(name, [*routes, *patterns], handle, given, on_detach=close)


def check_not_attached(tracers: TracerProvider | None, meters: MeterProvider | None) -> None:
    wanted = _Providers(tracers, meters).resolved()
    for row in telemetry.list_handlers(events.RUN.start.name):
        if isinstance(row.config, _Providers) and row.config.resolved() == wanted:
            raise ValueError("a handler is already attached to these providers: two count twice")


def span_patterns(spans: str | Iterable[str]) -> list[str]:
    prefixes = [spans] if isinstance(spans, str) else spans
    names = [telemetry.check_pattern(each).removesuffix(".*") for each in prefixes]
    return [f"{telemetry.check_name(name)}.*" for name in names]


def _application_span(
    spans: OpenSpans, tracer: Tracer, event: str, measurements: Fields, metadata: Fields
) -> None:
    """Trace a `telemetry.span` under one of the prefixes that `attach` was given."""
    name, _, phase = event.rpartition(".")
    if (key := metadata.get(SPAN_KEY)) is None:
        return
    attributes = {
        str(field): label(value) if isinstance(value, str) else value
        for field, value in (*metadata.items(), *measurements.items())
        if isinstance(value, str | int | float) and field not in _SPAN_FIELDS
    }
    if phase == "start":
        spans.start(key, tracer, name, attributes)
    elif phase in ("stop", "exception"):
        error = error_type(metadata)
        spans.end(key, attributes, label(error) if error else None)
