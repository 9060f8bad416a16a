import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import apache_beam as beam
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from beam_agent import Agent
from beam_agent.beam import ExportTraces, RunAgent, otlp
from tests.support.checks import MARKER

from .support import echo, metrics, pipeline, run


@contextmanager
def collector(status):
    """Yield a loopback collector's URL and the bodies that it gets. With no status, it hangs up."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            if status:
                self.send_response(status)
                self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces", bodies
        finally:
            server.shutdown()


def export(url, **options):
    built = pipeline("fn_api")
    out = built | beam.Create([(MARKER, MARKER), ("b", "fail")]) | RunAgent(Agent(echo()))
    _ = out.traces | ExportTraces(url, **options)
    return metrics(run(built), "beam_agents.otlp")[0]


def test_spans_reach_the_collector():
    with collector(200) as (url, bodies):
        assert export(url, service_name="triage") == {"spans_exported": 4, "batches_sent": 1}
    [sent] = ExportTraceServiceRequest.FromString(bodies[0]).resource_spans
    spans = {span.span_id: span for span in sent.scope_spans[0].spans}
    calls = [span for span in spans.values() if span.name == "llm_call"]
    assert [spans[call.parent_span_id].trace_id for call in calls] == [c.trace_id for c in calls]
    assert sorted(call.status.code for call in calls) == [0, 2]
    assert {each.key: each.value.string_value for each in calls[0].attributes}[
        "gen_ai.request.model"
    ] == "echo"
    assert b"triage" in bodies[0] and MARKER.encode() not in bodies[0]


def test_a_dead_collector_costs_one_failed_export_and_never_the_pipeline(monkeypatch):
    monkeypatch.setattr(otlp, "_BATCH", 1)
    with collector(None) as (url, _):
        assert export(url, timeout_s=0.2) == {"spans_dropped": 4, "export_failures": 1}
