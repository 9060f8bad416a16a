import itertools
from dataclasses import replace

import pytest

from beam_agent import Agent, Guardrails, Message, ModelError, Reply, Usage, tool
from beam_agent.testing import FunctionModel, ScriptedModel, call
from tests.support.checks import add, assert_valid_transcript


def counting(rounds, width=1, **options):
    script = [[call("add", a=n, b=0)] * width for n in range(rounds)]
    limits = Guardrails(max_iterations=99, max_tool_calls=999, **options.pop("limits"))
    return Agent(ScriptedModel([*script, "done"]), tools=[add], guardrails=limits, **options)


def chat(turns, text="hello"):
    return [Message(role, f"{text} {n}") for n in range(turns) for role in ("user", "assistant")]


@pytest.mark.parametrize("limit", range(7, 30))
async def test_every_cut_keeps_the_instructions_the_goal_and_whole_exchanges(limit):
    earlier = await counting(3, width=2, limits={}).run("before")
    agent = counting(9, width=3, instructions="Be brief.", limits={"max_context_messages": limit})
    run = await agent.run("the goal", history=earlier.messages)
    assert run.ok and len(run.messages) == len(earlier.messages) + 2 + 9 * 4
    for turn, request in enumerate(agent.model.requests):
        assert len(request.messages) <= limit
        assert request.messages[0] == Message("system", "Be brief.")
        assert Message("user", "the goal") in request.messages
        assert request.messages[-1].content == (str(turn - 1) if turn else "the goal")
        assert_valid_transcript(request.messages)


async def test_fifty_rounds_compress_seldom_to_half_and_keep_the_prefix(seen):
    agent = counting(50, limits={"max_context_messages": 40, "summary_char_limit": 300})
    run = await agent.run("go")
    events = seen.named("context.compressed")
    assert [(e.measurements["before_count"], e.measurements["after_count"]) for e in events] == [
        (41, 20),
        (42, 20),
        (42, 20),
    ]
    assert events[0].measurements["compressed_messages"] == 22
    assert all(200 < event.measurements["summary_chars"] <= 300 for event in events)
    pairs = itertools.pairwise(request.messages for request in agent.model.requests)
    assert sum(later[: len(earlier)] != earlier for earlier, later in pairs) == 3
    assert run.context == [*agent.model.requests[-1].messages, run.messages[-1]]


async def test_an_earlier_summary_is_carried_into_the_next():
    run = await counting(12, limits={"max_context_messages": 6}).run("go")
    summary = run.context[1].content
    assert summary.count("Summary") == 1 and '{"a":0,"b":0}' in summary


async def test_a_limit_too_small_says_what_is_needed(seen):
    run = await counting(5, instructions="Hi.", limits={"max_context_messages": 4}).run("go")
    assert run.error_type == "context_limit_too_small"
    ((_, failed, _),), (rejected,) = seen.named("compression_failed"), seen.named("rejected")
    assert (failed["configured_max_messages"], failed["minimum_messages"]) == (4, 5)
    assert (rejected.measurements["observed"], rejected.metadata["phase"]) == (6, "context")


async def test_a_small_limit_that_is_never_exceeded_is_silent(seen):
    assert (await counting(0, limits={"max_context_messages": 1}).run("go")).ok
    assert not any("context" in name for name in seen.names)


@pytest.mark.parametrize(
    ("compressor", "error_type"),
    [
        (lambda messages, limit: [messages[0], *messages[-2:]], None),
        (lambda messages, limit: messages, "max_context_messages_exceeded"),
        (lambda messages, limit: messages[-1:], "unexpected_result"),
        (lambda messages, limit: None, "unexpected_result"),
        (lambda messages, limit: 1 / 0, "runner_crashed"),
    ],
)
async def test_a_compressor_of_ones_own_is_checked(compressor, error_type, seen):
    run = await counting(4, compressor=compressor, limits={"max_context_messages": 4}).run("go")
    assert run.error_type == error_type
    assert ("the compressor raised" in str(run.error)) == (error_type == "runner_crashed")
    assert bool(seen.named("context.compressed")) == (error_type is None)


async def test_the_token_estimate_counts_korean_and_tool_schemas():
    async def folded(history, tools=()):
        agent = Agent(
            ScriptedModel(["ok"]), tools=tools, guardrails=Guardrails(max_context_tokens=3000)
        )
        return (await agent.run("go", history=history)).compressed is not None

    large = [tool(add, name=f"t{n}", description="word " * 30) for n in range(30)]
    assert not await folded(chat(10, "a" * 200))
    assert await folded(chat(10, "한" * 200))
    assert await folded(chat(10, "a" * 200), large)


async def test_the_token_estimate_corrects_itself_from_the_reported_size():
    sizes = []

    def one_token_a_character(request):
        sizes.append(sum(len(message.content) for message in request.messages))
        return Reply(
            "done" if len(sizes) > 20 else "", [call("t")] * (len(sizes) <= 20), Usage(sizes[-1], 1)
        )

    limits = Guardrails(max_context_tokens=5000)
    tools = [tool(lambda: "x" * 500, name="t")]
    assert (
        await Agent(FunctionModel(one_token_a_character), tools=tools, guardrails=limits).run("go")
    ).ok
    assert 4000 < max(sizes) < 5100


@pytest.mark.parametrize(
    ("options", "error_type"),
    [({}, "context_limit_too_small"), ({"compressor": None}, "max_context_tokens_exceeded")],
)
async def test_a_prompt_that_cannot_fit_is_rejected_in_tokens(options, error_type, seen):
    agent = Agent(ScriptedModel([]), guardrails=Guardrails(max_context_tokens=50), **options)
    assert (await agent.run("word " * 100, history=chat(2))).error_type == error_type
    assert seen.named("rejected")[0].metadata["unit"] == "token"


@pytest.mark.parametrize(("room", "ok"), [(1000, True), (1, False)])
async def test_when_the_provider_says_too_long_the_run_compresses_and_tries_again(room, ok):
    def reply(request):
        fits = sum(len(message.content) for message in request.messages) <= room
        return "ok" if fits else ModelError("context_overflow")

    run = await Agent(FunctionModel(reply)).run("go", history=chat(50, "word " * 20))
    assert (run.ok, run.iterations, len(run.history)) == (ok, 1, 100)
    assert sum(step.kind == "model" for step in run.trace) < 15


async def test_a_servers_own_template_is_not_taken_for_dense_text():
    model = ScriptedModel([Reply("", [call("t")], Usage(400, 1)), "done"])
    tools, limits = [tool(lambda: "word " * 400, name="t")], Guardrails(max_context_tokens=1000)
    assert (await Agent(model, tools=tools, guardrails=limits).run("Read it.")).ok


async def test_the_summary_never_pushes_a_goal_that_fits_over_the_limit():
    agent = Agent(ScriptedModel(["ok"]), guardrails=Guardrails(max_context_tokens=4000))
    assert (await agent.run("x" * 15_800, history=chat(20, "word " * 20))).ok


async def test_a_compressor_cannot_lose_instructions_that_came_in_the_history():
    model = ScriptedModel([*[call("add", a=1, b=2)] * 5, "done"])
    limits = Guardrails(max_context_messages=6)
    agent = Agent(model, tools=[add], guardrails=limits, compressor=lambda seen, limit: seen[-2:])
    await agent.run("goal", history=[Message("system", "rules")])
    assert [each.content for each in model.requests[-1].messages[:2]] == ["rules", "goal"]


async def test_putting_back_the_instructions_and_the_goal_does_not_cost_a_compressors_summary():
    def summarize(messages, limit):
        return [Message("user", f"So far: {messages[-1].content}"), *messages[-(limit - 1) :]]

    model = ScriptedModel([*[call("add", a=n, b=1) for n in range(6)], "done"])
    limits = Guardrails(max_context_messages=9)
    agent = Agent(model, tools=[add], instructions="Add.", compressor=summarize, guardrails=limits)
    assert (await agent.run("go", history=[Message("user", "Hi."), Message("assistant", "Hi.")])).ok
    sent = model.requests[-1].messages
    assert len(sent) <= 9 and {"Add.", "go", "So far: 6"} <= {each.content for each in sent}
    assert_valid_transcript(sent)


@pytest.mark.parametrize(
    "secret", ["4111 1111 1111 1111", "+1 (555) 010-9999", "jo.doe@corp.example", "sk-" + "Q7" * 80]
)
@pytest.mark.parametrize("filler", ["word ", "文字", '"a",'])
async def test_shortening_a_text_leaves_a_redacting_hook_no_half_of_a_secret(secret, filler):
    async def redact(request, proceed):
        clean = [
            replace(each, content=each.content.replace(secret, "")) for each in request.messages
        ]
        return await proceed(replace(request, messages=clean))

    def fetch(before: int) -> str:
        return f"{(filler * 400)[:before]}:{secret}:{(filler * 400)[: 400 - before]}"

    places = range(0, 400, 7)
    model = ScriptedModel([*(call("fetch", before=place) for place in places), "done"])
    limits = Guardrails(max_iterations=99, max_context_messages=8, max_tool_result_chars=350)
    assert (await Agent(model, tools=[fetch], model_hooks=[redact], guardrails=limits).run("go")).ok
    sent = "".join(each.content for request in model.requests for each in request.messages)
    assert "[... cut from" in sent and "[Summary" in sent
    assert f":{secret[:2]}" not in sent and f"{secret[-2:]}:" not in sent


@pytest.mark.parametrize("limit", [6, 8])
@pytest.mark.parametrize("after_goal", [False, True])
async def test_a_fixed_summary_stays_and_costs_the_oldest_exchange(limit, after_goal):
    note = Message("user", "Some sums were done.")

    def summarize(messages, limit):
        return [*messages[1 : 1 + after_goal], note, *messages[2 - limit :]]

    model = ScriptedModel([*[call("add", a=n, b=0) for n in range(9)], "done"])
    limits = Guardrails(max_context_messages=limit)
    agent = Agent(model, tools=[add], instructions="Add.", compressor=summarize, guardrails=limits)
    assert (await agent.run("go")).ok
    for turn, request in list(enumerate(model.requests))[4:]:
        results = [int(each.content) for each in request.messages if each.role == "tool"]
        assert note in request.messages and results == list(range(turn - len(results), turn))
        assert_valid_transcript(request.messages)


@pytest.mark.parametrize(
    ("record", "secret"),
    [
        ("{} ", "4111111111111111"),
        ("2024-01-05 {} 19.99 USD ", "4111 1111 1111 1111"),
        ("7 {} ", "pat.o'brien@example.com"),
    ],
)
async def test_a_cut_splits_no_secret_in_a_long_line_of_numbers(record, secret):
    def fetch() -> str:
        return record.format(secret) * 100

    for limit in range(200, 240):
        model = ScriptedModel([call("fetch"), "done"])
        await Agent(model, tools=[fetch], guardrails=Guardrails(max_tool_result_chars=limit)).run(
            "go"
        )
        sent = model.requests[1].messages[-1].content
        rest = sent.replace(secret, "")
        assert secret in sent and secret[:3] not in rest and secret[-3:] not in rest
