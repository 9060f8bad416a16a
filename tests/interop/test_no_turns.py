"""Embeddings, text completions and images answer to limits on spending, but are no turns."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import httpx2
import openai
import pytest

import beam_agent
from beam_agent import Agent, Budget, Guardrails, RunError, interop
from beam_agent.models import Prices
from beam_agent.testing import ScriptedModel, call
from tests.support import wire

MODEL = "text-embedding-3-small"  # Listed at $0.02 for a million tokens.
VECTORS = {"data": [{"embedding": [0.5], "index": 0}], "model": MODEL}
BILLED = {**VECTORS, "usage": {"prompt_tokens": 1000, "total_tokens": 1000}}
ASKED = {"model": MODEL, "input": "Hi"}


def client(reply=BILLED, sent=None, kind=interop.Client, **options):
    def handle(request):
        if sent is not None:
            sent.append(json.loads(request.content))
        return httpx2.Response(200, json=reply)

    return kind(transport=httpx2.MockTransport(handle), base_url="http://mock.invalid", **options)


async def test_they_are_charged_unchanged_and_are_no_turns():
    sent, budget = [], Budget(max_cost_usd=1, max_tokens=5000)
    http = client(sent=sent, kind=interop.AsyncClient)
    async with (
        openai.AsyncOpenAI(api_key="k", base_url=http.base_url, http_client=http) as sdk,
        interop.guard(guardrails=Guardrails(max_iterations=1), budget=budget) as scope,
    ):
        for _ in range(3):
            reply = await sdk.embeddings.create(**ASKED, encoding_format="float")
            assert reply.data[0].embedding == [0.5]
    assert sent == [{**ASKED, "encoding_format": "float"}] * 3
    assert (scope.run.iterations, scope.run.usage.total_tokens) == (0, 3000)
    assert scope.run.usage.complete and await budget.spent_usd() == pytest.approx(0.00006)


@pytest.mark.parametrize("pinned", [False, True])
def test_a_limit_that_refuses_one_stops_the_block(pinned):
    sent, guard = [], interop.guard(budget=Budget(max_tokens=2000, name="all"))
    with pytest.raises(RunError) as raised, guard, ThreadPoolExecutor(1) as pool:  # noqa: SIM117
        with client(sent=sent, pinned=pinned) as http:
            each = pool.map if pinned else map
            replies = list(each(lambda _: http.post("embeddings", json=ASKED), range(4)))
    assert ([reply.status_code for reply in replies], len(sent)) == ([200, 200, 403, 403], 2)
    run = raised.value.run
    assert (run.error_type, run.rejection.budget) == ("max_total_tokens_reached", "all")


def test_a_cost_limit_needs_their_price():
    with pytest.raises(RunError, match="needs a price for 'own'"), client() as http:  # noqa: SIM117
        with interop.guard(guardrails=Guardrails(max_cost_usd=1)):
            http.post("embeddings", json={**ASKED, "model": "own"})


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("embeddings", {"input": ["word " * 500] * 2}),
        ("embeddings", {"input": [list(range(50_000, 50_500))] * 2}),
        ("embeddings", {"input": list(range(1000))}),
        ("models/m:embedContent", {"content": {"parts": [{"text": "word " * 1000}]}}),
        ("models/m:batchEmbedContents", {"requests": [{"content": "word " * 500}] * 2}),
    ],
)
def test_without_usage_they_are_charged_by_estimate(path, body):
    with client(VECTORS) as http, interop.guard(budget=Budget(max_tokens=1200)) as scope:
        assert http.post(path, json=body).json() == VECTORS
    assert scope.run.usage.estimated_tokens == pytest.approx(1000, rel=0.1)


async def test_a_tool_spends_on_them_under_its_runs_budget():
    def look_up() -> int:
        with client() as http:
            return http.post("embeddings", json=ASKED).status_code

    budget = Budget(max_tokens=10_000)
    model = ScriptedModel([call("look_up"), "Found."])
    run = await Agent(model, tools=[look_up], budget=budget).run("Go.")
    assert run.usage.total_tokens == await budget.spent_tokens() == 1030


@pytest.mark.parametrize(
    ("path", "model", "limit", "cost"),
    [
        ("completions", "gpt-3.5-turbo-instruct", 4000, 0.0035),
        ("images/generations", "gpt-image-1.5", 10_000, 0.037),
    ],
)
async def test_completions_and_images_are_charged_until_a_budget_stops_them(
    path, model, limit, cost
):
    sent, asked = [], {"model": model, "prompt": "A cat", "max_tokens": 1000}
    budget = Budget(max_tokens=limit, max_cost_usd=1)
    http = client({"usage": {"input_tokens": 1000, "output_tokens": 1000}}, sent)
    with pytest.raises(RunError, match="max_total_tokens"), http, interop.guard(budget=budget):
        statuses = [http.post(path, json=asked).status_code for _ in range(3)]
    assert (statuses, sent) == ([200, 200, 403], [asked] * 2)
    assert await budget.spent_usd() == pytest.approx(2 * cost)


@pytest.mark.parametrize("cap", [5000, None])
def test_completions_of_several_prompts_share_what_is_left(cap):
    sent, asked = [], {"prompt": ["a", "b"], "n": 2, "max_tokens": cap}
    with client(sent=sent) as http, interop.guard(guardrails=Guardrails(max_total_tokens=2000)):
        http.post("completions", json=asked)
    assert 450 < sent[0]["max_tokens"] < 500


def test_a_cap_never_lengthens_a_completion_on_openai():
    sent = []
    with client(sent=sent) as http, interop.guard(budget=Budget(max_tokens=2000)):
        http.post("https://api.openai.com/v1/completions", json={"prompt": "Hi"})
    assert sent == [{"prompt": "Hi"}]


@pytest.mark.parametrize(("limit", "stops"), [(300, True), (3000, False)])
def test_a_completion_that_our_cap_cuts_off_stops_the_block(limit, stops):
    usage = {"prompt_tokens": 1, "completion_tokens": 290}
    http = client({"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage})
    guard = interop.guard(guardrails=Guardrails(max_total_tokens=limit))
    with pytest.raises(RunError) if stops else nullcontext(), http, guard:
        status = http.post("completions", json={"prompt": "Hi", "max_tokens": 500}).status_code
    assert status == (403 if stops else 200)


@pytest.mark.parametrize("path", ["completions", "chat/completions"])
def test_a_request_that_only_our_cap_makes_too_long_goes_again_without_it(path):
    def handle(request):
        caps.append(json.loads(request.content).get("max_tokens"))
        error = {"message": "This model's maximum context length is 4097 tokens."}
        refusal = httpx2.Response(400, json={"error": error})
        return refusal if caps[-1] else httpx2.Response(200, json=wire.whole("chat", "Hi"))

    caps, body = [], {"prompt": "Hi", "messages": []}
    with (
        interop.Client(transport=httpx2.MockTransport(handle)) as http,
        interop.guard(budget=Budget(max_tokens=10_000)),
    ):
        assert http.post(f"http://small.invalid/{path}", json=body).status_code == 200
    assert [bool(cap) for cap in caps] == [True, False]


def test_images_without_usage_are_charged_the_room_that_they_held():
    http = client({"data": [{"url": "a"}, {"url": "b"}]})
    with http, interop.guard(budget=Budget(max_tokens=20_000)) as scope:
        http.post("images/generations", json={"prompt": "A cat", "n": 2})
    assert scope.run.usage.estimated_tokens == pytest.approx(14_000, abs=20)


@pytest.mark.filterwarnings("ignore:deprecated")
@pytest.mark.parametrize("reports", [True, False])
def test_a_streamed_completion_is_passed_on_and_charged(reports):
    def handle(request):
        assert json.loads(request.content)["stream_options"] == {"include_usage": True}
        usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 100}}
        events = [{"choices": [{"text": " word"}]}] * 100 + [usage] * reports
        body = "".join(f"data: {each}\n\n" for each in [*map(json.dumps, events), "[DONE]"])
        return httpx2.Response(200, text=body, headers={"content-type": "text/event-stream"})

    with (
        interop.Client(transport=httpx2.MockTransport(handle)) as http,
        openai.OpenAI(api_key="k", base_url="http://mock.invalid", http_client=http) as sdk,
        interop.guard(budget=Budget(max_tokens=2000)) as scope,
    ):
        chunks = sdk.completions.create(model="m", prompt="Hi", max_tokens=200, stream=True)
        assert "".join(each.choices[0].text for each in chunks) == " word" * 100
    usage = scope.run.usage
    assert (usage.total_tokens or usage.estimated_tokens) == pytest.approx(105, rel=0.3)


def test_none_is_sent_once_another_limit_has_stopped_the_block():
    sent, chat = [], {"messages": []}
    guard = interop.guard(guardrails=Guardrails(max_iterations=1))
    with pytest.raises(RunError), client(wire.whole("chat", "Hi"), sent) as http, guard:
        for path, body in [("chat/completions", chat)] * 2 + [("embeddings", ASKED)]:
            status = http.post(path, json=body).status_code
    assert (status, sent) == (403, [chat])


async def test_a_request_of_unknown_cost_under_a_cost_limit_is_logged_once(caplog):
    with client() as http, interop.guard(guardrails=Guardrails(max_cost_usd=1)) as scope:
        for _ in range(2):
            http.post("http://voices.invalid/audio/speech", json={"input": "A cat"})
    await beam_agent.drain()
    assert caplog.text.count("a request to voices.invalid") == 1
    assert not scope.run.usage.complete


async def test_so_is_one_by_a_task_that_outlives_its_run(caplog):
    async def paint():
        await ended.wait()
        with client() as http:
            http.post("http://late.invalid/audio/speech", json={"input": "A cat"})

    async def start() -> None:
        tasks.append(asyncio.create_task(paint()))

    tasks, ended = [], asyncio.Event()
    model = ScriptedModel([call("start"), "Started."], prices=Prices(1, 1))
    assert (await Agent(model, tools=[start], budget=Budget(max_cost_usd=1)).run("Go.")).ok
    ended.set()
    await tasks[0]
    await beam_agent.drain()
    assert "a request to late.invalid" in caplog.text
