"""Sending a keyed agent's traces to an OpenTelemetry collector."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection

from .._checks import check_label, check_number, needs_extra
from .._secrets import holds_secret
from ..models.policies import CircuitBreaker
from .keyed.records import TraceEvent
from .metrics import counter
from .uploads import refuse_secrets

with needs_extra("otel"):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.trace.export import SpanExportResult
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope
    from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

NAMESPACE = "beam_agents.otlp"

_BATCH = 512
_SCOPE = InstrumentationScope("beam_agent.beam")


class ExportTraces(beam.PTransform[Any, Any]):
    """Sends `TraceEvent`s by OTLP over HTTP. What can't be delivered is dropped, and counted.

    `endpoint` is a whole URL, ending in `/v1/traces`. What is left out is read from the standard
    `OTEL_` variables on the worker, which keeps a token out of the pipeline's graph.
    """

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        service_name: str | None = None,
        timeout_s: float = 5.0,
    ) -> None:
        super().__init__()
        check_number("timeout_s", timeout_s)
        if endpoint is not None and not check_label("endpoint", endpoint).startswith("http"):
            raise ValueError("endpoint is an HTTP URL, such as http://localhost:4318/v1/traces")
        options = {"endpoint": endpoint, "headers": headers, "timeout": timeout_s}
        self._dofn = _ExportDoFn(options, {"service.name": service_name} if service_name else {})

    def expand(self, traces: PCollection[Any]) -> Any:
        refuse_secrets(traces.pipeline, self._dofn)
        return traces | beam.ParDo(self._dofn)


class _ExportDoFn(beam.DoFn):
    def __init__(self, options: dict[str, Any], resource: dict[str, str]) -> None:
        self._options = options
        self._attributes = resource
        # So that a dead collector costs one timeout in half a minute, and not one a batch.
        self._breaker = CircuitBreaker(failures=1)

    @property
    def literal_secret(self) -> str | None:
        found = holds_secret(self._options["endpoint"] or "", self._options["headers"])
        advice = "Set OTEL_EXPORTER_OTLP_HEADERS on the workers"
        return f"a token for the collector. {advice}" if found else None

    def setup(self) -> None:
        self._exporter = OTLPSpanExporter(**self._options)
        self._resource = Resource.create(self._attributes)

    def start_bundle(self) -> None:
        self._batch: list[ReadableSpan] = []

    def process(self, event: Any) -> None:
        self._batch.append(_to_span(event, self._resource))
        if len(self._batch) >= _BATCH:
            self._send()

    def finish_bundle(self) -> None:
        if self._batch:
            self._send()

    def teardown(self) -> None:
        if hasattr(self, "_exporter"):  # Beam calls this after a setup that failed, too.
            self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _send(self) -> None:
        batch, self._batch, delivered = self._batch, [], False
        with suppress(Exception):
            probe = self._breaker.allow()
            try:
                delivered = self._exporter.export(batch) is SpanExportResult.SUCCESS
            finally:
                self._breaker.record(delivered, bool(probe))
                counter(NAMESPACE, "batches_sent" if delivered else "export_failures").inc()
        counter(NAMESPACE, "spans_exported" if delivered else "spans_dropped").inc(len(batch))


def _to_span(event: TraceEvent, resource: Resource) -> ReadableSpan:
    def context(span_id: str) -> SpanContext:
        sampled = TraceFlags(TraceFlags.SAMPLED)
        return SpanContext(int(event.trace_id, 16), int(span_id, 16), False, sampled)

    return ReadableSpan(
        event.name,
        context(event.span_id),
        context(event.parent_span_id) if event.parent_span_id else None,
        resource,
        event.attributes,
        status=Status(StatusCode.ERROR if "error.type" in event.attributes else StatusCode.UNSET),
        start_time=event.start_ns,
        end_time=event.end_ns,
        instrumentation_scope=_SCOPE,
    )
