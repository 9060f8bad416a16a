"""Every bundled handler, attached to sinks that count what they get and look for the marker."""

import logging
from collections import Counter
from contextlib import ExitStack
from contextvars import ContextVar

import structlog
from beam_agent.handlers import alerts, history, logs, metrics, otel, poller
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from beam_agent import telemetry
from tests.support.checks import MARKER

current_run = ContextVar("current_run")


class Observers(SpanProcessor, logging.Handler):
    def __init__(self, history_path):
        logging.Handler.__init__(self)
        self.history_path = history_path
        self.counts = Counter()
        self.tokens_by_run = Counter()
        self.open_spans = set()
        self.problems = []
        self.reader = InMemoryMetricReader()

    def __enter__(self):
        tracers, meters = TracerProvider(), MeterProvider([self.reader])
        tracers.add_span_processor(self)
        logging.getLogger().addHandler(self)
        self._stack = stack = ExitStack()
        stack.callback(logging.getLogger().removeHandler, self)
        stack.callback(tracers.shutdown)
        stack.callback(meters.shutdown)
        stack.callback(self._read_metrics)
        sums = [metrics.sum(f"beam_agent.usage.recorded.{k}_tokens") for k in ("input", "output")]
        for attachment in (
            telemetry.attach("books", "beam_agent.*", self._keep_books),
            logs.attach(structlog.wrap_logger(None, [self._log_record])),
            otel.attach(tracers, meters),
            metrics.attach(sums, meter_provider=meters),
            alerts.attach(sink=lambda alert: self.scan("alerts", alert)),
            history.attach(self.history_path),
            poller.attach(period_s=0.5),
        ):
            stack.enter_context(attachment)
        return self

    def __exit__(self, *_):
        self._stack.close()
        for path in self.history_path.parent.glob(f"{self.history_path.name}*"):
            if MARKER.encode() in path.read_bytes():
                self.problems.append("the marker is in the history")

    def scan(self, where, exported):
        self.counts[where] += 1
        if MARKER in str(exported):
            self.problems.append(f"the marker is in {where}: {exported}")

    def on_start(self, span, parent_context=None):
        self.counts["spans begun"] += 1

    def on_end(self, span):
        attributes = dict(span.attributes)
        notes = [dict(event.attributes) for event in span.events]
        self.scan("spans", (span.name, attributes, notes, span.status.description))
        for kind in ("input", "output"):
            self.counts["tokens on spans"] += attributes.get(f"gen_ai.usage.{kind}_tokens", 0)

    def emit(self, record):
        text = self.format(record)
        self.scan("standard logging", text)
        if "'saboteur'" not in text and "queue" not in text:
            self.problems.append(f"something was logged: {text}")

    def _log_record(self, logger, level, record):
        self.scan("log records", record)
        raise structlog.DropEvent

    def _keep_books(self, event, measurements, metadata):
        phase = event.rpartition(".")[2]
        if phase == "start":
            self.open_spans.add(metadata["telemetry_span_context"])
        elif phase in ("stop", "exception"):
            self.open_spans.remove(metadata["telemetry_span_context"])
        elif phase == "recorded":
            tokens = measurements.get("input_tokens", 0) + measurements.get("output_tokens", 0)
            self.tokens_by_run[current_run.get()] += tokens

    def _read_metrics(self):
        data = self.reader.get_metrics_data()
        self.scan("metrics", data.to_json())
        for scope in data.resource_metrics[0].scope_metrics:
            for metric in scope.metrics:
                points = metric.data.data_points
                if metric.name == "gen_ai.client.token.usage":
                    self.counts["tokens in OpenTelemetry metrics"] += sum(p.sum for p in points)
                elif metric.name.startswith("beam_agent.usage.recorded"):
                    self.counts["tokens in defined metrics"] += sum(p.value for p in points)
