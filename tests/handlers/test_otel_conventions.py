import pytest
from beam_agent.handlers import otel
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.semconv.attributes import error_attributes, server_attributes
from opentelemetry.semconv.version import __version__
from yarl import URL

from beam_agent import Agent, Guardrails
from beam_agent.models import AnthropicMessages
from tests.support import wire
from tests.support.checks import add
from tests.support.otel import Sdk

MODULES = gen_ai_attributes, gen_ai_metrics, error_attributes, server_attributes
RELEASED = {v for module in MODULES for k, v in vars(module).items() if k.isupper()}
OUTDATED = tuple(map(int, __version__.partition("b")[0].split("."))) < (0, 67)
OURS = {"gen_ai.invoke_agent.duration", "gen_ai.execute_tool.duration", "outcome"}


@pytest.fixture
def observe(server):
    """Return what a run with a failing tool call and a streamed answer exports."""

    async def run(**options):
        answer = wire.events("anthropic", ["3"])
        answer[0]["message"]["model"] = "claude-sonnet-4-6"
        answer[0]["message"]["usage"].update(
            cache_read_input_tokens=1,
            cache_creation_input_tokens=1,
            output_tokens_details={"thinking_tokens": 1},
        )
        server.script = [wire.events("anthropic", calls=[("c", "add", {})]), answer]
        model, sdk = AnthropicMessages("m", base_url=server.url, stream=True), Sdk()
        with otel.attach(sdk.tracers, sdk.meters):
            assert (await Agent(model, tools=[add], name="calc", **options).run("go")).ok
        return sdk

    return run


@pytest.mark.skipif(OUTDATED, reason="the oldest SDK that we support pins older conventions")
async def test_names_are_those_of_the_released_conventions(observe):
    sdk = await observe()
    points = [point for name in sdk.metrics() for point in sdk.points(name)]
    names = {*sdk.metrics(), *(key for each in (*sdk.spans(), *points) for key in each.attributes)}
    assert {name for name in names - RELEASED if not name.startswith("beam_agent.")} == OURS
    operations = {span.attributes.get("gen_ai.operation.name") for span in sdk.spans()} - {None}
    assert operations <= {each.value for each in gen_ai_attributes.GenAiOperationNameValues}


@pytest.mark.parametrize("limit", [None, 2000])
async def test_a_chat_span_has_its_server_its_cap_and_a_listed_model(limit, observe, server):
    sdk = await observe(guardrails=Guardrails(max_total_tokens=limit))
    first, second = (span.attributes for span in sdk.spans("chat m"))
    url = URL(server.url)
    assert (first["server.address"], first["server.port"]) == (url.host, url.port)
    assert first["gen_ai.request.max_tokens"] == server.requests[0].body["max_tokens"]
    assert "gen_ai.response.model" not in first
    assert second["gen_ai.response.model"] == "claude-sonnet-4-6"
