"""Gemini's own format. What it shares with the others is in the suites that run over them all."""

import asyncio
import json
import pickle
import threading
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import genai_prices
import pytest
from aiohttp import web
from google import genai
from google.genai import types
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from beam_agent import (
    Agent,
    Budget,
    File,
    Guardrails,
    Message,
    ProviderTool,
    Request,
    TextDelta,
    ToolCall,
)
from beam_agent.models import Gemini, OpenAIChat, Prices, Retry
from tests.support import wire
from tests.support.checks import add
from tests.support.server import fails, says
from tests.support.wire import gemini

STAND_IN = "skip_thought_signature_validator"
KEY = "AIza-not-a-real-key"


def call(a, b, signature=None, **fields):
    part = {"functionCall": {"name": "add", "args": {"a": a, "b": b}, **fields}}
    return signed(part, signature) if signature else part


def signed(part, signature):
    return {**({"text": part} if isinstance(part, str) else part), "thoughtSignature": signature}


def replying(stream, *parts, **options):
    """The reply whole, or with a chunk for each part and an empty one to end it."""
    if not stream:
        return gemini(*parts, **options)
    return [*(gemini(part, finish=None, tokens=(99, 0)) for part in parts), gemini("", **options)]


def using(reply, model="m", **usage):
    return {**reply, "modelVersion": model, "usageMetadata": usage}


def refuses(code, status, message, *details):
    return fails(code, {"code": code, "message": message, "status": status, "details": details})


def contents(server, index=-1):
    return server.requests[index].body["contents"]


@pytest.fixture
def agent_for(server):
    def make(name="m", attempts=1, agent=None, **options):
        model = Gemini(name, **{"base_url": server.root, **options})
        retry = Retry(attempts, initial_delay_s=0)
        return Agent(model, **{"tools": [add], "policies": [retry], **(agent or {})})

    return make


async def test_a_request_is_the_one_that_the_sdk_makes(stream, server, agent_for):
    config = {"temperature": 0.5, "top_k": 3.0, "max_output_tokens": 99, "service_tier": "flex"}
    server.default = says("ok")
    agent = agent_for(stream=stream, api_key=KEY, settings=config, agent={"instructions": "Add."})
    assert (await agent.run("go")).ok
    (function,) = server.requests[0].body["tools"][0]["functionDeclarations"]
    config.update(system_instruction="Add.", tools=[{"function_declarations": [function]}])
    options = {"base_url": server.root, "api_version": "v1beta"}
    with genai.Client(api_key=KEY, http_options=options) as client:
        ask = client.models.generate_content_stream if stream else client.models.generate_content
        list(ask(model="m", contents="go", config=config))
    ours, theirs = server.requests
    assert (ours.path, ours.headers["x-goog-api-key"]) == (theirs.path, KEY)
    del theirs.body["systemInstruction"]["role"]  # The server ignores it.
    for body in ours.body, theirs.body:  # The SDK spells some inner fields in snake case.
        body["tools"] = list(map(types.Tool.model_validate, body["tools"]))
    assert ours.body == theirs.body


async def test_parallel_calls_without_ids_are_answered_in_order(stream, server, agent_for):
    parts = [call(1, 2, "U0lH"), call(3, 4), call(5, 6)]
    server.script = [replying(stream, *parts), says("done")]
    agent = agent_for(stream=stream)
    run = await agent.run("go")
    goal, reply, *results, answer = run.messages
    assert len({each.id for each in reply.tool_calls}) == 3
    await agent.run("more", history=[goal, reply, *reversed(results), answer])
    for index in 1, 2:
        assert contents(server, index)[1] == {"role": "model", "parts": parts}
        assert contents(server, index)[2]["parts"] == [
            {"functionResponse": {"name": "add", "response": {"output": text}}}
            for text in ("3", "7", "11")
        ]


async def test_geminis_own_ids_go_back_even_if_it_repeats_them(server, agent_for):
    server.script = [gemini(call(1, 2, id="x"), call(3, 4, id="x")), says("done")]
    assert (await agent_for().run("go")).tool_calls == 2
    results = [part["functionResponse"] for part in contents(server)[2]["parts"]]
    assert [(r["id"], r["response"]["output"]) for r in results] == [("x", "3"), ("x", "7")]


async def test_thoughts_stay_out_of_the_answer_and_signatures_stay_in_place(server, agent_for):
    thoughts = [{"text": text, "thought": True} for text in ("Hm", "m.")]
    parts = [*thoughts, signed("It ", "QQ=="), "is ", "", "42.", signed("", "Qg==")]
    server.script = [replying(True, *parts)]
    *items, run = [item async for item in agent_for().stream("go")]
    assert "".join(i.text for i in items if isinstance(i, TextDelta)) == run.answer == "It is 42."
    await agent_for().run("more", history=type(run).from_json(run.to_json()).messages)
    assert contents(server, 1)[1]["parts"] == [
        {"text": "Hmm.", "thought": True},
        signed("It ", "QQ=="),
        {"text": "is 42."},
        signed("", "Qg=="),
    ]


async def test_parts_that_gemini_would_refuse_do_not_go_back(server, agent_for):
    video = signed({"toolCall": {"toolType": "MEDIA_PROCESSING"}}, "QQ==")
    server.script = [gemini({}, video, {"thoughtSignature": "Qg=="}, {"text": None}, "ok")]
    await agent_for().run("more", history=(await agent_for().run("go")).messages)
    assert contents(server, 1)[1]["parts"] == [signed("", "Qg=="), {"text": "ok"}]


FOREIGN = [
    Message("assistant", "Welcome."),
    Message("assistant", "", [ToolCall("toolu_1", "add", "{broken"), ToolCall("toolu_2", "add")]),
    Message("tool", "", tool_call_id="toolu_1"),
    Message("tool", '{"$ref": "#/x"}', tool_call_id="toolu_2"),
]


async def test_another_models_history_meets_geminis_rules(server, agent_for):
    await agent_for("gemini-3.6-flash").run("go", history=FOREIGN)
    _, reply, results, goal = sent = contents(server, 0)
    assert [each["role"] for each in sent] == ["user", "model", "user", "user"]
    bare = {"functionCall": {"name": "add", "args": {}}}
    assert reply["parts"] == [{"text": "Welcome."}, signed(bare, STAND_IN), bare]
    assert len(results["parts"]) == 2 and goal["parts"] == [{"text": "go"}]


async def test_an_older_model_gets_the_stand_in_once_it_asks_for_one(server, agent_for):
    missing = "Function call is missing a thought_signature in functionCall parts."
    server.script = [refuses(400, "INVALID_ARGUMENT", missing), says("ok"), says("ok")]
    agent = agent_for("gemini-2.5-flash")
    for _ in range(2):
        assert (await agent.run("go", history=FOREIGN)).ok
    assert [STAND_IN in json.dumps(each.body) for each in server.requests] == [False, True, True]


async def test_a_voided_signature_gives_way_to_the_stand_in(server, agent_for):
    search = signed({"toolCall": {"toolType": "GOOGLE_SEARCH_WEB"}}, "T0xE")
    server.script = [
        gemini({"text": "Hmm.", "thought": True}, search, "Adding.", call(1, 2, "T0xE")),
        refuses(400, "INVALID_ARGUMENT", "Corrupted thought signature."),
        gemini(call(3, 4, "TkVX")),
        says("done"),
    ]
    assert (await agent_for().run("go")).answer == "done"
    assert contents(server)[1]["parts"] == [{"text": "Adding."}, call(1, 2, STAND_IN)]
    assert contents(server)[3]["parts"] == [call(3, 4, "TkVX")]


async def test_a_model_without_system_instructions_gets_them_from_the_user(server, agent_for):
    complaint = "Developer instruction is not enabled for models/gemma-3-27b-it"
    server.script = [refuses(400, "INVALID_ARGUMENT", complaint), says("ok")]
    assert (await agent_for(agent={"instructions": "Add."}).run("go")).ok
    assert contents(server) == [{"role": "user", "parts": [{"text": "Add.\n\ngo"}]}]


PNG, SONG = File(b"a picture", "image/png"), File(b"a song", "audio/mpeg")
LINKED = File.from_url("https://example.com/a.pdf")
SENT = {
    PNG: {"inlineData": {"mimeType": "image/png", "data": "YSBwaWN0dXJl"}},
    SONG: {"inlineData": {"mimeType": "audio/mpeg", "data": "YSBzb25n"}},
    LINKED: {"fileData": {"mimeType": "application/pdf", "fileUri": LINKED.url}},
}


async def ask_with(server, messages, name="m", **options):
    server.default = says("ok")
    await Gemini(name, base_url=server.root, **options).chat(Request(messages))
    for content in contents(server):
        types.Content.model_validate_json(json.dumps(content))
    return contents(server)


async def test_a_goals_files_keep_their_places(server):
    (goal,) = await ask_with(server, [Message.of("user", [PNG, "and", SONG, LINKED])])
    assert goal["parts"] == [SENT[PNG], {"text": "and"}, SENT[SONG], SENT[LINKED]]


@pytest.mark.parametrize(
    ("name", "vertex", "inside"),
    [
        ("gemini-3.6-flash", True, [PNG, LINKED]),
        ("gemini-3.6-flash", False, [PNG]),
        ("gemini-2.5-pro", True, []),
        ("an-alias-of-an-old-one", True, []),
    ],
)
async def test_a_tools_files_are_in_its_result_or_follow_it(name, vertex, inside, server):
    if "alias" in name:
        complaint = "Multimodal function responses are not supported for this model."
        server.script = [refuses(400, "INVALID_ARGUMENT", complaint)]
    messages = [
        Message("user", "go"),
        Message("assistant", "", [ToolCall("1", "look"), ToolCall("2", "add")]),
        Message.of("tool", ["Here:", *SENT], "1"),
        Message("tool", "3", tool_call_id="2"),
    ]
    _, _, results, after = await ask_with(server, messages, name, vertex=vertex)
    first, _ = (part["functionResponse"] for part in results["parts"])
    assert first.get("parts", []) == [SENT[file] for file in inside]
    assert first["response"]["output"].startswith("Here:")
    assert after["parts"][1::2] == [SENT[file] for file in SENT if file not in inside]


def test_files_that_gemini_cannot_read_are_known_beforehand():
    stored, archive = File.from_url("gs://bucket/a.pdf"), File(b"PK", "application/zip")
    keyed, vertex = Gemini("m"), Gemini("m", vertex=True)
    assert "Cloud Storage" in keyed.refuses(stored) and "takes only" in vertex.refuses(archive)
    assert not any(map(vertex.refuses, [stored, *SENT]))


class Verdict(BaseModel):
    kind: Literal["verdict"]
    score: int = Field(ge=0, lt=10)


class Tree(BaseModel):
    branches: list["Tree"]


VERDICT = '{"kind": "verdict", "score": 3}'
SEARCH, CODE = {"googleSearch": {}}, {"codeExecution": {}}


def schemas(server):
    configs = (each.body.get("generationConfig", {}) for each in server.requests)
    return [config.get("responseJsonSchema") for config in configs]


async def test_a_schema_is_sent_in_the_keywords_that_gemini_knows(stream, server, agent_for):
    server.script = [says(VERDICT)]
    agent = agent_for(stream=stream, settings={"seed": 1}, agent={"output_type": Verdict})
    assert (await agent.run("go")).output == Verdict(kind="verdict", score=3)
    config = types.GenerationConfig.model_validate(server.requests[0].body["generationConfig"])
    assert (config.seed, config.response_mime_type) == (1, "application/json")
    kind, score = config.response_json_schema["properties"].values()
    assert (kind["enum"], score["minimum"]) == (["verdict"], 0)
    assert "const" not in kind and "exclusiveMaximum" in score["description"]


@pytest.mark.parametrize(
    ("name", "agent", "given", "enforced"),
    [
        ("gemini-2.5-flash", {"tools": []}, {}, True),
        ("gemini-2.5-flash", {}, {}, False),
        ("gemini-2.5-flash", {"tools": [ProviderTool(SEARCH)]}, {}, False),
        ("gemini-helium", {"tools": [add, ProviderTool(SEARCH)]}, {}, True),
        ("gemini-helium", {}, {"response_mime_type": "application/json"}, False),
        ("gemini-helium", {"output_type": Tree}, {}, False),
    ],
)
async def test_where_a_schema_is_enforced(name, agent, given, enforced, server, agent_for):
    server.script = [says('{"branches": []}' if "output_type" in agent else VERDICT)]
    agent = agent_for(name, settings=given, agent={"output_type": Verdict, **agent})
    assert (await agent.run("go")).ok and bool(schemas(server)[0]) == enforced


@pytest.mark.parametrize(
    "complaint",
    [
        "Function calling with a response mime type: 'application/json' is unsupported",
        "The specified schema produces a constraint that has too many states for serving.",
        "Unable to submit request because controlled generation is not supported with Search tool.",
        "Request contains an invalid argument.",
    ],
)
async def test_a_refused_schema_is_left_to_the_prompt(complaint, server, agent_for):
    server.script = [refuses(400, "INVALID_ARGUMENT", complaint), says(VERDICT), says(VERDICT)]
    agent = agent_for(complaint[:3], agent={"output_type": Verdict})
    assert (await agent.run("go")).ok and (await agent.run("go")).ok
    assert list(map(bool, schemas(server))) == [True, False, False]


@pytest.mark.parametrize("choice", ["required", "add"])
async def test_the_first_turn_is_asked_for_a_call_and_not_a_schema(choice, server, agent_for):
    server.script = [gemini(call(1, 2)), says(VERDICT)]
    usual = {"function_calling_config": {"mode": "VALIDATED"}}
    agent = {"tool_choice": choice, "output_type": Verdict}
    assert (await agent_for(settings={"tool_config": usual}, agent=agent).run("go")).ok
    first, second = (each.body["toolConfig"] for each in server.requests)
    named = {"allowedFunctionNames": ["add"]} if choice == "add" else {}
    assert first == {"functionCallingConfig": {"mode": "ANY", **named}}
    assert second == {"functionCallingConfig": {"mode": "VALIDATED"}}
    assert list(map(bool, schemas(server))) == [False, True]


@pytest.mark.parametrize(
    ("name", "vertex", "ours", "circulates"),
    [
        ("m", False, 1, True),
        ("m", True, 1, False),
        ("gemini-2.5-pro", False, 1, False),
        ("m", False, 0, False),
    ],
)
async def test_googles_tools_go_beside_ours(name, vertex, ours, circulates, server, agent_for):
    server.default = says("ok")
    agent = {"tools": [*[add] * ours, ProviderTool(SEARCH)]}
    assert (
        await agent_for(name, vertex=vertex, settings={"tools": [CODE]}, agent=agent).run("go")
    ).ok
    body = server.requests[0].body
    assert body["tools"][ours:] == [SEARCH, CODE]
    assert body.get("toolConfig") == (
        {"includeServerSideToolInvocations": True} if circulates else None
    )


PARTS = st.sampled_from(
    [
        *("a", " ", "", {}, {"text": "t", "thought": True}, {"thoughtSignature": "QQ=="}),
        *(signed("b", "Qg=="), signed("", "Qw=="), call(1, 2), call(3, 4, "RA==", id="x")),
        {"executableCode": {"language": "PYTHON", "code": "1"}},
    ]
)


def test_any_reply_goes_back_in_a_form_that_gemini_takes(server):
    model = Gemini("m", base_url=server.root)

    @settings(max_examples=80)
    @given(st.lists(PARTS, max_size=6), st.booleans(), st.booleans())
    def check(parts, stream, edited):
        async def edit(request, proceed):
            reply = await proceed(request)
            return replace(reply, text="edited", tool_calls=reply.tool_calls[1:])

        server.script = [replying(stream, *parts), says("ok"), says("ok")]
        agent = Agent(model, tools=[add], model_hooks=[edit] * edited)
        assert agent.run_sync("more", history=agent.run_sync("go").messages).ok
        sent = [types.Content.model_validate_json(json.dumps(each)) for each in contents(server)]
        assert sent[0].role == sent[-1].role == "user"
        for turn, after in pairwise(sent):
            calls = [part for part in turn.parts if part.function_call]
            results = [part.function_response for part in after.parts if part.function_response]
            assert [part.function_call.id for part in calls] == [each.id for each in results]
            assert all(part.thought_signature for part in calls[:1])
            assert turn.parts and (turn.role, after.role) != ("model", "model")
            assert all(part.model_dump(exclude_none=True) for part in turn.parts)
            assert all(part.text != "" or part.thought_signature for part in turn.parts)

    check()


ENDINGS = {
    "STOP FINISH_REASON_UNSPECIFIED": ("stop", 1),
    "MAX_TOKENS CONTINUATION": ("length", 1),
    "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII IMAGE_SAFETY IMAGE_RECITATION "
    "IMAGE_PROHIBITED_CONTENT ESCALATION PUP_LIMITED_DISABLED MODEL_ARMOR": ("content_filter", 1),
    "MALFORMED_FUNCTION_CALL MALFORMED_RESPONSE UNEXPECTED_TOOL_CALL TOO_MANY_TOOL_CALLS": (
        "invalid_response",
        2,
    ),
    "OTHER IMAGE_OTHER NO_IMAGE MISSING_THOUGHT_SIGNATURE": ("invalid_response", 1),
}


@pytest.mark.parametrize(("reasons", "expected"), ENDINGS.items(), ids=lambda each: each[:9])
async def test_every_finish_reason(reasons, expected, server, agent_for):
    for reason in reasons.split():
        server.default = gemini("Half", finish=types.FinishReason[reason], finishMessage="why")
        run = await agent_for(attempts=2).run("go")
        steps = [step for step in run.trace if hasattr(step, "finish_reason")]
        assert (steps[0].finish_reason or steps[0].error_type, len(steps)) == expected, reason
        assert (run.ok, run.usage.total_tokens) == (expected[0] == "stop", 15 * len(steps))
        assert expected[0] != "invalid_response" or f"{reason} (why)" in run.error


async def test_a_blocked_prompt_is_final_and_billed(stream, server, agent_for):
    blocked = using({"promptFeedback": {"blockReason": "OTHER"}}, promptTokenCount=7)
    server.script = [[blocked] if stream else blocked]
    run = await agent_for(stream=stream, attempts=3).run("go")
    assert (run.trace[0].error_type, run.usage.total_tokens) == ("content_filter", 7)
    assert "blocked: OTHER" in run.error and len(server.requests) == 1


async def test_a_cap_that_thinking_used_up_is_a_limit_and_no_empty_reply(server, agent_for):
    async def thinks(request, body):
        cap = body["generationConfig"]["maxOutputTokens"]
        reply = {"candidates": [{"content": {"role": "model"}, "finishReason": "MAX_TOKENS"}]}
        return using(reply, promptTokenCount=50, thoughtsTokenCount=cap - 1)

    server.default = thinks
    limits = {"guardrails": Guardrails(max_total_tokens=900)}
    run = await agent_for(attempts=3, agent=limits, settings={"temperature": 0}).run("go")
    assert (run.rejection.guardrail, len(server.requests)) == ("max_total_tokens", 1)
    assert 500 < run.usage.reasoning_tokens < run.usage.total_tokens <= 900
    assert server.requests[0].body["generationConfig"]["temperature"] == 0


async def test_a_cap_beyond_the_models_range_is_dropped(server, agent_for):
    complaint = (
        "Unable to submit request because it has a maxOutputTokens value of 99000 but the "
        "supported range is from 1 (inclusive) to 65537 (exclusive)."
    )
    server.script = [refuses(400, "INVALID_ARGUMENT", complaint), says("ok")]
    request = Request([Message("user", "go")], max_output_tokens=99_000)
    assert (await Gemini("m", base_url=server.root).chat(request)).text == "ok"
    assert "generationConfig" not in server.requests[1].body


async def test_only_the_servers_own_work_goes_back_rather_than_run_twice(server, agent_for):
    work = [{"executableCode": {"code": "6*7"}}, {"codeExecutionResult": {"output": "42"}}]
    server.script = [gemini(*work), says("42")]
    assert (await agent_for().run("go")).answer == "42"
    assert [each["parts"] for each in contents(server)[1:]] == [work, [{"text": "Go on."}]]


async def test_a_picture_with_no_text_is_not_paid_for_again(server, agent_for):
    server.default = gemini({"inlineData": {"mimeType": "image/png", "data": "QQ=="}})
    run = await agent_for(attempts=3).run("draw")
    assert "generated file" in run.error and len(server.requests) == 1


async def test_a_call_in_fragments_never_runs_without_its_arguments(server, agent_for):
    server.script = [[gemini({"functionCall": {"name": "add", "willContinue": True}})]]
    run = await agent_for(stream=True).run("go")
    assert "streamFunctionCallArguments" in run.error and run.tool_calls == 0


def piece(stream, text, token, tokens):
    return replying(stream, text, finish="CONTINUATION", continuationToken=token, tokens=tokens)


async def test_a_long_reply_is_continued_under_one_cap(stream, server, agent_for):
    server.script = [
        piece(stream, signed("One, ", "QQ=="), "t1", (10, 100)),
        piece(stream, "two, ", "t2", (110, 100)),
        replying(stream, "three.", tokens=(210, 5)),
    ]
    agent = agent_for(stream=stream, max_output_tokens=500, prices=Prices(1, 2))
    run = await agent.run("count")
    assert (run.answer, run.usage.total_tokens) == ("One, two, three.", 535)
    assert run.usage.cost_nano_usd == 330_000 + 410_000
    first, *others = (each.body for each in server.requests)
    assert others == [{**first, "continuationToken": token} for token in ("t1", "t2")]
    await agent.run("more", history=run.messages)
    assert "continuationToken" not in server.requests[3].body
    assert contents(server, 3)[1]["parts"][0] == signed("One, ", "QQ==")
    assert "".join(part["text"] for part in contents(server, 3)[1]["parts"]) == run.answer


async def test_a_typed_answer_may_span_requests(server, agent_for):
    server.script = [piece(True, '{"value": [1, ', "t", (10, 100)), replying(True, "2]}")]
    *items, run = [item async for item in agent_for(agent={"output_type": list[int]}).stream("go")]
    assert run.output == [1, 2]
    assert "".join(item.text for item in items if isinstance(item, TextDelta)) == run.answer


async def test_a_piece_is_billed_although_the_next_request_fails(server, agent_for):
    server.script = [piece(False, "la", "t", (10, 100)), refuses(503, "UNAVAILABLE", "Busy.")]
    run = await agent_for().run("go")
    assert (run.trace[0].error_type, run.usage.total_tokens) == ("server_error", 110)


async def test_a_continuation_that_goes_nowhere_ends(server, agent_for):
    server.default = piece(False, "la", "same", (10, 100))
    run = await agent_for().run("go")
    assert (run.error, len(server.requests)) == ("the reply was cut off by the output limit", 2)


async def test_continuations_stop_at_a_token_limit(server, agent_for):
    async def endless(request, body):
        written = int(body.get("continuationToken", 0))
        more = min(300, body["generationConfig"]["maxOutputTokens"] - written)
        if more < 300:
            return gemini("la", finish="MAX_TOKENS", tokens=(50 + written, more))
        return piece(False, "la", str(written + more), (50 + written, more))

    server.default = endless
    run = await agent_for(agent={"guardrails": Guardrails(max_total_tokens=2500)}).run("go")
    assert run.rejection.guardrail == "max_total_tokens" and run.usage.total_tokens <= 2500


@pytest.mark.parametrize(("limit", "stored"), [(1200, False), (2000, True), (2600, False)])
async def test_each_continuation_has_to_fit_although_the_first_request_needed_no_cap(
    limit, stored, server, agent_for, tmp_path
):
    async def endless(request, body):
        written = int(body.get("continuationToken", 0))
        more = min(100, body["generationConfig"]["maxOutputTokens"] - written)
        if more < 100:
            return gemini("la", finish="MAX_TOKENS", tokens=(500 + written, more))
        return piece(False, "la", str(written + more), (500 + written, more))

    store = tmp_path / "budgets.db" if stored else None
    server.default, budget = endless, Budget(max_tokens=limit, name="all", store=store)
    run = await agent_for(max_output_tokens=600).run("word " * 490, budget=budget)
    assert run.rejection.guardrail == "max_total_tokens"
    assert [step.error_type for step in run.trace if step.kind == "model"] == ["truncated"]
    assert limit - 900 < run.usage.total_tokens == await budget.spent_tokens() <= limit


async def test_continued_replies_that_share_a_budget_are_each_charged_once(server, agent_for):
    async def two_pieces(request, body):
        if "continuationToken" in body:
            return gemini("two", tokens=(110, 5))
        return piece(False, "one ", "t", (10, 100))

    server.default, budget = two_pieces, Budget(max_tokens=1100)
    agent = agent_for(max_output_tokens=200)
    runs = await asyncio.gather(*(agent.run("go", budget=budget) for _ in range(4)))
    assert [run.answer for run in runs] == ["one two"] * 4
    assert await budget.spent_tokens() == 4 * 225


async def test_a_continued_replys_prompts_do_not_add_up_to_the_next_ones_size(server, agent_for):
    def look() -> str:
        return "nothing"

    last = gemini({"functionCall": {"name": "look", "args": {}}}, tokens=(610, 5))
    server.script = [piece(False, "la", "t", (600, 10)), last, gemini("done", tokens=(640, 1))]
    options = {"tools": [look], "guardrails": Guardrails(max_context_tokens=1000)}
    assert (await agent_for(agent=options).run("word " * 560)).answer == "done"


async def test_a_stream_is_read_past_its_first_finish_reason(server, agent_for):
    late = {"usageMetadata": {"promptTokenCount": 8, "candidatesTokenCount": 3}}
    server.script = [[gemini("One "), gemini("two"), late]]
    run = await agent_for(stream=True).run("go")
    assert (run.answer, run.usage.total_tokens) == ("One two", 11)


async def test_a_connection_that_breaks_after_the_reply_does_not_spoil_it(server, agent_for):
    async def breaks(request, body):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(wire.sse(gemini("ok")))
        await asyncio.to_thread(heard.wait, 30)
        request.transport.abort()
        return response

    server.script, heard = [breaks], threading.Event()
    request = Request([Message("user", "go")], on_delta=lambda text: heard.set())
    assert (await Gemini("m", base_url=server.root).chat(request)).usage.total_tokens == 15


async def test_a_stream_that_comes_as_one_array_is_read(server, agent_for):
    async def array(request, body):
        return web.json_response(wire.events("gemini", ["One ", "two"]))

    server.script = [array]
    assert (await agent_for(stream=True).run("go")).answer == "One two"


async def test_only_the_first_candidate_is_the_answer(server, agent_for):
    server.script = [[gemini("No", index=1, finish="SAFETY"), gemini("Yes", index=0)]]
    assert (await agent_for(stream=True).run("go")).answer == "Yes"


async def test_a_broken_stream_is_charged_for_thinking_that_was_never_shown(server, agent_for):
    chunk = using(gemini("So", finish=None), promptTokenCount=40, thoughtsTokenCount=5000)
    server.script = [[chunk]]
    usage = (await agent_for(stream=True).run("go")).usage
    assert (usage.input_tokens, usage.output_tokens, usage.estimated_tokens) == (40, None, 5000)


def modalities(**counts):
    return [{"modality": name, "tokenCount": count} for name, count in counts.items()]


@pytest.mark.parametrize("tier", ["standard", "flex", "priority"])
@pytest.mark.parametrize(
    "model",
    ["gemini-2.0-flash", "gemini-3.1-pro-preview", "gemini-3-pro-image-preview", "gemini-4-neon"],
)
async def test_usage_and_cost_are_those_of_genai_prices(model, tier, server, agent_for):
    reply = using(
        gemini("ok"),
        model,
        promptTokenCount=300_000,
        promptTokensDetails=modalities(TEXT=250_000, AUDIO=40_000, IMAGE=10_000),
        cachedContentTokenCount=100_000,
        cacheTokensDetails=modalities(TEXT=70_000, AUDIO=30_000),
        toolUsePromptTokenCount=900,
        candidatesTokenCount=2000,
        candidatesTokensDetails=modalities(TEXT=800, IMAGE=1200),
        thoughtsTokenCount=70,
        serviceTier=tier,
    )
    server.script = [reply]
    ours = (await agent_for().run("go")).usage
    theirs = genai_prices.extract_usage(reply, provider_id="google").usage
    terms = {"service_tier": tier}
    price = genai_prices.calc_price(theirs, model, provider_id="google", price_context=terms)
    assert (ours.input_tokens, ours.cached_tokens) == (300_900, 100_000)
    assert (ours.output_tokens, ours.reasoning_tokens, ours.input_audio_tokens) == (
        2070,
        70,
        40_000,
    )
    assert ours.cost_usd == pytest.approx(float(price.total_price), abs=1e-8)
    assert (ours + ours).details["promptTokensDetails"]["IMAGE"] == 20_000


PAGE = [{"web": {"uri": "https://example.com"}}]


@pytest.mark.parametrize(
    ("model", "grounding", "fee"),
    [
        ("gemini-2.0-flash", {"webSearchQueries": ["a", "b"], "groundingChunks": PAGE}, 0.035),
        ("gemini-2.0-flash", {"webSearchQueries": ["a"]}, 0),
        ("gemini-2.0-flash", {"groundingChunks": PAGE}, 0),
        ("gemini-3.5-flash", {"webSearchQueries": ["a", "", "b", "a"]}, 0.028),
    ],
)
async def test_searches_are_billed_as_each_model_does(model, grounding, fee, server, agent_for):
    server.script = [
        using(gemini("ok", groundingMetadata=each), model, promptTokenCount=9)
        for each in ({}, {**grounding, "groundingSupports": [{"segment": {"text": "ok"}}]})
    ]
    plain, grounded = [await agent_for(model).run("go") for _ in range(2)]
    assert grounded.usage.cost_usd - plain.usage.cost_usd == pytest.approx(fee)
    assert grounded.messages[-1].provider_data["grounding"] == grounding


async def test_a_reply_that_cites_a_place_is_charged_an_estimate(server, agent_for):
    grounding = {"groundingChunks": [{"maps": {"placeId": "places/1"}}] * 2}
    server.script = [gemini("ok", groundingMetadata=grounding)]
    usage = (await agent_for("gemini-2.5-flash").run("go")).usage
    assert (usage.estimated_cost_nano_usd, usage.complete) == (25_000_000, False)


async def test_a_search_before_a_call_is_billed_once(server, agent_for):
    search = {"toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["a"]}}}
    answer = gemini("ok", groundingMetadata={"webSearchQueries": ["a"]})
    server.script = [gemini(search, call(1, 2)), answer]
    run = await agent_for("gemini-3.5-flash").run("go")
    assert run.usage.cost_usd == pytest.approx(0.014, abs=0.001)


def quota(*ids):
    return {"violations": [{"quotaId": f"GenerateRequests{id}PerProjectPerModel"} for id in ids]}


OVER = 429, "RESOURCE_EXHAUSTED", "You exceeded your current quota, check your billing details."
BAD = 400, "INVALID_ARGUMENT"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ((*BAD, "API key not valid. Please pass a valid API key."), "authentication"),
        ((*BAD, "No.", {"reason": "API_KEY_INVALID"}), "authentication"),
        ((400, "FAILED_PRECONDITION", "User location is not supported for the API use."), None),
        ((403, "PERMISSION_DENIED", "Permission denied on resource project p."), "authentication"),
        ((403, "PERMISSION_DENIED", "You do not have permission to access the File f"), "invalid"),
        ((403, "PERMISSION_DENIED", "No.", {"reason": "BILLING_DISABLED"}), "quota_exhausted"),
        ((*OVER, quota("PerMinute")), "rate_limited"),
        ((*OVER, quota("PerMinute", "PerDay"), {"retryDelay": "9s"}), "quota_exhausted"),
        ((*OVER[:2], "Quota exceeded for metric: requests, limit: 0"), "quota_exhausted"),
        ((*OVER[:2], "Quota exceeded for metric: input_token_count, limit: 250000"), "rate"),
        ((*BAD, "The input token count (9) exceeds the maximum number of tokens"), "context"),
        ((*BAD, "the input token count is 9 but model only supports up to 8."), "context"),
        ((*BAD, "Request contains an invalid argument."), "invalid_request"),
        ((503, "UNAVAILABLE", "The model is overloaded."), "server_error"),
        ((499, "CANCELLED", "The operation was cancelled."), "server_error"),
    ],
)
async def test_errors_mean_the_same_before_and_inside_a_stream(error, kind, server, agent_for):
    code, status, message, *details = error
    said = {"error": {"code": code, "message": message, "status": status, "details": details}}
    begun = gemini("So", finish=None)
    server.script = [refuses(*error), [begun, said], [begun, json.dumps(said, indent=2).encode()]]
    for _ in range(3):
        model = Gemini("m", base_url=server.root, stream=True)
        with pytest.raises(Exception, match=f"^{kind or 'authentication'}") as raised:
            await model.chat(Request([Message("user", "go")]))
        assert message in raised.value.message


@pytest.mark.parametrize(("said", "wait_s"), [("37s", 37), ("1.5s", 1.5), ("0s", 1), ([], None)])
@pytest.mark.parametrize("kind", [Gemini, OpenAIChat])
async def test_retry_info_says_how_long_to_wait(kind, said, wait_s, server):
    server.script = [refuses(*OVER, {"retryDelay": said})]
    with pytest.raises(Exception, match=r"^rate_limited") as raised:
        await kind("m", base_url=server.url).chat(Request([Message("user", "go")]))
    assert raised.value.retry_after == wait_s


@pytest.mark.parametrize("variable", ["GEMINI_API_KEY", "GOOGLE_API_KEY"])
async def test_the_environments_key_goes_only_in_a_header(variable, server, monkeypatch, seen):
    agent = Agent("gemini:models/gemini-3.6-flash")
    run = await agent.run("go")
    assert run.error_type == "startup_failed" and "GEMINI_API_KEY" in run.error
    monkeypatch.setenv("GEMINI_API_KEY", "outranked")
    monkeypatch.setenv(variable, f'"{KEY}"\n')
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.root)
    server.script = [refuses(403, "PERMISSION_DENIED", f"Consumer 'api_key:{KEY}' is suspended.")]
    run = await agent.run("go")
    (request,) = server.requests
    assert request.path == "/v1beta/models/gemini-3.6-flash:generateContent"
    assert request.headers["x-goog-api-key"] == KEY and "suspended" in run.error
    assert KEY not in f"{run.to_json()} {pickle.dumps(agent)} {agent!r} {list(seen)}"
    assert "gcp.gemini" in str(list(seen))
    await Agent(Gemini("m", base_url=server.root)).run("go")
    assert "x-goog-api-key" not in server.requests[1].headers


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ("/", "/v1beta"),
        ("/v1", "/v1"),
        ("/v1beta/openai/", "/v1beta"),
        ("/v1alpha/models", "/v1alpha"),
        ("/gateway/google", "/gateway/google/v1beta"),
        (f"/v1beta/models/other:streamGenerateContent?alt=sse&key={KEY}", "/v1beta"),
    ],
)
async def test_base_urls_as_people_paste_them(given, asked, server, agent_for):
    server.script = [says("ok")]
    assert (await agent_for(base_url=server.root + given).run("go")).ok
    assert server.requests[0].path == f"{asked}/models/m:generateContent"
    assert server.requests[0].headers.get("x-goog-api-key") == (KEY if KEY in given else None)


def test_a_literal_key_is_known_wherever_it_is_given():
    places = {"api_key": KEY}, {"headers": {"x-goog-api-key": KEY}}, {"base_url": f"a.io?key={KEY}"}
    assert all(Gemini("m", **place).literal_secret for place in places)
    assert Gemini("m", api_key=lambda: KEY).literal_secret is None


async def test_a_models_name_cannot_change_the_request(server, agent_for):
    server.default = says("ok")
    await agent_for("a?b#c").run("go")
    await agent_for("tunedModels/mine").run("go")
    assert [each.path for each in server.requests] == [
        "/v1beta/models/a%3Fb%23c:generateContent",
        "/v1beta/tunedModels/mine:generateContent",
    ]


async def test_settings_find_their_place(server, agent_for):
    safety = [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "OFF"}]
    given = {
        "top_p": 0.5,
        "safety_settings": safety,
        "generation_config": {"max_output_tokens": 64, "brandNew": 1},
    }
    server.script = [says("ok")]
    await agent_for(settings=given, agent={"tools": []}).run("go")
    assert {**server.requests[0].body, "contents": None} == {
        "contents": None,
        "safetySettings": safety,
        "generationConfig": {"topP": 0.5, "maxOutputTokens": 64, "brandNew": 1},
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "../files"}, "name of a Gemini model"),
        ({"settings": {"system_instruction": "x"}}, "systemInstruction"),
        ({"settings": {"generationConfig": 1}}, "mapping"),
        ({"settings": {"maxOutputTokens": 0}}, "at least 1"),
        ({"location": "example.com/"}, "id of a location"),
        ({"project": "My Project"}, "id of a project"),
    ],
)
def test_a_mistake_raises_at_construction(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Gemini(**{"model": "m", **options})


@pytest.mark.parametrize("stream", [False, True])
async def test_a_null_field_of_a_part_is_an_absent_one(stream, server, agent_for):
    unset = {"text": None, "thought": None, "functionCall": None, "inlineData": None}
    server.script = [
        replying(stream, {**unset, **call(1, 2)}),
        replying(stream, {**unset, "text": "It is "}, {**unset, "text": "3."}),
    ]
    assert (await agent_for(stream=stream).run("go")).answer == "It is 3."
    assert None not in contents(server)[1]["parts"][0].values()
