"""The real OpenTelemetry SDK in memory, and a collector on loopback."""

import json
import threading
import time
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter


class Sdk:
    def __init__(self, **meter_options):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.meters = MeterProvider([self._reader], shutdown_on_exit=False, **meter_options)
        self.tracer = self.tracers.get_tracer("test")

    def spans(self, name=None):
        return [span for span in self._exporter.get_finished_spans() if name in (None, span.name)]

    def span(self, name):
        [span] = self.spans(name)
        return span

    def tree(self):
        """Return the sorted (span, parent) pairs, by name."""
        names = {span.context.span_id: span.name for span in self.spans()}
        return sorted((s.name, names[s.parent.span_id] if s.parent else "") for s in self.spans())

    def scopes(self):
        data = self._reader.get_metrics_data()
        return [s for each in data.resource_metrics for s in each.scope_metrics] if data else []

    def metrics(self):
        return {metric.name: metric for scope in self.scopes() for metric in scope.metrics}

    def points(self, name):
        metric = self.metrics().get(name)
        return list(metric.data.data_points) if metric else []

    def values(self, name, *tags, of="value"):
        """Return each series' value (or a histogram's `of`) by these tags' values."""
        points = self.points(name)
        found = {tuple(p.attributes.get(tag) for tag in tags): getattr(p, of) for p in points}
        assert len(found) == len(points), f"{tags} don't tell the series of {name} apart"
        return found


class Receiver(ThreadingHTTPServer):
    """Keeps each POST as (path, headers, body), and answers with `statuses` and then 200.

    While `open` is clear, requests hang.
    """

    def __init__(self, *statuses):
        super().__init__(("127.0.0.1", 0), _Post)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.statuses, self.posts, self.open = list(statuses), [], threading.Event()
        self.open.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.open.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that has given up on a hanging request is no error."""


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append((self.path, self.headers, body))
        self.server.open.wait()
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return found


def promql(url, query):
    """Return VictoriaMetrics' answer as (labels, value) pairs, once it has one."""

    def ask():
        urllib.request.urlopen(f"{url}/internal/force_flush").close()
        options = {"query": query, "nocache": 1, "time": time.time() + 1, "latency_offset": "1ms"}
        with urllib.request.urlopen(f"{url}/api/v1/query?{urllib.parse.urlencode(options)}") as got:
            rows = json.load(got)["data"]["result"]
        return [(row["metric"], float(row["value"][1])) for row in rows] or time.sleep(0.2)

    return eventually(ask)
