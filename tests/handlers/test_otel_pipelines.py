import asyncio

import pytest
from beam_agent.handlers import otel

from beam_agent import Agent, ToolError, Usage
from beam_agent.pipeline import Custom, Phase, Pipeline, Stage
from beam_agent.testing import ScriptedModel, call
from tests.support.checks import MARKER, add
from tests.support.otel import Sdk

STAGE = {"pipeline_name", "stage_name"}
INSTRUMENTS = {
    "pipeline.run.started": ("Sum", "", {"pipeline_name"}),
    "pipeline.run.completed": ("Sum", "", {"pipeline_name", "outcome"}),
    "pipeline.run.duration": ("Histogram", "s", {"pipeline_name", "outcome"}),
    "pipeline.stage.completed": ("Sum", "", {*STAGE, "outcome", "termination_cause", "phase_name"}),
    "pipeline.stage.duration": ("Histogram", "s", {*STAGE, "outcome", "phase_name"}),
    "pipeline.stage.tokens": ("Sum", "", {*STAGE, "token_kind"}),
    "pipeline.stage.tool.failed": ("Sum", "", {*STAGE, "tool_name"}),
}


def search() -> str:
    raise ToolError(MARKER)


async def observed(pipeline, **options):
    sdk = Sdk()
    with otel.attach(sdk.tracers, sdk.meters, **options):
        await pipeline.run(MARKER)
    return sdk


def mixed():
    script = [[call("search"), call("search"), call("add", a=1, b=2)], "draft"]
    model = ScriptedModel(script, usage=Usage(10, 5, cached_tokens=4, reasoning_tokens=0))
    later = [Stage("skip", print, skip_if=lambda _: True), Stage("end", lambda _: Custom(MARKER))]
    return Pipeline("p", [Stage("draft", Agent(model, tools=[search, add])), Phase("late", later)])


async def test_the_seven_instruments_are_exactly_the_specified_ones():
    sdk = await observed(mixed())
    [scope] = [each for each in sdk.scopes() if each.scope.name == "beam_agent.pipelines"]
    assert {metric.name for metric in scope.metrics} == set(INSTRUMENTS)
    for metric in scope.metrics:
        for point in metric.data.data_points:
            found = type(metric.data).__name__, metric.unit, set(point.attributes)
            assert found == INSTRUMENTS[metric.name]
            assert {type(value) for value in point.attributes.values()} == {str}
    tags = "stage_name", "phase_name", "outcome", "termination_cause"
    assert sdk.values("pipeline.stage.completed", *tags) == {
        ("draft", "(none)", "Succeeded", "NaturalCompletion"): 1,
        ("skip", "late", "Skipped", "Skipped"): 1,
        ("end", "late", "Succeeded", "Custom"): 1,
    }
    timed = sdk.values("pipeline.stage.duration", "stage_name", of="count")
    assert timed == {("draft",): 1, ("end",): 1}
    assert sdk.values("pipeline.stage.tokens", "stage_name", "token_kind") == {
        ("draft", "input"): 20,
        ("draft", "output"): 10,
        ("draft", "cached_input"): 8,
    }
    assert sdk.values("pipeline.stage.tool.failed", "tool_name") == {("search",): 2}
    assert sdk.values("pipeline.run.started", "pipeline_name") == {("p",): 1}
    assert sdk.values("pipeline.run.completed", "outcome") == {("Succeeded",): 1}
    assert MARKER not in str(sdk.metrics()) + str([span.to_json() for span in sdk.spans()])


async def test_the_two_spans_and_their_scopes():
    sdk = await observed(mixed(), meter_name="app.agents", pipeline_meter_name="app.pipelines")
    assert sdk.tree().count(("pipeline.stage", "pipeline.run")) == 2
    assert ("invoke_agent", "pipeline.stage") in sdk.tree()
    assert dict(sdk.span("pipeline.run").attributes) == {
        "pipeline_name": "p",
        "outcome": "Succeeded",
    }
    assert dict(sdk.spans("pipeline.stage")[0].attributes) == {
        "pipeline_name": "p",
        "stage_name": "draft",
        "phase_name": "(none)",
        "outcome": "Succeeded",
        "termination_cause": "NaturalCompletion",
    }
    assert {each.scope.name for each in sdk.scopes()} == {"app.agents", "app.pipelines"}
    assert sdk.span("pipeline.run").instrumentation_scope.name == "app.pipelines"
    assert sdk.span("invoke_agent").instrumentation_scope.name == "app.agents"
    renamed = await observed(mixed(), tracer_name="a", pipeline_tracer_name="b")
    assert {span.instrumentation_scope.name for span in renamed.spans()} == {"a", "b"}


@pytest.mark.parametrize(
    ("ending", "cause", "tokens"),
    [("invalid", "Failed", 40), ("raises", "Failed", 20), ("cancelled", "Cancelled", 20)],
)
async def test_a_stage_that_ends_badly_is_recorded_with_all_its_tokens(ending, cause, tokens):
    agent = Agent(ScriptedModel([call("search"), "x"], repeat=True), tools=[search])

    async def work(context):
        await agent.run("go")
        if ending == "raises":
            raise OSError
        if ending == "cancelled":
            task.cancel()
            await asyncio.sleep(60)

    sdk = Sdk()
    with otel.attach(sdk.tracers, sdk.meters):
        stage = Stage("s", work, validate=lambda _: False, max_attempts=2)
        task = asyncio.create_task(Pipeline("p", [stage]).run())
        await asyncio.wait([task])
        await agent.run("outside any stage")
    completed = sdk.values("pipeline.stage.completed", "outcome", "termination_cause")
    assert completed == {("Failed", cause): 1}
    assert sdk.values("pipeline.stage.tokens", "token_kind")["input",] == tokens
    assert sdk.values("pipeline.stage.tool.failed") == {(): tokens // 20}
    assert sdk.values("pipeline.run.duration", "outcome", of="count") == {("Failed",): 1}
    assert sdk.span("pipeline.stage").attributes["termination_cause"] == cause
    assert not sdk.span("pipeline.run").status.is_ok
