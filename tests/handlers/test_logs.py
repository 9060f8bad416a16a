import json

import pytest
import structlog
from beam_agent.handlers import logs
from structlog.testing import capture_logs

from beam_agent import Agent, Guardrails, telemetry
from beam_agent.testing import ScriptedModel, call
from tests.support.checks import MARKER, add


@pytest.fixture(autouse=True)
def _default_structlog():
    yield
    structlog.reset_defaults()


async def test_one_flat_record_an_event_at_a_level_that_follows_the_outcome(seen):
    model = ScriptedModel([call("add", a=MARKER)], repeat=True)
    with logs.attach(), capture_logs() as records:
        await Agent(model, tools=[add], guardrails=Guardrails(max_iterations=2)).run(MARKER)
    assert [record["event"] for record in records] == seen.names
    assert {r["event"].removeprefix("beam_agent."): r["log_level"] for r in records} == {
        **dict.fromkeys(("run.start", "model.start", "tool.start"), "debug"),
        **dict.fromkeys(("model.stop", "usage.recorded"), "info"),
        **dict.fromkeys(("tool.stop", "guardrail.rejected"), "warning"),
        "run.stop": "error",
    }
    assert records[-1]["duration_ms"] == round(seen[-1].measurements["duration"] / 1e6, 3)
    assert records[-1]["error_type"] == "max_iterations_reached"
    assert MARKER not in json.dumps(records)


async def test_the_applications_configuration_and_bound_context_apply(capsys):
    logs.attach()
    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, structlog.processors.JSONRenderer()],
        wrapper_class=structlog.make_filtering_bound_logger("info"),
    )
    with structlog.contextvars.bound_contextvars(request="r7"):
        await Agent(ScriptedModel(["hi"])).run("go")
    records = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert len(records) == 4 and {record["request"] for record in records} == {"r7"}


def test_a_given_logger_gets_the_chosen_events_and_handler_failures():
    telemetry.attach("broken", "app.*", lambda event, measurements, metadata: 1 / 0)
    with capture_logs() as records, logs.attach(structlog.get_logger(team="a"), events="app.*"):
        telemetry.execute("app.hit", {"count": 1}, {"event": "clash"})
        telemetry.execute("other.hit", {})
    failure, hit = records
    assert (failure["handler_id"], failure["log_level"]) == ("broken", "error")
    assert hit == {
        "event": "app.hit",
        "event_": "clash",
        "count": 1,
        "team": "a",
        "log_level": "info",
    }
