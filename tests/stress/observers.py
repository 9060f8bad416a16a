"""Every bundled handler, attached to sinks that count what they get and look for the marker."""

import logging
import re
from contextlib import ExitStack

import structlog
from beam_agent.handlers import alerts, history, logs, metrics, otel, poller
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

from beam_agent import events, telemetry
from tests.support.checks import MARKER

from .records import current_visit

EXPECTED_WARNINGS = (
    "'saboteur ",
    "queue is full",
    "queue has caught up",
    "logs queue closed",
    "history sink failed",
    "history timer failed",
    "error ignored",  # psycopg's, when a connection is lost inside a block.
)


class Observers(SpanProcessor, logging.Handler):
    def __init__(self, plan, log_pipe, report):
        logging.Handler.__init__(self)
        self.plan, self.log_pipe = plan, log_pipe
        self.reader = InMemoryMetricReader()
        self.write_to(report)

    def write_to(self, report):
        """Begin anew, as a forked child does with the handlers that it inherits."""
        self.counts, self.problems, self.open_spans = report.counts, report.problems, set()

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
        processors = [self._count_record, structlog.processors.JSONRenderer()]
        logger = structlog.wrap_logger(structlog.WriteLogger(self.log_pipe), processors)
        for attachment in (
            telemetry.attach("books", "beam_agent.*", self._keep_books),
            logs.attach(logger, buffer=self.plan.size.log_buffer),
            otel.attach(tracers, meters),
            metrics.attach(sums, meter_provider=meters),
            alerts.attach(sink=lambda alert: self.scan("alerts", alert)),
            history.attach(self.plan.store),
            poller.attach(period_s=0.5),
        ):
            stack.enter_context(attachment)
        return self

    def __exit__(self, *_):
        self._stack.close()
        if self.open_spans or self.counts["spans begun"] != self.counts["spans"]:
            self.problems.append(f"spans were left open: {self.counts}")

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
        if "save of a session's turn failed" in text:
            self.counts["turns logged as unsaved"] += 1
        elif not any(warning in text for warning in EXPECTED_WARNINGS):
            self.problems.append(f"something was logged: {text}")
        if dropped := re.search(r"logs queue closed .* with (\d+) dropped", text):
            self.counts["log records dropped"] += int(dropped[1])

    def _count_record(self, logger, level, record):
        if record["event"] == events.POLLED.name:  # A forked child polls on after its report.
            raise structlog.DropEvent
        self.scan("log records", record)
        return record

    def _keep_books(self, event, measurements, metadata):
        phase = event.rpartition(".")[2]
        if phase == "start":
            self.open_spans.add(metadata["telemetry_span_context"])
        elif phase in ("stop", "exception"):
            self.open_spans.remove(metadata["telemetry_span_context"])
        reported = measurements.get("input_tokens", 0) + measurements.get("output_tokens", 0)
        estimated = measurements.get("estimated_tokens", 0)
        if event in ("beam_agent.model.stop", "beam_agent.model.exception"):
            visit = current_visit.get()
            visit.attempts.append((reported, estimated))
            visit.disturbed |= phase == "exception"
        elif event == "beam_agent.usage.recorded":
            current_visit.get().recorded += reported + estimated
        elif event == "beam_agent.run.start" and current_visit.get().goal == "sent":
            current_visit.get().goal = "begun"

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
