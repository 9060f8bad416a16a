import os

import pytest
from genai_prices import Usage as ListedUsage
from genai_prices import calc_price
from genai_prices.data_snapshot import get_snapshot

from beam_agent import Agent, Guardrails
from beam_agent.models import Ollama, Prices
from tests.models.conftest import without_gemini
from tests.support import wire
from tests.support.checks import MARKER, python


def reply(format, given, cached, made, written=0):
    body = wire.whole(format, "hi", tokens=(given, made))
    if format == "anthropic":
        body["usage"].update(
            input_tokens=given - cached - written,
            cache_read_input_tokens=cached,
            cache_creation_input_tokens=written,
        )
    elif format == "gemini":
        body["usageMetadata"]["cachedContentTokenCount"] = cached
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


def listed(model, provider="openai", terms=None, **counts):
    usage = ListedUsage(**{"input_tokens": 1000, "output_tokens": 100, **counts})
    return float(calc_price(usage, model, provider_id=provider, price_context=terms).total_price)


def answer(format, stream=False, usage=None, **fields):
    """A reply of 1,000 and 100 tokens, with further fields wherever the format has its model."""
    if stream:
        sent = wire.events(format, ["hi"], tokens=(1000, 100))
        holders = [e.get("response") or e.get("message") or e for e in sent if e != "[DONE]"]
    else:
        sent = wire.whole(format, "hi", tokens=(1000, 100))
        holders = [sent]
    for holder in holders:
        holder.update(fields)
        if holder.get("usage"):
            holder["usage"].update(usage or {})
    return sent


@pytest.fixture
def usage_of(server, agent_for):
    async def run(format, name, sent, **options):
        server.script = [sent]
        run = await agent_for(format, name, stream=isinstance(sent, list), **options).run("go")
        assert run.ok, run.error
        return run.usage

    return run


@pytest.mark.parametrize("tier", ["default", "flex", "priority"])
async def test_a_resellers_dearer_tier_is_estimated_at_its_makers_price(tier, usage_of):
    sent = answer("chat", False, model="gpt-5-2025-08-07", service_tier=tier)
    resold, own = [await usage_of("chat", "gpt-5", sent, provider=by) for by in ("azure", "openai")]
    assert resold.cost_usd == pytest.approx(listed("gpt-5", "azure"))
    assert resold.complete == (tier != "priority")
    charged = resold.cost_nano_usd + (resold.estimated_cost_nano_usd or 0)
    assert charged == max(own.cost_nano_usd, resold.cost_nano_usd)


async def test_a_cost_limit_allows_for_a_resellers_dearer_tier(server, agent_for):
    options = {"agent": {"guardrails": Guardrails(max_cost_usd=0.05)}}
    options["settings"], server.script = {"service_tier": "priority"}, [answer("chat", False)] * 2
    for provider in "azure", "openai":
        await agent_for("chat", "gpt-5", provider=provider, **options).run("go")
    resold, own = [request.body["max_tokens"] for request in server.requests]
    assert resold == own < 2500


@pytest.mark.parametrize("asked", ["my-deployment", "gpt-4o-mini"])
@without_gemini
async def test_a_call_costs_what_the_model_that_answered_does(format, stream, asked, usage_of):
    name = "claude-sonnet-4-6" if format == "anthropic" else "gpt-5-2025-08-07"
    usage = await usage_of(format, asked, answer(format, stream, model=name), provider="azure")
    assert usage.cost_usd == pytest.approx(listed(name, "azure"))


@pytest.mark.parametrize("name", [None, "", 7, {}, ["gpt-5"], "gpt-5" * 10_000], ids=type)
async def test_an_odd_name_in_a_reply_leaves_the_price_of_what_was_asked_for(name, usage_of):
    usage = await usage_of("chat", "gpt-5", answer("chat", model=name))
    assert usage.cost_usd == pytest.approx(listed("gpt-5"))


@pytest.mark.parametrize(
    ("label", "provider", "name", "answered"),
    [
        ("groq", "groq", "openai/gpt-oss-120b", "gpt-4o"),
        ("azure.ai.openai", "azure", "phi-4", "phi-4"),
        ("gcp.gemini", "google", "gemini-2.5-flash", "gemini-2.5-flash"),
        ("x_ai", "x-ai", "grok-3", "grok-3"),
        ("perplexity", "perplexity", "sonar", "sonar"),
        ("our-gateway", "openai", "gpt-5.2-20251211", "m"),
    ],
)
async def test_the_provider_chooses_the_list(label, provider, name, answered, usage_of):
    usage = await usage_of("chat", name, answer("chat", model=answered), provider=label)
    assert usage.cost_usd == pytest.approx(listed(name, provider))


@pytest.mark.parametrize("provider", ["openai", "anthropic", "azure", "google", "groq"])
async def test_each_listed_model_costs_what_the_list_says(provider, server, agent_for):
    agent = agent_for(provider=provider)
    for model in get_snapshot().find_provider(None, provider, None).models:
        if isinstance(model.prices, list) or not model.prices.input_mtok:
            continue  # A price that depends on the clock could change between the two sums.
        if model.is_match(model.id):
            server.script = [answer("chat", model=model.id)]
            server.requests.clear()
            cost = (await agent.run("go")).usage.cost_usd
            assert cost == pytest.approx(listed(model.id, provider)), model.id


@pytest.mark.parametrize("format", ["chat", "responses"])
@pytest.mark.parametrize(
    ("asked", "said", "billed"),
    [("auto", "flex", "flex"), ("priority", "default", "default"), ("priority", None, "priority")],
)
async def test_the_tier_that_served_a_call_is_billed(format, stream, asked, said, billed, usage_of):
    sent = answer(format, stream, service_tier=said)
    usage = await usage_of(format, "gpt-5", sent, settings={"service_tier": asked})
    assert usage.cost_usd == pytest.approx(listed("gpt-5", terms={"service_tier": billed}))


async def test_claudes_speed_and_searches_are_billed(stream, usage_of):
    extras = {"speed": "fast", "server_tool_use": {"web_search_requests": 2}}
    usage = await usage_of("anthropic", "claude-opus-4-8", answer("anthropic", stream, extras))
    expected = listed("claude-opus-4-8", "anthropic", {"speed": "fast"}, web_searches=2)
    assert usage.cost_usd == pytest.approx(expected)


async def test_a_responses_searches_are_billed_and_opened_pages_are_not(stream, usage_of):
    output = [
        {"type": "web_search_call", "action": {"type": "search"}},
        {"type": "web_search_call"},
        {"type": "web_search_call", "action": {"type": "open_page"}},
        {"type": "file_search_call"},
        *wire.whole("responses", "hi")["output"],
    ]
    usage = await usage_of("responses", "gpt-5", answer("responses", stream, output=output))
    assert usage.cost_usd == pytest.approx(listed("gpt-5", web_searches=2, storage_searches=1))


def iteration(kind, model=None, made=100):
    return {"type": kind, "model": model, "input_tokens": 1000, "output_tokens": made}


SONNET, OPUS = "claude-sonnet-4-6", "claude-opus-4-8"


@pytest.mark.parametrize(
    ("steps", "aside"),
    [
        ([iteration("compaction"), iteration("message")], [SONNET]),
        ([iteration("advisor_message", OPUS), iteration("message"), None], [OPUS]),
        ([iteration("message", OPUS), iteration("fallback_message", SONNET)], [OPUS]),
        ([iteration("message", OPUS, made=0), iteration("fallback_message", SONNET)], []),
    ],
)
async def test_work_outside_claudes_totals_is_charged_once(steps, aside, stream, usage_of):
    sent = answer("anthropic", stream, {"iterations": steps})
    usage = await usage_of("anthropic", SONNET, sent)
    assert usage.cost_usd == pytest.approx(sum(listed(m, "anthropic") for m in [SONNET, *aside]))
    assert (usage.total_tokens, usage.estimated_tokens or 0) == (1100, 1100 * len(aside))
    own = await usage_of("anthropic", SONNET, sent, prices=Prices(1, 1))
    assert own.cost_nano_usd == 1_100_000 * (1 + len(aside))


@pytest.mark.parametrize(
    ("stated", "cost"),
    [
        ({"cost": 0.5, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.1),
        ({"cost": 0, "is_byok": True}, None),
        ({"cost": {"total_cost": 0.25}}, 0.25),
        ({"cost_in_usd_ticks": 30_000_000_000}, 3),
        ({"cost": -1}, None),
    ],
)
@without_gemini
async def test_a_stated_cost_is_read_in_each_servers_terms(format, stated, cost, usage_of):
    assert (await usage_of(format, "m", answer(format, usage=stated))).cost_usd == cost


@pytest.mark.parametrize(
    ("said", "counts"),
    [
        ({"num_cached_tokens": 8, "prompt_tokens_details": {"cached_tokens": 0}}, (1000, 100, 8)),
        ({"cache_read_input_tokens": 800}, (1000, 100, 800)),
        ({"cache_read_input_tokens": 5000, "total_tokens": 6100}, (6000, 100, 5000)),
        ({"cache_read_input_tokens": 800, "total_tokens": 1900}, (1800, 100, 800)),
        ({"citation_tokens": 30, "reasoning_tokens": 20}, (1000, 150, None)),
        ({"reasoning_tokens": 20}, (1000, 100, None)),
    ],
)
async def test_counts_are_read_by_each_servers_names(said, counts, stream, usage_of):
    usage = await usage_of("chat", "m", answer("chat", stream, said))
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == counts


async def test_groqs_streamed_usage_is_read(usage_of):
    groq = {"usage": {"prompt_tokens": 7, "completion_tokens": 2}}
    sent = [{**wire.chunk("stop", content="hi"), "x_groq": groq}]
    assert (await usage_of("chat", "m", sent)).total_tokens == 9


async def test_zeros_at_a_streams_end_do_not_erase_its_prompt(usage_of):
    sent = answer("anthropic", stream=True)
    sent[-2]["usage"] = {"input_tokens": 0, "output_tokens": 100}
    assert (await usage_of("anthropic", "m", sent)).total_tokens == 1100


async def test_a_cap_allows_for_the_tier_and_for_the_model_that_last_answered(server, agent_for):
    async def cap(agent):
        await agent.run("go")
        body = server.requests[-1].body
        return body.get("max_tokens") or body["max_completion_tokens"]

    server.script = [answer("chat", model="gpt-5")] * 4
    limited = {"guardrails": Guardrails(max_cost_usd=0.01)}
    standard = await cap(agent_for(name="gpt-5", agent=limited))
    priority = agent_for(name="gpt-5", agent=limited, settings={"service_tier": "priority"})
    assert await cap(priority) == pytest.approx(standard / 2, rel=0.05)
    misnamed = agent_for(name="gpt-5-mini", agent=limited)
    assert await cap(misnamed) > standard
    assert await cap(misnamed) == standard


@pytest.mark.parametrize(
    ("said", "shown"),
    [(SONNET.upper(), SONNET), (f"{SONNET}-{MARKER}", SONNET), (MARKER, None)],
)
async def test_an_event_names_the_answering_model_in_the_lists_words(said, shown, usage_of, seen):
    await usage_of("anthropic", "m", answer("anthropic", model=said))
    assert seen.named("model.stop")[0].metadata.get("response_model") == shown


@pytest.mark.parametrize("window", [1500, 4096, 5000])
async def test_a_truncated_prompt_does_not_defeat_the_context_limit(window, server):
    def read() -> str:
        return "abcd" * 2100

    sizes = [min(20 + 2020 * turn, window) for turn in range(9)]
    calls = [wire.whole("chat", "", [(f"c{n}", "read", {})], (sizes[n], 5)) for n in range(8)]
    server.script = [*calls, wire.whole("chat", "done", tokens=(window, 5))]
    limits = Guardrails(max_context_tokens=8000)
    run = await Agent(Ollama("m", base_url=server.url), tools=[read], guardrails=limits).run("go")
    assert run.ok
    assert max(len(str(request.body["messages"])) for request in server.requests) < 4 * 10_000


@pytest.mark.parametrize(
    ("answered", "free"), [("deepseek/deepseek-r1", True), ("openai/gpt-5-mini", False)]
)
async def test_a_free_model_is_free_unless_another_answered(answered, free, usage_of):
    sent = answer("chat", model=answered)
    usage = await usage_of("chat", "deepseek/deepseek-r1:free", sent, provider="openrouter")
    assert usage.cost_usd == (0 if free else pytest.approx(listed(answered, "openrouter")))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_the_list_loads_leaves_the_child_its_prices(server):
    program = """
        import os, sys, warnings
        from beam_agent import Agent, Guardrails
        from beam_agent.models import OpenAIChat
        agent = Agent(OpenAIChat("gpt-5", base_url=sys.argv[1]))
        while "genai_prices" not in sys.modules:
            agent.run_sync("go", guardrails=Guardrails(max_execution_time_ms=20))
        warnings.simplefilter("ignore")  # Of forking with threads, which is the point.
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        run = agent.run_sync("go", guardrails=Guardrails(max_execution_time_ms=40_000))
        os._exit(not run.usage.cost_usd)
    """
    done = python(program, server.url)
    assert done.returncode == 0, done.stderr
