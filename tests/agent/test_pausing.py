import asyncio

import pytest

from beam_agent import Agent, Guardrails, Rejected, Reply, Run, ToolContext, ToolError, Usage, tool
from beam_agent.testing import ScriptedModel, call
from tests.support.checks import add, assert_spans_pair, assert_valid_transcript, python

PAY, ADD = call("pay", cents=5), call("add", a=1, b=2)


@tool(needs_approval=True)
def pay(cents: int, context: ToolContext) -> str:
    return f"paid {cents} under {context.idempotency_key}"


@tool(side_effect=True)
def mail(to: str) -> str:
    raise AssertionError("a side effect runs elsewhere")


def agent(*script, tools=(pay, mail, add), limits=None, **options):
    model = ScriptedModel(script)
    return Agent(model, tools=tools, guardrails=Guardrails(**limits or {}), **options)


def answer(run, value):
    return {each.id: value for each in run.pending}


def results(run):
    return [message.content for message in run.new_messages if message.role == "tool"]


async def test_a_run_suspends_on_its_waiting_calls_and_runs_the_rest(seen):
    banker = agent(
        [PAY, ADD, call("mail", to="ada")], "done", required_tools=["add", "pay", "mail"]
    )
    run = await banker.run("go")
    assert (run.ok, run.error_type, run.execution_status) == (False, None, "suspended")
    assert [(each.name, each.waits_for) for each in run.pending] == [
        ("pay", "approval"),
        ("mail", "result"),
    ]
    assert results(run) == ["3"]
    assert (seen[-1].metadata["outcome"], seen[-1].metadata["execution_status"]) == (
        "ok",
        "suspended",
    )

    paying, mailing = run.pending
    resumed = await banker.resume(run, {paying.id: True, mailing.id: {"sent": 1}})
    assert resumed.ok
    assert results(resumed) == [f"paid 5 under {paying.idempotency_key}", '{"sent":1}']
    assert (resumed.iterations, resumed.usage.total_tokens, resumed.history) == (
        1,
        15,
        run.messages,
    )
    assert len({event.metadata["run_id"] for event in seen}) == 2
    assert_valid_transcript(resumed.messages)
    assert_spans_pair(seen)


async def test_a_run_resumes_from_json_in_another_process():
    run = await agent(PAY).run("go")
    program = """
        import sys
        from beam_agent import Run, Reply, Usage
        from tests.agent.test_pausing import agent, answer, asyncio, results
        run = Run.from_json(sys.argv[1])
        print(results(asyncio.run(agent("done").resume(run, answer(run, True))))[0])
    """
    done = python(program, run.to_json())
    assert done.stdout == f"paid 5 under {run.pending[0].idempotency_key}\n", done.stderr


@pytest.mark.parametrize(
    ("first", "value", "told"),
    [
        (PAY, False, "Error: the call was refused."),
        (PAY, Rejected("Too much."), "Error: the call was refused. Too much."),
        (call("mail", to="x"), ToolError("bounced"), "Error: bounced"),
    ],
)
async def test_a_refusal_goes_to_the_model_and_is_no_success(first, value, told, seen):
    banker = agent(first, "sorry", required_tools=[first.name])
    run = await banker.run("go")
    resumed = await banker.resume(run, answer(run, value))
    assert (results(resumed), resumed.error_type) == ([told], "verification_failed")
    assert not seen.named("tool.start")


async def test_an_approved_side_effect_then_waits_for_its_result():
    banker = agent(call("mail", to="x"), "done", tools=[tool(mail, needs_approval=True)])
    first = await banker.run("go")
    second = await banker.resume(first, answer(first, True))
    assert second.pending[0].waits_for == "result"
    assert second.pending[0].idempotency_key == first.pending[0].idempotency_key
    assert (await banker.resume(second, answer(second, "sent"))).ok


async def test_nobody_is_asked_about_invalid_arguments():
    run = await agent(call("pay", cents="many"), "done").run("go")
    assert run.ok and "invalid arguments" in results(run)[0]


async def test_wrong_answers_are_refused_before_anything_runs(seen):
    banker = agent(PAY, "done")
    run = await banker.run("go")
    for answers, cause in (
        ({"x": True}, "isn't waiting"),
        ({}, "no answer"),
        (answer(run, "no"), "approval"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            await banker.resume(run, answers)
    assert not seen.named("tool.start")
    with pytest.raises(ValueError, match="only a suspended"):
        await banker.resume(await banker.resume(run, answer(run, True)), {})


@pytest.mark.parametrize(
    "limits",
    [{"max_iterations": 3}, {"max_tool_calls": 2}, {"max_total_tokens": 2500}, {"max_repeats": 1}],
)
async def test_limits_span_all_the_parts_of_a_run(limits):
    banker = agent(*[Reply("", [call("mail", to="x")], Usage(100, 900))] * 9, limits=limits)
    run, parts = await banker.run("go"), 1
    while run.pending:
        run, parts = await banker.resume(Run.from_json(run.to_json()), answer(run, "ok")), parts + 1
    assert (run.error_type, parts) == (f"{next(iter(limits))}_reached", 3)


async def test_time_spent_working_counts_and_time_spent_waiting_does_not():
    @tool(needs_approval=True)
    def left(context: ToolContext) -> float:
        return context.time_left_s

    model = ScriptedModel([call("left"), "done"], delay_s=0.1)
    timed = Agent(model, tools=[left], guardrails=Guardrails(max_execution_time_ms=10_000))
    run = await timed.run("go")
    await asyncio.sleep(0.5)
    remaining = float(results(await timed.resume(run, answer(run, True)))[0])
    assert 9.6 < remaining + (run.duration_ms - 100) / 1000 <= 9.91


async def test_the_goal_stays_pinned_across_a_suspension():
    banker = agent(*[ADD] * 4, PAY, *[ADD] * 4, "done", limits={"max_context_messages": 6})
    run = Run.from_json((await banker.run("the goal")).to_json())
    assert (await banker.resume(run, answer(run, True))).ok
    assert banker.model.requests[-1].messages[0].content == "the goal"


async def test_an_outside_result_survives_a_resume_that_cannot_start():
    run = await agent(call("mail", to="x")).run("go")
    resumed = await Agent("openai:keyless", tools=[mail]).resume(run, answer(run, "receipt 77"))
    assert (resumed.error_type, results(resumed)) == ("startup_failed", ["receipt 77"])


async def test_an_agent_without_the_approved_tool_refuses_to_resume():
    run = await agent(PAY).run("go")
    with pytest.raises(ValueError, match="no tool 'pay'"):
        await agent(tools=[add]).resume(run, answer(run, True))
