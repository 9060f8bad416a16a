"""A sub-agent's pending calls suspend its parent, and are answered through it."""

import json
import pickle
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_agent import (
    Agent,
    Budget,
    Guardrails,
    Rejected,
    Run,
    Session,
    ToolContext,
    ToolError,
    Usage,
    tool,
)
from beam_agent.pipeline import Pipeline, Stage
from beam_agent.testing import FunctionModel, ScriptedModel, call
from tests.support.checks import MARKER, add, assert_spans_pair, assert_valid_transcript, python

EFFECTS = "\nIts calls to these tools may have taken effect: "


@tool(needs_approval=True)
async def refund(order: int, context: ToolContext) -> str:
    context.deps.append(order)
    return f"refunded {order}"


@tool(side_effect=True)
def mail(to: str) -> str:
    raise AssertionError("a side effect runs elsewhere")


async def note(text: str, context: ToolContext) -> str:
    context.deps.append(text)
    return "noted"


def playing(name, *turns, tools=(refund, mail, note), **options):
    """An agent that keeps no state: it makes each turn's calls, then answers with their results."""

    def reply(request):
        turn = sum(message.role == "assistant" for message in request.messages)
        results = [message.content for message in request.messages if message.role == "tool"]
        return turns[turn] if turn < len(turns) else f"{name}({', '.join(results)})"

    return Agent(FunctionModel(reply, usage=Usage(10, 5)), tools=tools, name=name, **options)


def above(name, *children, **options):
    calls = [call(child.name, goal="go") for child in children]
    return playing(name, calls, tools=[child.as_tool() for child in children], **options)


def refunds(*orders):
    return [call("refund", order=order) for order in orders]


def stored(run):
    return Run.from_json(run.to_json())


def yes(waiting):
    return {each.id: True for each in waiting.pending}


async def test_the_parent_shows_the_childs_calls_and_the_child_goes_on_where_it_was(seen):
    clerk, done = playing("clerk", call("note", text=MARKER), refunds(7, 8)), []
    boss = above("boss", clerk)
    run = await boss.run("go", deps=done)
    assert [(each.name, each.arguments, each.via) for each in run.pending] == [
        ("refund", '{"order":7}', ("clerk",)),
        ("refund", '{"order":8}', ("clerk",)),
    ]
    assert (run.execution_status, run.usage.total_tokens, done) == ("suspended", 45, [MARKER])

    answers = dict(zip(yes(run), (True, Rejected("too late")), strict=True))
    run = await boss.resume(stored(run), answers, deps=done)
    assert run.answer == "boss(clerk(noted, refunded 7, Error: the call was refused. too late))"
    assert (done, run.usage.total_tokens) == ([MARKER, 7], 30)
    assert_valid_transcript(run.messages)
    assert_spans_pair(seen)
    assert MARKER not in repr(seen) and not seen.named("exception")


async def test_waits_of_several_depths_and_kinds_come_together_in_order():
    deep = above("middle", playing("deep", refunds(1), refunds(2)))
    poster, done = playing("poster", call("mail", to="ada")), []
    calls = [call("middle", goal="go"), *refunds(3), call("poster", goal="go")]
    boss = playing("boss", calls, tools=[deep.as_tool(), refund, poster.as_tool()])
    run = await boss.run("go", deps=done)
    assert [(each.via, each.waits_for) for each in run.pending] == [
        (("middle", "deep"), "approval"),
        ((), "approval"),
        (("poster",), "result"),
    ]
    answers = dict(zip(yes(run), (True, True, iter(["sent"])), strict=True))
    second = await boss.resume(pickle.loads(pickle.dumps(run)), answers, deps=done)
    with pytest.raises(ValueError, match="isn't waiting"):
        await boss.resume(second, {run.pending[0].id: True}, deps=done)
    last = await boss.resume(stored(second), yes(second), deps=done)
    assert last.answer == 'boss(refunded 3, poster(["sent"]), middle(deep(refunded 1, refunded 2)))'
    assert sorted(done) == [1, 2, 3]


async def test_two_calls_to_one_sub_agent_are_told_apart():
    clerk, done = playing("clerk", refunds(7)), []
    boss = playing("boss", [call("clerk", goal="go")] * 2, tools=[clerk.as_tool()])
    run = await boss.run("go", deps=done)
    assert len({each.idempotency_key for each in run.pending}) == 2
    run = await boss.resume(run, dict(zip(yes(run), (False, True), strict=True)), deps=done)
    assert run.answer == "boss(clerk(Error: the call was refused.), clerk(refunded 7))"


async def test_a_yes_for_a_gated_sub_agent_is_no_yes_for_its_tools_and_is_asked_once():
    gated = tool(playing("clerk", refunds(7)).as_tool(), needs_approval=True, timeout_s=5)
    boss, done = playing("boss", call("clerk", goal="go"), tools=[gated]), []
    run, asked = await boss.run("go", deps=done), []
    while run.pending:
        assert not done
        asked.append(run.pending[0].name)
        run = await boss.resume(stored(run), yes(run), deps=done)
    assert (asked, done, run.ok) == (["clerk", "refund"], [7], True)


async def test_it_resumes_in_another_process(tmp_path):
    session = await Session.open(
        above("boss", playing("clerk", refunds(7, 8))), "s", store=tmp_path / "s.db"
    )
    await session.run("go")
    done = python(
        """
        import asyncio, sys
        from tests.agent.test_nested_approvals import *

        async def main():
            boss = above("boss", playing("clerk", refunds(7, 8)))
            session = await Session.open(boss, "s", store=sys.argv[1])
            *_, run = [item async for item in session.stream_resume(yes(session), deps=[])]
            print(run.answer)

        asyncio.run(main())
        """,
        str(tmp_path / "s.db"),
    )
    assert done.stdout == "boss(clerk(refunded 7, refunded 8))\n", done.stderr
    with pytest.raises(ValueError, match="isn't suspended"):
        await session.resume(yes(session))
    assert_valid_transcript(session.messages)


@pytest.mark.parametrize(
    "edit",
    [
        lambda run, child: run["pending"][0].update(arguments='{"order":1}'),
        lambda run, child: child["pending"][0].update(arguments='{"order":9}', given='{"order":9}'),
        lambda run, child: run["pending"][0].update(via=[]),
        lambda run, child: run["pending"].pop(),
        lambda run, child: run["checkpoint"].update(delegations=[]),
        lambda run, child: run["checkpoint"]["delegations"][0]["call"].update(name="other"),
        lambda run, child: child.update(history=child["history"][:1]),
    ],
)
async def test_an_edited_run_raises_before_anything_runs(edit):
    boss, done = above("boss", playing("clerk", refunds(7, 8))), []
    data = json.loads((await boss.run("go")).to_json())
    edit(data, data["checkpoint"]["delegations"][0]["run"])
    run = Run.from_json(json.dumps(data))
    with pytest.raises(ValueError, match="altered"):
        await boss.resume(run, yes(run), deps=done)
    assert not done


async def test_a_resume_that_the_child_could_not_make_raises_before_anything_runs():
    clerk = playing("clerk", refunds(7), budget=Budget(max_tokens=9_999, name="clerks"))
    run = await above("boss", clerk).run("go")
    for other, error in (
        (playing("boss"), "no sub-agent 'clerk'"),
        (above("boss", replace(clerk, tools=[])), "no tool 'refund'"),
        (above("boss", replace(clerk, budget=None)), "the budget clerks"),
    ):
        with pytest.raises(ValueError, match=error):
            await other.resume(run, yes(run))


async def test_limits_and_budgets_count_each_thing_once_across_suspensions(seen):
    budget, clerk = Budget(max_tokens=9_999), playing("clerk", refunds(1), refunds(2), refunds(3))
    boss = playing(
        "boss", call("clerk", goal="go"), call("note", text="x"), tools=[clerk.as_tool(), note]
    )
    options = {"deps": [], "budget": budget}
    runs = [
        await boss.run("go", guardrails=Guardrails(max_tool_calls=2), labels={"n": 0}, **options)
    ]
    while (run := runs[-1]).pending:
        seen.clear()
        runs.append(await boss.resume(stored(run), yes(run), labels={"n": len(runs)}, **options))
    assert runs[-1].ok and {event.metadata["n"] for event in seen} == {3}
    assert await budget.spent_tokens() == sum(run.usage.total_tokens for run in runs) == 7 * 15


async def test_the_childs_own_limits_go_on_from_where_they_were():
    clerk = playing("clerk", refunds(1), refunds(2), guardrails=Guardrails(max_tool_calls=1))
    run = await (boss := above("boss", clerk)).run("go")
    run = await boss.resume(stored(run), yes(run), deps=[])
    assert run.answer == f"boss(Error: the agent failed (max_tool_calls_reached){EFFECTS}refund.)"


async def test_the_parent_is_told_what_a_child_had_done_before_it_failed():
    calls = [*refunds(7), call("mail", to="ada")]
    deep = playing("deep", call("note", text="x"), calls)
    boss = above("boss", above("middle", deep, verifier=lambda run: False))
    run = await boss.run("go", deps=[])
    run = await boss.resume(run, dict(zip(yes(run), (False, "sent"), strict=True)), deps=[])
    assert run.answer.endswith(f"failed (verification_failed){EFFECTS}deep, mail, note.)")


async def test_so_it_is_of_a_child_that_never_waited_but_not_of_calls_that_never_ran():
    clerk = playing("clerk", [call("note", text="x"), call("refund")], verifier=lambda run: False)
    run = await above("boss", clerk).run("go", deps=[])
    assert run.answer == f"boss(Error: the agent failed (verification_failed){EFFECTS}note.)"


@pytest.mark.parametrize("proceeds", [True, False])
async def test_and_of_a_call_that_a_hook_refused_only_if_it_ran(proceeds):
    async def refuse(call, proceed):
        if proceeds:
            await proceed(call)
        return Rejected()

    clerk = playing("clerk", call("note", text="x"), tool_hooks=[refuse], verifier=lambda _: False)
    assert (EFFECTS in (await above("boss", clerk).run("go", deps=[])).answer) == proceeds


@pytest.mark.parametrize("tried", ["note", "pay"])
async def test_a_hooks_refusal_says_whether_the_tool_that_was_asked_for_was_tried(tried):
    async def pay(text: str) -> str:
        raise ToolError("the bank gave no answer")

    async def refuse(asked, proceed):
        with suppress(ToolError):
            await proceed(replace(asked, name=tried))
        return Rejected("No.")

    clerk = playing("clerk", call("pay", text="x"), tools=[pay, note], tool_hooks=[refuse])
    assert ("may have taken effect" in (await clerk.run("go", deps=[])).answer) == (tried == "pay")


@pytest.mark.parametrize("waits", [1, 2])
async def test_and_of_a_call_that_failed_before_the_childs_wait(waits):
    async def pay() -> str:
        raise ToolError("the bank gave no answer")

    turns = call("pay"), *map(refunds, range(waits))
    boss = above("boss", playing("clerk", *turns, tools=[pay, refund], verifier=lambda _: False))
    run = await boss.run("go", deps=[])
    for _ in range(waits):
        run = await boss.resume(Run.from_json(run.to_json()), {run.pending[0].id: False}, deps=[])
    assert run.answer.endswith(f"{EFFECTS}pay.)")


async def test_and_of_what_the_child_did_after_its_wait():
    clerk = playing("clerk", refunds(1), call("note", text="x"), verifier=lambda run: False)
    run = await (boss := above("boss", clerk)).run("go", deps=[])
    run = await boss.resume(stored(run), yes(run), deps=[])
    assert run.answer.endswith(f"(verification_failed){EFFECTS}note, refund.)")


async def test_a_child_that_cannot_start_leaves_the_session_waiting(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    deep = Agent("openai:small", tools=[mail], name="deep")
    session = await Session.open(above("boss", above("middle", deep)), "s")
    answers = dict.fromkeys(yes(await session.run("go")), "sent")
    with monkeypatch.context() as keyless:
        keyless.delenv("OPENAI_BASE_URL")
        assert (await session.resume(answers)).error_type == "startup_failed"
    assert (await session.resume(answers)).answer == "boss(middle(The answer is sent.))"


async def test_the_parents_hooks_run_again_and_may_refuse_the_rest():
    async def stamp(call, proceed, context):
        if "refuse" in context.deps:
            raise ToolError("not now")
        return f"[{await proceed(replace(call, arguments={'goal': str(id(context))}))}]"

    boss = above("boss", playing("clerk", refunds(7)), tool_hooks=[stamp])
    run = await boss.run("go", deps=[])
    assert (await boss.resume(run, yes(run), deps=[])).answer == "boss([clerk(refunded 7)])"
    done = ["refuse"]
    assert (await boss.resume(run, yes(run), deps=done)).answer.startswith("boss(Error: not now")
    assert done == ["refuse"]


async def test_a_crash_beside_a_waiting_child_closes_its_call_truthfully():
    async def crash() -> None:
        raise KeyError

    calls, tools = (
        [call("clerk", goal="go"), call("crash")],
        [playing("clerk", refunds(7)).as_tool(), crash],
    )
    run = await playing(
        "boss", calls, tools=tools, guardrails=Guardrails(max_parallel_tools=1)
    ).run("go")
    assert (run.error_type, run.pending) == ("runner_crashed", ())
    assert run.messages[2].content.endswith("before this call returned.")
    assert_valid_transcript(run.messages)


async def test_in_a_stage_the_child_fails_and_its_parent_goes_on():
    result = await Pipeline("p", [Stage("s", above("boss", playing("clerk", refunds(7))))]).run(
        "go"
    )
    assert result.output == "boss(Error: the agent failed (cannot_suspend))"


TREES = st.recursive(
    st.just(None),
    lambda inner: st.lists(st.lists(inner, min_size=1, max_size=3), max_size=2),
    max_leaves=8,
)


@given(TREES.filter(bool), st.randoms())
async def test_in_any_tree_of_agents_exactly_the_approved_refunds_run_once(tree, random):
    numbers = iter(range(1000))

    def build(turns):
        """A turn is a list of calls: None is a refund, and a list is a sub-agent's turns."""
        tools, script = [refund], []
        for turn in turns:
            script.append([])
            for each in turn:
                if each is None:
                    script[-1] += refunds(next(numbers))
                else:
                    tools.append(build(each).as_tool())
                    script[-1].append(call(tools[-1].name, goal="go"))
        return playing(f"agent{next(numbers)}", *script, tools=tools)

    root, done, approved, ids = build(tree), [], [], []
    run = await root.run("go", deps=done)
    while run.pending:
        assert sorted(done) == sorted(approved)
        answers = {each.id: random.random() < 0.6 for each in run.pending}
        approved += [
            json.loads(each.arguments)["order"] for each in run.pending if answers[each.id]
        ]
        ids += [each.id for each in run.pending]
        run = await root.resume(stored(run), answers, deps=done)
    assert run.ok and sorted(done) == sorted(approved)
    assert len(ids) == len(set(ids)) == repr(tree).count("None")


async def test_a_resume_lists_each_sub_agents_remote_tools_once():
    class Remote:
        listings = 0

        async def list_tools(self):
            self.listings += 1
            return [refund]

    def calling(name, **arguments):
        return FunctionModel(lambda r: "done" if r.messages[1:] else call(name, **arguments))

    agent = Agent(calling("refund", order=7), tools=[remote := Remote()])
    for _ in range(3):
        agent = Agent(calling("below", goal="go"), tools=[agent.as_tool("below")])
    run = await agent.run("go")
    run = await agent.resume(run, {run.pending[0].id: True}, deps=(refunded := []))
    assert (run.ok, refunded, remote.listings) == (True, [7], 2)


async def test_a_sub_agents_instructions_that_raise_use_up_no_approval():
    written = []

    def instructions(deps):
        written.append(len(deps))
        return "Refund."

    def once(reply):
        return FunctionModel(lambda r: reply if r.messages[-1].role == "user" else "done")

    clerk = Agent(once(call("refund", order=7)), tools=[refund], instructions=instructions)
    boss = Agent(once(call("clerk", goal="go")), tools=[clerk.as_tool("clerk")])
    session = await Session.open(boss, "user")
    answers = {(await session.run("go", deps=[])).pending[0].id: True}
    assert (await session.resume(answers)).error_type == "startup_failed"  # It lacks `deps`.
    run = await session.resume(answers, deps=(refunded := []))
    assert (run.ok, refunded, len(written)) == (True, [7], 2)


async def test_a_chosen_call_that_was_folded_away_is_not_demanded_again_after_a_resume():
    script = [call("note", text="a"), *[call("add", a=n, b=1) for n in range(5)]]
    clerk = Agent(
        ScriptedModel([*script, call("refund", order=7), "Refunded."]),
        tools=[note, add, refund],
        tool_choice="note",
        guardrails=Guardrails(max_context_messages=8),
        name="clerk",
    )
    boss = Agent(ScriptedModel([call("clerk", goal="go"), "Done."]), tools=[clerk.as_tool()])
    run = Run.from_json((await boss.run("go", deps=[])).to_json())
    run = await boss.resume(run, {run.pending[0].id: True}, deps=[])
    assert run.messages[-2].content == "Refunded."
