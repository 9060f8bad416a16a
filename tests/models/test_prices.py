import pytest
from genai_prices import Usage as ListedUsage
from genai_prices import calc_price

from beam_agent import Guardrails
from beam_agent.models import Prices
from tests.support import wire
from tests.support.checks import python


def reply(format, given, cached, made, written=0):
    body = wire.whole(format, "hi", tokens=(given, made))
    if format == "anthropic":
        body["usage"].update(
            input_tokens=given - cached - written,
            cache_read_input_tokens=cached,
            cache_creation_input_tokens=written,
        )
    else:
        details = "prompt_tokens_details" if format == "chat" else "input_tokens_details"
        body["usage"][details] = {"cached_tokens": cached}
    return body


async def test_cached_input_is_counted_and_priced_alike_in_every_format(
    format, server, agent_for, seen
):
    server.script = [reply(format, 1000, 900, 50)]
    usage = (await agent_for(format, prices=Prices(2, 10, cached=0.2)).run("go")).usage
    assert (usage.input_tokens, usage.cached_tokens, usage.cost_nano_usd) == (1000, 900, 880_000)
    assert seen.named("model.stop")[0].measurements["cost_nano_usd"] == 880_000


@pytest.mark.parametrize("given", [1000, 200_000, 200_001, 300_000])
@pytest.mark.parametrize(
    ("format", "vendor", "name", "written"),
    [("chat", "openai", "gpt-5-mini", 0), ("anthropic", "anthropic", "claude-sonnet-4-5", 50)],
)
async def test_listed_prices_agree_with_the_lists_own_sums(
    format, vendor, name, written, given, server, agent_for
):
    server.script = [reply(format, given, 900, 70, written)]
    usage = ListedUsage(
        input_tokens=given, cache_read_tokens=900, cache_write_tokens=written, output_tokens=70
    )
    expected = calc_price(usage, name, provider_id=vendor).total_price
    assert (await agent_for(format, name).run("go")).usage.cost_usd == pytest.approx(
        float(expected)
    )


@pytest.mark.parametrize(("prices", "cost"), [(None, 0), (Prices(1, 1), 0.000015)])
async def test_a_cost_that_the_server_reports_counts_unless_the_user_has_prices(
    prices, cost, server, agent_for
):
    body = wire.whole("chat", "hi")
    server.script = [{**body, "usage": {**body["usage"], "cost": 0}}]
    assert (await agent_for(name="gpt-5-mini", prices=prices).run("go")).usage.cost_usd == cost


async def test_an_unlisted_model_has_no_cost_and_takes_no_cost_limit(server, agent_for):
    assert (await agent_for(name="home-made").run("go")).usage.cost_usd is None
    server.requests.clear()
    run = await agent_for(name="home-made", agent={"guardrails": Guardrails(max_cost_usd=1)}).run(
        "go"
    )
    assert (run.error_type, server.requests) == ("startup_failed", [])


def test_the_list_is_loaded_off_the_event_loop(server):
    program = """
        import asyncio, sys, threading
        from beam_agent import Agent
        from beam_agent.models import OpenAIChat
        def spy(event, args):
            if event == "import" and args[0] == "genai_prices":
                print(threading.current_thread() is threading.main_thread())
        sys.addaudithook(spy)
        agent = Agent(OpenAIChat("gpt-5-mini", base_url=sys.argv[1]))
        print(asyncio.run(agent.run("go")).usage.cost_usd)
    """
    assert python(program, server.url).stdout.split() == ["False", "1.25e-05"]
