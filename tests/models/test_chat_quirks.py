"""The ways in which servers bend Chat Completions."""

import itertools

import pytest

from tests.support import wire
from tests.support.server import fails, says
from tests.support.wire import chunk


def part(arguments, name=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


A1, A2, B = '{"a": 1, ', '"b": 1}', '{"a": 2, "b": 2}'
TWO_CALLS = {
    "shared index": [
        part(A1, "add", id="x", index=0),
        part(A2, index=0),
        part(B, "add", id="y", index=0),
    ],
    "no index": [part(A1, "add", id="x"), part(A2), part(B, "add", id="y")],
    "no index, interleaved": [part(A1, "add", id="x"), part(B, "add", id="y"), part(A2, id="x")],
    "interleaved": [
        part(A1, "add", id="x", index=0),
        part(B, "add", id="y", index=1),
        part(A2, index=0),
    ],
    "no ids": [part(A1, "add", id="", index=0), part(A2, index=0), part(B, "add", id="", index=0)],
    "one id": [part(A1 + A2, "add", id="x", index=0), part(B, "add", id="x", index=1)],
    "repeated name": [
        part(A1, "add", id="x", index=0),
        part(A2, "add", id="x", index=0),
        part(B, "add", index=1),
    ],
    "an id a fragment": [
        part(A1, "add", id="x", index=0),
        part(A2, id="z", index=0),
        part(B, "add", index=1),
    ],
    "objects": [part({"a": 1, "b": 1}, "add", id="x"), part({"a": 2, "b": 2}, "add", id="y")],
}


@pytest.mark.parametrize("events", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_streamed_calls_are_told_apart(events, server, agent_for):
    server.script = [[*events, chunk("stop")], says("ok")]
    assert (await agent_for(stream=True).run("go")).ok
    _, asked, *results = server.requests[1].body["messages"]
    assert [result["content"] for result in results] == ["2", "4"]
    assert [call["id"] for call in asked["tool_calls"]] == [r["tool_call_id"] for r in results]
    assert all(isinstance(call["function"]["arguments"], str) for call in asked["tool_calls"])


@pytest.mark.parametrize(
    "ending", [["[DONE]"], [chunk("stop")], [b"data: [DONE]"], [wire.sse(chunk("stop")).rstrip()]]
)
async def test_a_whole_stream_needs_only_one_sign_of_its_end(ending, server, agent_for):
    server.script = [[{"choices": []}, chunk(content="hi"), *ending]]
    assert (await agent_for(stream=True).run("go")).answer == "hi"


async def test_of_cumulative_usage_the_last_counts(server, agent_for):
    counts = [{"prompt_tokens": 7, "completion_tokens": n} for n in (1, 2, 3)]
    server.script = [[*(chunk(content="a", usage=usage) for usage in counts), chunk("stop")]]
    assert (await agent_for(stream=True).run("go")).usage.total_tokens == 10


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 0, "completion_tokens": 0}, (None, None, None, None)),
        ({"prompt_tokens": 9, "completion_tokens": -1}, (9, None, None, None)),
        ({"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 41}, (9, 32, None, 30)),
        (
            {"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 8},
            (9, 2, 8, None),
        ),
    ],
)
async def test_usage_is_brought_to_one_convention(usage, expected, server, agent_for):
    server.script = [{**wire.whole("chat", "hi"), "usage": usage}]
    got = (await agent_for().run("go")).usage
    assert (
        got.input_tokens,
        got.output_tokens,
        got.cached_tokens,
        got.reasoning_tokens,
    ) == expected


async def test_audio_tokens_and_a_providers_own_details_are_kept(server, agent_for):
    reply = wire.whole("chat", "hi")
    reply["usage"].update(
        prompt_tokens_details={"audio_tokens": 4},
        completion_tokens_details={"audio_tokens": 3},
        queue_time=0.5,
    )
    server.script = [reply]
    metrics = (await agent_for().run("go")).metrics
    assert (metrics["audio_tokens"], metrics["additional_metrics"]) == ([7], [{"queue_time": 0.5}])
    assert metrics["prompt_tokens_details"] == [{"audio_tokens": 4}]


@pytest.mark.parametrize(
    ("message", "finish", "error_type", "answer"),
    [
        ({"content": [{"type": "thinking"}, {"type": "text", "text": "hi"}]}, "stop", None, "hi"),
        ({"content": None, "refusal": "I can't."}, "stop", "truncated", None),
        ({"content": "It is"}, "error", "server_error", None),
        ({"content": "It is"}, "abort", "server_error", None),
        ({"content": "hi", "tool_calls": None}, "tool_calls", "invalid_response", None),
    ],
)
async def test_odd_messages(message, finish, error_type, answer, server, agent_for):
    server.script = [{"choices": [{"message": message, "finish_reason": finish}]}]
    run = await agent_for().run("go")
    assert (run.trace[0].error_type, run.answer) == (error_type, answer)


@pytest.mark.parametrize(
    ("options", "refused", "instead"),
    [
        ({"max_output_tokens": 9}, "max_tokens", {"max_completion_tokens": 9}),
        ({"settings": {"max_completion_tokens": 9}}, "max_completion_tokens", {"max_tokens": 9}),
        ({"stream": True}, "stream_options", {"stream": True}),
    ],
)
async def test_a_refused_field_is_replaced_and_remembered(
    options, refused, instead, server, agent_for
):
    async def picky(request, body):
        return fails(400, f"Unsupported parameter: '{refused}'") if refused in body else says("ok")

    server.default = picky
    agent = agent_for(**options)
    assert [(await agent.run("go")).ok for _ in range(2)] == [True, True]
    assert [refused in each.body for each in server.requests] == [True, False, False]
    assert instead.items() <= server.requests[-1].body.items()


async def test_a_cap_that_is_refused_under_both_names_fails_with_the_servers_words(
    server, agent_for
):
    server.default = fails(400, "max_tokens (or max_completion_tokens) is too large")
    run = await agent_for(max_output_tokens=10**9).run("go")
    assert "is too large" in run.error and len(server.requests) <= 3


async def test_asking_for_usage_can_be_turned_off(server, agent_for):
    await agent_for(stream=True, stream_usage=False).run("go")
    assert "stream_options" not in server.requests[0].body


async def test_a_failed_runs_history_gets_past_a_server_with_mistrals_rules(server, agent_for):
    async def strict(request, body):
        for before, message in itertools.pairwise(body["messages"]):
            if (before["role"], message["role"]) == ("tool", "user"):
                relayed = {"raw": "Unexpected role 'user' after role 'tool'"}
                return fails(400, {"message": "Provider returned error", "metadata": relayed})
        return says("ok")

    server.script, server.default = [says(calls=[("call_long_id_1", "unknown", {})])], strict
    failed = await agent_for().run("go")
    assert (await agent_for().run("again", history=failed.messages)).ok
    _, asked, result, _, _ = server.requests[-1].body["messages"]
    assert (
        asked["tool_calls"][0]["id"] == result["tool_call_id"] and len(result["tool_call_id"]) == 9
    )
