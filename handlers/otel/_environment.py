"""Providers built from the standard `OTEL_*` variables, for a process that has none of its own."""

import os
import sys
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.metrics import set_meter_provider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_tracer_provider

from beam_agent import telemetry

from ..toolkit import Worker, at_exit, close_together
from ._handler import attach, check_not_attached, span_patterns

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def attach_from_environment(*spans: str) -> telemetry.Attachment:
    """Install global providers as the environment describes them, and attach to those.

    Detaching, or the process's exit, sends what is buffered and shuts them down. It waits a few
    seconds at most for a collector. `spans` are prefixes, as for `attach`.
    """
    span_patterns(spans)  # Both checks come before any thread starts.
    check_not_attached(None, None)
    span_exporters, metric_exporters = _exporters("traces"), _exporters("metrics")
    tracers = TracerProvider(shutdown_on_exit=False)
    for exporter in span_exporters:
        tracers.add_span_processor(BatchSpanProcessor(exporter))
    readers = [
        each if isinstance(each, MetricReader) else PeriodicExportingMetricReader(each)
        for each in metric_exporters
    ]
    meters = MeterProvider(readers, shutdown_on_exit=False)
    # The SDK's shutdown waits out each exporter's retries, so it runs in threads that we can leave.
    closers = {
        provider: Worker[Any](name, lambda batch: batch[0].shutdown(), retry_delays_s=())
        for name, provider in (("trace export", tracers), ("metric export", meters))
    }

    def shut_down() -> None:
        for provider, closer in closers.items():
            closer.put(provider)
        close_together(closers.values())

    attachment = attach(tracers, meters, spans=spans, on_detach=shut_down)
    at_exit(attachment.detach)
    set_tracer_provider(tracers)
    set_meter_provider(meters)
    return attachment


def _exporters(signal: str) -> list[Any]:
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    installed = entry_points(group=f"opentelemetry_{signal}_exporter")
    exporters = []
    for name in (os.environ.get(variable) or "otlp").lower().replace(",", " ").split():
        if name == "none":
            continue
        entry = _otlp_exporter(signal) if name == "otlp" else name
        if entry not in installed.names:
            raise ValueError(f"{variable} needs the exporter {entry!r}, which isn't installed")
        options = {"out": sys.stderr} if name == "console" else {}  # Stdout is for the answer.
        exporters.append(installed[entry].load()(**options))
    return exporters


def _otlp_exporter(signal: str) -> str:
    for variable in (
        f"OTEL_EXPORTER_OTLP_{signal.upper()}_PROTOCOL",
        "OTEL_EXPORTER_OTLP_PROTOCOL",
    ):
        if protocol := os.environ.get(variable, "").strip().lower():
            if protocol not in _OTLP_EXPORTERS:
                raise ValueError(f"{variable} must be http/protobuf or grpc, not {protocol!r}")
            return _OTLP_EXPORTERS[protocol]
    return _OTLP_EXPORTERS["http/protobuf"]
