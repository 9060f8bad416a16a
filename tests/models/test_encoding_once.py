"""A run encodes each message once, and still sends what encoding afresh would."""

import asyncio
import copy
import gc
import json
import math
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from beam_agent import Agent, File, Guardrails, Message, ToolCall
from beam_agent.models import Fallback, Request, Retry, ToolSpec
from beam_agent.models.formats import codec, gemini, strict_servers
from beam_agent.models.http.bodies import pieces_of
from beam_agent.models.http.memo import Memo, Wire
from tests.support.server import fails, says

from .conftest import CLASSES

ORIGIN = "here"
REFUSALS = [
    *strict_servers._CURES,
    codec.REASONING_DEMANDED,
    gemini._NO_SYSTEM,
    gemini._TEXT_RESULTS,
]
TEXTS = ["", " ", "plain", 'a "quote"\n\\', "}]}", "한국어 😀", "x" * 9000]
FILES = [File(b"a picture", "image/png"), File(b"%PDF-1.4"), File.from_url("https://a.b/c.png")]


def kept_data(rng):
    """What each format's reader may keep, all in one."""
    id = rng.choice("ab")
    blocks = [
        {"type": "thinking", "thinking": "hm", "signature": "s"},
        {"type": "server_tool_use", "id": id, "name": "search", "input": "{}"},
        {"type": "web_search_tool_result", "tool_use_id": id, "content": []},
        {"type": "fallback"},
    ]
    return {
        "origin": rng.choice([ORIGIN, ORIGIN, "elsewhere"]),
        "fields": {"reasoning": "hm"},
        "calls": [{"google": {"thought_signature": "s"}}],
        "blocks": rng.sample(blocks, rng.randrange(3)),
        "items": [{"type": "reasoning", "encrypted_content": "s"}],
        "parts": [{"thought": True, "text": "hm"}],
        **({"paused": True} if rng.random() < 0.2 else {}),
    }


def some_messages(rng):
    def said(role, id=None):
        return Message.of(role, [rng.choice(TEXTS), *rng.sample(FILES, rng.random() < 0.2)], id)

    if (kind := rng.random()) < 0.25:
        return [said("user") if kind < 0.2 else Message("system", rng.choice(TEXTS))]
    arguments = [rng.choice(['{"a":1}', "{broken", {"a": [1]}]) for _ in range(rng.randrange(3))]
    calls = [ToolCall(f"id.{rng.random()}", "add", each) for each in arguments]
    reply = Message("assistant", rng.choice(TEXTS), calls, None, rng.choice([None, kept_data(rng)]))
    return [reply, *(said("tool", call.id) for call in calls)]


def tamper(rng, messages, tools):
    """Do one thing that a hook or compression might, in place where that is possible."""
    index, text = rng.randrange(len(messages)), str(rng.random())
    message = messages[index]
    match rng.randrange(9):
        case 0:
            messages[index] = replace(message, content=text)
        case 1:
            messages[index : index + rng.randrange(4)] = [Message("user", text)]
        case 2:
            del messages[index + 1 :]
        case 3:
            messages[:] = copy.deepcopy(messages)
        case 4:
            messages[: messages[0].role == "system"] = [Message("system", text)]
        case 5 if tools:
            rng.choice(tools).parameters["properties"]["a"]["enum"].append(text)
        case 6:
            spec = ToolSpec(text, "", {"properties": {"a": {"enum": []}}})
            tools[: rng.randrange(3)] = [spec][: rng.randrange(2)]
        case _:
            for message in messages[index : index + 3]:
                for call in message.tool_calls:
                    if isinstance(call.arguments, dict):
                        call.arguments["a"].append(text)
                if data := message.provider_data:
                    data["fields"]["reasoning"] = data["parts"][0]["text"] = text
                    data["items"][0]["encrypted_content"] = text
                    del data["blocks"][:1]


def encoded(model, request, refused, memo):
    return b"".join(pieces_of(model.body(request, Wire("", ORIGIN, False, refused), memo, {})))


@pytest.mark.parametrize("seed", range(10))
def test_the_bytes_are_those_of_encoding_afresh(format, seed):
    rng, model = random.Random(seed), CLASSES[format]("m")
    refused = set(rng.sample(REFUSALS, seed % 4))
    memo, messages, tools = Memo(model, refused), [Message("user", "go")], []
    for _ in range(80):
        messages += some_messages(rng)
        while seed and rng.random() < 0.3:  # Left alone, the pieces get many enough to be packed.
            tamper(rng, messages, tools)
        reminder = some_messages(rng) if rng.random() < 0.2 else []
        request = Request(messages + reminder, tools, max_output_tokens=99)
        sent = encoded(model, request, refused, memo)
        assert sent == encoded(model, request, refused, Memo(model, refused))  # As in another run.
        unseen = replace(request, tools=copy.deepcopy(tools))
        assert sent == encoded(model, unseen, refused, Memo(model, refused))
        assert json.loads(sent)


def test_threads_can_share_a_memo_and_its_messages(format):
    model, start = CLASSES[format]("m"), [Message("user", "go"), Message("assistant", "Yes?")]
    memo = Memo(model, set())

    def converse(seed):
        rng, messages = random.Random(seed), list(start)
        for _ in range(30):
            request = Request(messages := messages + some_messages(rng))
            afresh = encoded(model, request, set(), Memo(model, set()))
            assert encoded(model, request, set(), memo) == afresh

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, range(4)))


def reads(pages):
    async def entry(request, body):
        count = (await request.read()).count(b"[page]")
        return says(calls=[(f"c{count}", "read", {})]) if count < pages else says("done")

    return entry


async def read() -> str:
    """Read a page."""
    return "[page]" + "x" * 40_000


class Wrapper:
    name = "wrapper"

    def __init__(self, model):
        self.model = model

    async def chat(self, request):
        return await self.model.chat(replace(request, messages=list(request.messages)))


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper], ids=["plain", "wrapped"])
async def test_a_run_encodes_each_message_once(server, format, wrap, monkeypatch):
    kind, seen = CLASSES[format], []
    encode = kind.encode_exchange

    def counting(self, messages, wire):
        seen.extend(messages)
        return encode(self, messages, wire)

    monkeypatch.setattr(kind, "encode_exchange", counting)
    server.script, server.default = [reads(6), fails(500)], reads(6)
    model, policies = wrap(kind("m", base_url=server.url)), [Retry(initial_delay_s=0)]
    run = await Agent(model, tools=[read], policies=policies).run(["go", FILES[0]])
    assert run.answer == "done" and len(seen) == 13


def edit_in_place(request):
    """Change what earlier requests have already sent."""
    mark = f"edit {len(request.messages)}"
    request.messages[1].tool_calls[0].arguments["note"] = f"{mark} of a call"
    request.tools[0].parameters["description"] = f"{mark} of a tool"
    return request


async def editing_hook(request, proceed):
    return await proceed(edit_in_place(request))


class EditingWrapper(Wrapper):
    async def chat(self, request):
        return await self.model.chat(edit_in_place(request))


@pytest.mark.parametrize("editor", ["hook", "wrapper", "subclass"])
async def test_a_change_in_place_to_an_earlier_message_or_a_tool_is_sent(server, format, editor):
    class Editing(CLASSES[format]):
        async def chat(self, request):
            return await super().chat(edit_in_place(request))

    model = (Editing if editor == "subclass" else CLASSES[format])("m", base_url=server.url)
    agent = Agent(
        EditingWrapper(model) if editor == "wrapper" else model,
        tools=[read],
        model_hooks=[editing_hook] if editor == "hook" else [],
    )
    asked = Message("assistant", "", [ToolCall("first", "read", {})])
    server.default = reads(3)
    history = [Message("user", "Hi."), asked, Message("tool", "Nothing.", (), "first")]
    assert (await agent.run("go", history=history)).answer == "done"
    last = json.dumps(server.requests[-1].body)
    assert "edit 10 of a call" in last and "edit 10 of a tool" in last


async def test_a_schema_or_an_id_may_have_values_that_json_lacks(server, format):
    class Id(str):
        pass

    odd = {"default": {True: Path("/tmp")}, "enum": [b"abc"], "maximum": math.inf}
    asked = Message("assistant", "", [ToolCall(Id("first"), "read")])
    messages = [Message("user", "go"), asked, Message("tool", "Nothing.", (), Id("first"))]
    request = Request(messages, [ToolSpec("read", "", {"properties": {"a": odd}})])
    await CLASSES[format]("m", base_url=server.url).chat(request)
    sent = json.dumps(server.requests[0].body)
    assert '{"default": {"true": "/tmp"}, "enum": ["abc"], "maximum": null}' in sent


async def test_a_subclass_of_str_or_int_is_sent_as_its_value(server, format):
    class Safe(str):
        def __str__(self):
            return self

    class Masked(str):
        def __str__(self):
            return "***"

    class Count(int):
        pass

    asked = Message("assistant", "", [ToolCall("first", "read")])
    messages = [
        Message("user", Safe("a goal")),
        asked,
        Message("tool", Masked("found"), (), "first"),
    ]
    model = CLASSES[format]("m", base_url=server.url, max_output_tokens=Count(777))
    await model.chat(Request(messages))
    sent = json.dumps(server.requests[0].body)
    assert all(each in sent for each in ('"a goal"', '"found"', ": 777"))


async def test_runs_send_what_single_requests_would_under_hooks_compression_and_fallbacks(server):
    first, second = (CLASSES[name]("m", base_url=server.url) for name in ("chat", "anthropic"))
    asked = []

    async def meddle(request, proceed, context):
        messages = [*request.messages, Message("user", f"Turn {context.iteration}.")]
        asked.append(request := replace(request, messages=messages))
        return await proceed(request)

    async def flaky(request, body):
        if "completions" in request.path and len(asked) % 3 == 0:
            return fails(500)
        return says(calls=[(f"c{len(asked)}", "read", {})]) if len(asked) < 12 else says("done")

    server.default = flaky
    agent = Agent(
        first,
        tools=[read],
        model_hooks=[meddle],
        policies=[Retry(1), Fallback(second)],
        guardrails=Guardrails(max_context_messages=12),
    )
    assert (await agent.run("go")).answer == "done"
    sent, server.requests, server.default = server.requests, [], says("ok")
    for turn, request in enumerate(asked, 1):
        for model in (first, second)[: 1 + (turn % 3 == 0)]:
            await model.chat(request)
    assert [each.body for each in sent] == [each.body for each in server.requests]


@pytest.mark.parametrize("ending", ["answer", "cancelled"])
async def test_nothing_encoded_outlives_its_run(server, format, ending):
    agent, hung = Agent(CLASSES[format]("m", base_url=server.url), tools=[read]), asyncio.Event()
    loop = asyncio.get_running_loop()

    async def hangs(request, body):
        loop.call_soon_threadsafe(hung.set)
        await asyncio.sleep(60)

    await agent.run("go")  # Imports are slow under tracemalloc.
    server.script = [*[reads(9)] * 3, says("done") if ending == "answer" else hangs]
    gc.disable()
    tracemalloc.start()
    try:
        task = asyncio.create_task(agent.run("go"))
        if ending == "cancelled":
            await hung.wait()
            task.cancel()
        await asyncio.wait([task])
        if task.cancelled():  # Its exception's traceback has the request that was under way.
            del task
            await asyncio.sleep(0.05)
            gc.collect()
        ours = [tracemalloc.Filter(True, "*/models/http/bodies.py")]
        held = tracemalloc.take_snapshot().filter_traces(ours).traces
    finally:
        tracemalloc.stop()
        gc.enable()
    assert max((each.size for each in held), default=0) < 40_000
