"""The one handler that routes events to the tracers and meters."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Event

from opentelemetry.metrics import MeterProvider, get_meter_provider
from opentelemetry.trace import Tracer, TracerProvider, get_tracer_provider

from beam_agent import telemetry

from ..toolkit import FaultLog, Fields, check_label, divert, label
from ._agents import SPAN_KEY, Agents
from ._conventions import error_type, recorder
from ._pipelines import Pipelines
from ._spans import OpenSpans

# A span says these in its own way, so they are no attributes.
_SPAN_FIELDS = {SPAN_KEY, "system_time", "monotonic_time", "duration", "error_type"}


@dataclass(eq=False)
class _Reporter:
    """What a handler reports to. Of those that share a provider, the first one attached reports.

    None stands for the global provider, which may be set after a handler is attached.
    """

    tracers: TracerProvider | None
    meters: MeterProvider | None
    meter_names: tuple[str, ...] = ()
    patterns: Sequence[str] = ()

    def resolved(self) -> tuple[TracerProvider, MeterProvider]:
        return self.tracers or get_tracer_provider(), self.meters or get_meter_provider()

    def measures(self, meter: int) -> bool:
        """Say whether this handler records to the meter at that place in `meter_names`."""
        return self._is_first(lambda each: (each.resolved()[1], each.meter_names[meter]))

    def traces(self, event: str | None) -> bool:
        """Say whether it makes the runtime's spans, or else the application's span for `event`."""

        def target(each: _Reporter) -> object:
            wanted = event is None or any(telemetry.matches(p, event) for p in each.patterns)
            return wanted and each.resolved()[0]

        return self._is_first(target)

    def _is_first(self, target: Callable[["_Reporter"], object]) -> bool:
        for other in _reporters[:]:
            if other is self:
                break
            if target(other) == target(self):
                return False
        return True


_reporters: list[_Reporter] = []

# The SDK warns of its full queue on the thread that ends a span, which is the run's.
divert("opentelemetry.sdk._shared_internal")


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
    patterns = span_patterns(spans)
    reporter = _Reporter(
        tracer_provider, meter_provider, (meter_name, pipeline_meter_name), patterns
    )
    tracers, meters = reporter.resolved()
    if not isinstance(tracers, TracerProvider) or not isinstance(meters, MeterProvider):
        raise TypeError("attach takes a TracerProvider and then a MeterProvider")
    check_not_attached(tracer_provider, meter_provider)
    check_label("meter_name", meter_name)
    check_label("pipeline_meter_name", pipeline_meter_name)
    tracer = tracers.get_tracer(check_label("tracer_name", tracer_name or meter_name))
    open_spans, detached = OpenSpans(reporter.traces), Event()
    record_run, record_pipeline = (
        recorder(meters.get_meter(name), detached, partial(reporter.measures, place))
        for place, name in enumerate(reporter.meter_names)
    )
    pipeline_tracer = tracers.get_tracer(pipeline_tracer_name or pipeline_meter_name)
    pipelines = Pipelines(open_spans, pipeline_tracer, record_pipeline)
    agents = Agents(open_spans, tracer, record_run, pipelines.tool_failed)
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
        _reporters.remove(reporter)
        try:
            open_spans.end_all()
        except Exception as error:
            faults.report(error)
        try:
            if on_detach:
                on_detach()
        finally:
            detached.set()  # Only now, so that a last export in `on_detach` has the gauges.

    name = f"beam_agent.otel-{id(tracers):x}-{id(meters):x}"
    attachment = telemetry.attach_many(name, [*routes, *patterns], handle, on_detach=close)
    _reporters.append(reporter)
    return attachment


def check_not_attached(tracers: TracerProvider | None, meters: MeterProvider | None) -> None:
    wanted = _Reporter(tracers, meters).resolved()
    if any(each.resolved() == wanted for each in _reporters):
        raise ValueError("a handler is already attached to these providers")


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
        spans.start(key, tracer, name, attributes, event=event)
    elif phase in ("stop", "exception"):
        error = error_type(metadata)
        spans.end(key, attributes, label(error) if error else None)
