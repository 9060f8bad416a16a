"""Files in goals and results, through hooks, limits, compression and JSON."""

import json
import pickle
from dataclasses import dataclass, replace

import pytest
from pydantic import BaseModel

from beam_agent import Agent, File, Guardrails, Rejected, Run, Session, Usage, tool
from beam_agent.pipeline import Pipeline, Stage
from beam_agent.testing import ScriptedModel, call
from tests.support.pictures import DOCUMENT, LARGE, LINK, OTHER, PICTURE, pdf, png


def returning(*results, turns=1, **settings):
    results = iter(results)

    async def look():
        return next(results)

    return Agent(ScriptedModel([call("look")] * turns + ["done"]), tools=[look], **settings)


@tool(side_effect=True)
def scan():
    """Runs elsewhere."""


@tool(process=True)
def draw():
    return ["drawn", PICTURE]


@pytest.mark.parametrize("goal", [PICTURE, [PICTURE], ("what?", PICTURE, "and", LINK), ["a\nb"]])
async def test_a_goal_is_a_file_or_a_list(goal, seen):
    agent, parts = Agent(ScriptedModel(["ok"], repeat=True)), goal
    runs = [await agent.run(goal), agent.run_sync(goal), [x async for x in agent.stream(goal)][-1]]
    parts = [goal] if isinstance(goal, File) else list(goal)
    assert [run.messages[0].parts for run in runs] == [parts] * 3
    assert not any(x in repr(seen) for x in ("jane", "PNG", "iVBOR", "File"))


@pytest.mark.parametrize("goal", [[], png(), ["a", png()], ["a", [PICTURE]], [None], {PICTURE}])
async def test_any_other_goal_raises(goal):
    with pytest.raises((TypeError, ValueError), match=r"File|empty") as caught:
        await Agent(ScriptedModel(["ok"])).run(goal)
    assert "PNG" not in str(caught.value)


@pytest.mark.parametrize(
    ("result", "parts"),
    [
        (PICTURE, [PICTURE]),
        ((PICTURE, "is", OTHER), [PICTURE, "is", OTHER]),
        (iter(["lazy", PICTURE]), ["lazy", PICTURE]),
        ([{"page": 1}, PICTURE], ['{"page":1}', PICTURE]),
        (["only", "text"], ['["only","text"]']),
    ],
)
async def test_a_tool_returns_files(result, parts):
    run = await returning(result).run("go")
    assert run.messages[2].parts == parts and run.trace[1].files == run.messages[2].files


@pytest.mark.parametrize("limit", [1, 40, 200, 1000])
async def test_a_shortened_result_keeps_each_file_by_its_caption(limit):
    result = ["Before:", PICTURE, "a line\n" * 500, "After:", OTHER, "more " * 500]
    run = await returning(result, guardrails=Guardrails(max_tool_result_chars=limit)).run("go")
    told = run.messages[2]
    assert len(told.content) <= limit and told.files == (PICTURE, OTHER)
    if limit >= 200:
        before, first, between, second, _ = told.parts
        assert (before, first, between[-6:], second) == ("Before:", PICTURE, "After:", OTHER)


async def test_a_tool_in_a_process_returns_files():
    run = await Agent(ScriptedModel([call("draw"), "done"]), tools=[draw]).run("go")
    assert run.messages[2].parts == ["drawn", PICTURE]


@dataclass
class Page:
    image: File


class Report(BaseModel):
    image: File


@pytest.mark.parametrize(
    "result",
    [{"a": PICTURE}, [[PICTURE]], Page(PICTURE), Report(image=PICTURE), [OTHER, {PICTURE}]],
)
async def test_a_nested_file_is_an_error(result):
    run = await returning(result).run("go")
    assert run.error_type == "runner_crashed" and "can't go inside JSON" in run.error
    assert "iVBOR" not in run.to_json()


async def test_hooks_see_files_and_may_change_them():
    async def swap(call, proceed):
        return ["secret", OTHER, "end"] if await proceed(call) == PICTURE else None

    async def redact(request, proceed):
        masked = [replace(m, content=m.content.replace("secret", "*")) for m in request.messages]
        return await proceed(replace(request, messages=masked))

    agent = returning(PICTURE, tool_hooks=[swap], model_hooks=[redact])
    await agent.run([DOCUMENT, "my secret"])
    goal, _, result = agent.model.requests[1].messages
    assert (goal.parts, result.parts) == ([DOCUMENT, "my *"], ["*", OTHER, "end"])


async def test_a_result_that_a_hook_rejects_loses_its_files():
    async def no_files(request, proceed):
        return Rejected("no") if request.messages[-1].files else await proceed(request)

    run = await returning(["a", PICTURE, "b"], model_hooks=[no_files]).run("go")
    assert run.error_type == "check_failed" and not any(each.files for each in run.messages)


@pytest.mark.parametrize("hooks", [[], [lambda call, proceed: proceed(call)]])
async def test_a_side_effects_answer_may_have_files(hooks):
    agent = Agent(ScriptedModel([call("scan"), "done"]), tools=[scan], tool_hooks=hooks)
    waiting = Run.from_json((await agent.run(["scan", OTHER])).to_json())
    [pending] = waiting.pending
    with pytest.raises(ValueError, match="inside JSON"):
        await agent.resume(waiting, {pending.id: {"image": PICTURE}})
    run = await agent.resume(waiting, {pending.id: [PICTURE, "scanned"]})
    assert [each.parts for each in run.messages[::2]] == [["scan", OTHER], [PICTURE, "scanned"]]


async def test_a_wait_is_for_one_goals_files():
    agent = Agent(ScriptedModel([call("scan")], repeat=True), tools=[scan])
    runs = [await agent.run(["go", f], idempotency_key="k") for f in (PICTURE, PICTURE, OTHER)]
    assert runs[0].pending[0].id == runs[1].pending[0].id != runs[2].pending[0].id


async def test_only_the_same_file_is_a_repeat():
    limits = {"turns": 4, "guardrails": Guardrails(max_repeats=2)}
    assert (await returning(*(File(png(seed=n)) for n in range(4)), **limits).run("go")).ok
    stuck = await returning(*(File(png()) for _ in range(4)), **limits).run("go")
    assert stuck.error_type == "max_repeats_reached"


async def test_a_stage_takes_files_as_its_input_or_from_its_goal():
    agent = Agent(model := ScriptedModel(["a cat"], repeat=True))
    stages = [Stage("see", agent), Stage("check", agent, goal=lambda c: [OTHER, c.input])]
    assert (await Pipeline("p", stages).run(PICTURE)).ok
    assert [each.messages[0].parts for each in model.requests] == [[PICTURE], [OTHER, "a cat"]]
    assert "inside JSON" in (await Pipeline("p", stages).run({"scan": PICTURE})).error


@pytest.mark.parametrize("limit", [{"max_context_messages": 6}, {"max_context_tokens": 4000}])
async def test_compression_keeps_the_goals_files_and_names_the_rest(limit):
    shots = [File(png(1000, 1000, seed=n)) for n in range(5)]
    agent = returning(*shots, turns=5, guardrails=Guardrails(**limit))
    agent.model.usage = None
    assert (await agent.run(["compare", PICTURE])).ok
    goal, summary, *_, newest = agent.model.requests[-1].messages
    assert (goal.files, summary.files, newest.files) == ((PICTURE,), (), (shots[-1],))
    assert "tool returned: [a file, no longer shown: image/png" in summary.content


async def estimate(model, file):
    async def tokens(goal):
        return (await Agent(ScriptedModel(["ok"], name=model, usage=None)).run(goal)).usage

    return (await tokens(["a", file])).estimated_tokens - (await tokens("a")).estimated_tokens


@pytest.mark.parametrize(
    ("model", "width", "height", "tokens"),
    [
        ("gpt-4o", 1024, 1024, 765),
        ("gpt-4o", 2048, 4096, 1105),
        ("openai/gpt-4o-mini", 128, 64, 8500),
        ("gpt-4.1-nano", 1024, 1024, 2520),
        ("gpt-5.5", 1024, 1024, 1229),
        ("claude-sonnet-4-20250514", 4000, 3000, 1600),
        ("claude-haiku-4-5", 4000, 3000, 1600),
        ("claude-opus-4-7", 4000, 3000, 4784),
        ("claude-sonnet-5-5", 2356, 1530, 4675),
        ("gemini-2.5-flash", 384, 200, 258),
        ("gemini-3-pro", 4000, 3000, 1120),
    ],
)
async def test_an_image_counts_by_its_pixels_and_its_model(model, width, height, tokens):
    assert await estimate(model, File(png(width, height))) == tokens
    assert await estimate(model, File(png(width, height, size=100_000))) == tokens


async def test_a_pdf_counts_by_its_pages_and_a_url_as_a_large_file():
    assert await estimate("gemini-2.5-pro", File(pdf(12, packed=True))) == 12 * 258
    assert await estimate("gpt-4o", LINK) == 765


async def test_a_file_that_cannot_fit_a_limit_is_not_sent():
    agent = Agent(model := ScriptedModel(["ok"]), guardrails=Guardrails(max_total_tokens=20_000))
    assert (await agent.run(File(pdf(50)))).error_type == "max_total_tokens_reached"
    assert model.requests == [] and (await agent.run(LARGE)).ok


@pytest.mark.parametrize("limit", ["max_total_tokens", "max_context_tokens"])
async def test_a_file_that_cannot_fit_does_not_stop_a_sessions_next_turn(limit):
    agent = Agent(ScriptedModel(["ok"]), guardrails=Guardrails(**{limit: 20_000}))
    session = await Session.open(agent, "s")
    assert [(await session.run(goal)).ok for goal in (File(pdf(50)), "hello")] == [False, True]


async def test_the_providers_count_replaces_an_estimate_that_was_far_too_high():
    agent = returning("a", "b", "c", turns=3, guardrails=Guardrails(max_total_tokens=31_000))
    agent.model.usage = Usage(2000, 5)
    assert (await agent.run(File(pdf(10)))).ok


async def test_a_run_holds_each_files_bytes_once():
    inner = Agent(
        ScriptedModel([call("look"), call("scan")]), tools=[*returning(LARGE).tools, scan]
    )
    copies = (File(bytearray(LARGE.data)) for _ in range(4))
    outer = Agent(
        ScriptedModel([call("look")] * 4 + [call("inner", goal="go")]),
        tools=[*returning(*copies).tools, inner.as_tool("inner")],
        guardrails=Guardrails(max_context_messages=6),
    )
    run = await outer.run([LARGE, "and", LINK])
    assert run.compressed and run.checkpoint.delegations
    text, pickled = run.to_json(), pickle.dumps(run)
    assert text.count(LARGE.base64) == pickled.count(LARGE.data[:5000]) == 1
    assert Run.from_json(text) == pickle.loads(pickled) == run
    assert Run.from_json(text.replace('"version":4', '"version":3')) == run


async def test_a_run_of_only_text_is_written_without_fields_for_files():
    inner = Agent(ScriptedModel([call("scan")]), tools=[scan])
    script = [call("look"), call("inner", goal="go")]
    agent = Agent(ScriptedModel(script), tools=[*returning("a").tools, inner.as_tool("inner")])
    text = (await agent.run("go")).to_json()
    assert "files" not in text and "layout" not in text


@pytest.mark.parametrize("table", [{}, [], {PICTURE.digest: {"media_type": "a/b", "data": "?"}}])
async def test_json_that_has_lost_a_file_is_refused(table):
    saved = json.loads((await returning("a").run(PICTURE)).to_json())
    with pytest.raises(ValueError, match=r"expected a File|corrupt"):
        Run.from_json(json.dumps({**saved, "files": table}))
