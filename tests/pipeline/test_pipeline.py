import asyncio
import contextvars
import pickle
import threading
import time
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from beam_agent import Agent, Guardrails, Rejected, Reply, Usage, drain, tool
from beam_agent.pipeline import Custom, Phase, Pipeline, Stage
from beam_agent.testing import FunctionModel, ScriptedModel, call, capture
from tests.support.checks import MARKER, add, assert_spans_pair, assert_valid_transcript, python

ADD = call("add", a=1, b=2)


def says(*script, **options):
    return Agent(ScriptedModel(script, repeat=True), tools=[add], **options)


def echo(context):
    return context.input


def crash(_):
    raise OSError(MARKER)


def endings(result):
    return [(stage.name, stage.outcome, stage.termination_cause) for stage in result.stages]


async def alone(work, **options):
    return (await Pipeline("p", [Stage("s", work, **options)]).run("in")).stages[0]


async def test_outputs_flow_through_agents_and_functions(seen):
    writer = says("a short draft")

    async def count(context):
        context.state["seen"] += 1
        return len(context.input.split())

    def report(context):
        return context.results["draft"].output, context.input, context.deps

    stages = [Stage("draft", writer), Stage("count", count), Stage("report", report)]
    state = {"seen": 0}
    result = await Pipeline("articles", stages).run("topic", state=state, deps="db")
    assert (result.ok, result.output) == (True, ("a short draft", 3, "db"))
    assert (result.state, state) == ({"seen": 1}, {"seen": 0})
    assert writer.model.requests[0].messages[-1].content == "topic"
    assert [cause for *_, cause in endings(result)] == ["NaturalCompletion", *["Completed"] * 2]
    assert [stage.usage.total_tokens for stage in result.stages] == [15, 0, 0]
    assert result.usage == result.stage("draft").runs[0].usage
    assert 0 < sum(stage.duration_ms for stage in result.stages) <= result.duration_ms
    assert seen.named("run.start")[0].metadata["parent_run_id"] == seen[0].metadata["run_id"]
    assert_spans_pair(seen)


async def test_a_typed_output_passes_as_an_object_and_becomes_the_next_goal_as_json():
    class Plan(BaseModel):
        steps: int

    echoer = Agent(FunctionModel(lambda request: request.messages[-1].content))
    stages = [
        Stage("plan", says('{"steps": 2}', output_type=Plan)),
        Stage("json", echoer),
        Stage("goal", echoer, goal=lambda context: f"Do {context.results['plan'].output.steps}."),
    ]
    result = await Pipeline("p", stages).run("go")
    assert [stage.output for stage in result.stages] == [Plan(steps=2), '{"steps":2}', "Do 2."]
    assert "no goal" in (await Pipeline("p", stages).run()).error


async def test_a_skipped_or_tolerated_stage_passes_its_input_on():
    stages = [
        Stage("skipped", crash, skip_if=lambda context: context.input == "in"),
        Stage("tolerated", crash, on_failure="continue"),
        Stage("last", echo, skip_if=lambda context: False),
    ]
    result = await Pipeline("p", stages).run("in")
    assert (result.ok, result.output) == (True, "in")
    assert [outcome for _, outcome, _ in endings(result)] == ["Skipped", "Failed", "Succeeded"]


async def test_a_failure_aborts_and_keeps_the_finished_stages(seen):
    result = await Pipeline("p", [Stage("a", says("x")), Stage("b", crash), Stage("c", echo)]).run(
        ""
    )
    assert (result.ok, result.output, result.error_type) == (False, None, "stage_failed")
    assert result.error == f"the stage 'b' failed: the function raised: OSError: {MARKER}"
    assert "in crash" in result.traceback
    assert [stage.output for stage in result.stages] == ["x", None]
    assert pickle.loads(pickle.dumps(result)).error == result.error
    assert MARKER not in str(seen)


async def test_an_agent_is_told_why_it_tries_again_and_every_attempt_counts():
    agent = says("long one", "long two", "ok")
    stage = await alone(agent, validate=lambda o: o == "ok" or Rejected("too long"), max_attempts=3)
    assert (stage.output, stage.attempts, len(stage.runs)) == ("ok", 3, 3)
    assert stage.usage.total_tokens == 45
    goal, answer, complaint = agent.model.requests[1].messages
    assert (goal.content, answer.content) == ("in", "long one")
    assert "too long" in complaint.content


async def test_compression_keeps_the_task_through_retries():
    agent = says("no", guardrails=Guardrails(max_context_messages=5))
    stage = await alone(agent, validate=lambda _: False, max_attempts=6)
    assert (stage.error_type, stage.attempts, stage.output) == ("validation_failed", 6, "no")
    last = agent.model.requests[-1].messages
    assert len(last) <= 5
    assert "in" in [message.content for message in last]


async def test_a_function_sees_its_attempt_and_feedback():
    def work(context):
        return context.attempt, context.feedback

    stage = await alone(work, validate=lambda o: o[0] == 2 or Rejected("again"), max_attempts=2)
    assert stage.output == (2, "again")


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"max_iterations": 2}, "MaxIterationsReached"),
        ({"max_tool_calls": 1}, "MaxToolCallsReached"),
        ({"max_total_tokens": 20}, "BudgetPressure"),
        ({"max_repeats": 1}, "StallDetected"),
        ({"max_execution_time_ms": 0}, "Failed"),
    ],
)
async def test_the_cause_follows_how_the_run_ended(limits, cause):
    agent = says(ADD, guardrails=Guardrails(**limits))

    async def raising(context):
        (await agent.run("go")).raise_for_error()

    for work in (agent, lambda context: agent.run("go"), raising):
        stage = await alone(work)
        assert (stage.outcome, stage.termination_cause) == ("Failed", cause)
        assert stage.error_type == stage.runs[0].error_type


@pytest.mark.parametrize("failed", [False, True])
async def test_a_custom_reason_stays_on_the_result(failed, seen):
    stage = await alone(lambda context: Custom(MARKER, 7, failed))
    assert (stage.ok, stage.termination_cause) == (not failed, "Custom")
    assert (stage.reason, stage.output) == (MARKER, 7)
    assert MARKER not in str(seen)


async def test_a_stage_cannot_suspend():
    agent = Agent(ScriptedModel([ADD]), tools=[tool(add, needs_approval=True)])
    assert (await alone(agent)).error_type == "cannot_suspend"


@settings(max_examples=40)
@given(*[st.none() | st.integers(0, 120)] * 3)
def test_the_three_budgets_hold_at_once(whole, phase, stage):
    looping = Stage("b", says(ADD), max_total_tokens=stage)
    phases = [
        Phase("one", [Stage("first", says("x"), on_failure="continue")]),
        Phase(
            "two", [Stage("a", says("x"), on_failure="continue"), looping], max_total_tokens=phase
        ),
    ]
    result = Pipeline("p", phases, max_total_tokens=whole).run_sync("go")
    first, a, b = (each.usage.total_tokens for each in result.stages)
    spent = ((first + a + b, whole), (a + b, phase), (b, stage))
    margins = [used - cap for used, cap in spent if cap is not None]
    assert result.usage.total_tokens == first + a + b
    if margins:  # None is passed by a whole call.
        assert max(margins) < 15
        assert result.stage("b").termination_cause == "BudgetPressure"


async def test_a_pipeline_inside_a_tool_answers_to_that_runs_limit():
    async def research() -> str:
        model = ScriptedModel([ADD], usage=Usage(50, 150), repeat=True)
        return (await alone(Agent(model, tools=[add]))).termination_cause

    limits = Guardrails(max_total_tokens=615)
    agent = Agent(ScriptedModel([call("research")]), tools=[research], guardrails=limits)
    run = await agent.run("")
    assert (run.messages[-1].content, run.usage.total_tokens) == ("BudgetPressure", 615)


async def test_a_timeout_holds_against_blocking_and_stubborn_work(seen):
    release = threading.Event()

    async def stubborn(context):
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return "late"

    judged = []
    for work in (lambda context: release.wait(), stubborn):
        stage = await alone(work, timeout_s=0.02, validate=judged.append)
        assert (stage.error_type, stage.output, judged) == ("stage_timeout", None, [])
    release.set()
    assert_spans_pair(seen)


async def test_a_timed_out_agent_keeps_its_run_and_tokens(seen):
    async def hang() -> None:
        await asyncio.sleep(60)

    stage = await alone(Agent(ScriptedModel([call("hang")]), tools=[hang]), timeout_s=0.3)
    [run] = stage.runs
    assert (stage.error_type, run.error_type) == ("stage_timeout", "execution_timeout")
    assert stage.usage.total_tokens == 15
    assert_valid_transcript(run.messages)
    assert_spans_pair(seen)


async def test_hooks_surround_their_phase_even_when_it_fails():
    def note(word):
        return lambda context: context.state.setdefault("log", []).append(word)

    def phase(name, work):
        return Phase(name, [Stage(name, work)], on_enter=note(f"<{name}"), on_exit=note(f"{name}>"))

    parts = [
        phase("a", note("a")),
        Stage("bare", note("bare")),
        phase("b", crash),
        phase("c", echo),
    ]
    result = await Pipeline("p", parts).run()
    assert result.state["log"] == ["<a", "a", "a>", "bare", "<b", "b>"]
    assert [stage.phase for stage in result.stages] == ["a", None, "b"]


@pytest.mark.parametrize("error", [OSError, SystemExit, asyncio.CancelledError, StopIteration])
@pytest.mark.parametrize(
    "at", ["work", "goal", "skip_if", "validate", "on_enter", "on_exit", "gate"]
)
async def test_whatever_anything_raises_is_a_failed_result(at, error, seen):
    def raising(_):
        raise error

    def options(*names):
        return {at: raising} if at in names else {}

    stage = Stage("s", **{"work": says("x"), **options("work", "goal", "skip_if", "validate")})
    phase = Phase("ph", [stage], **options("on_enter", "on_exit"))
    result = await Pipeline("p", [phase], **options("gate")).run("go")
    assert not result.ok
    assert error.__name__ in result.traceback
    assert seen[-1].metadata["error_type"] == result.error_type
    assert_spans_pair(seen)


@pytest.mark.parametrize(
    ("verdict", "error"),
    [
        (True, None),
        (False, "the gate rejected it"),
        (Rejected("no draft"), "no draft"),
        (None, "the gate returned NoneType, not a bool or Rejected"),
    ],
)
async def test_the_gate_has_the_last_word(verdict, error):
    pipeline = Pipeline("p", [Stage("s", echo)], gate=lambda r: r.output == "in" and verdict)
    result = await pipeline.run("in")
    assert (result.ok, result.error, result.output) == (error is None, error, "in")


@pytest.mark.parametrize("timeout_s", [None, 30])
async def test_cancellation_raises_closes_spans_and_starts_nothing_more(timeout_s, seen):
    entered, exited, later = asyncio.Event(), asyncio.Event(), []

    async def swallow(context):
        await says("x").run("go")
        entered.set()
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            return "late"

    async def on_exit(context):
        exited.set()

    first = Stage("a", swallow, timeout_s=timeout_s, on_failure="continue")
    phase = Phase("ph", [first, Stage("b", later.append, skip_if=later.append)], on_exit=on_exit)
    task = asyncio.create_task(Pipeline("p", [phase]).run())
    await entered.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.wait_for(exited.wait(), 10)
    ending = [f"beam_agent.{n}" for n in ("stage.usage", "stage.exception", "pipeline.exception")]
    assert (seen.names[-3:], later) == (ending, [])
    assert seen[-3].measurements["input_tokens"] == 10
    assert_spans_pair(seen)


async def test_concurrent_runs_share_nothing_and_leave_the_callers_context():
    variable = contextvars.ContextVar("variable", default=None)

    async def keep(context):
        variable.set(context.input)
        context.state["mine"] = context.input
        await asyncio.sleep(0)

    pipeline = Pipeline("p", [Stage("a", keep), Stage("b", lambda context: context.state["mine"])])
    results = await asyncio.gather(*map(pipeline.run, range(20)))
    assert [result.output for result in results] == list(range(20))
    await pipeline.run(1)
    assert variable.get() is None


def test_a_pipeline_pickles_and_runs_two_thousand_stages():
    pipeline = Pipeline("p", [Stage(f"s{n}", echo) for n in range(2000)])
    with capture("beam_agent.stage.stop") as stops:
        assert pickle.loads(pickle.dumps(pipeline)).run_sync(7).output == 7
    assert len(stops) == 2000


ONE = Stage("s", echo)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Pipeline("p", []), "no stages"),
        (lambda: Phase("ph", []), "no stages"),
        (lambda: Pipeline("", [ONE]), "name"),
        (lambda: Pipeline("p", [echo]), "list of Stage or Phase"),
        (lambda: Pipeline("p", [ONE, Phase("ph", [ONE])]), "stage name 's' is repeated"),
        (lambda: Pipeline("p", [Phase("x", [ONE]), Phase("x", [Stage("t", echo)])]), "phase name"),
        (lambda: Pipeline("p", [ONE], max_total_tokens=-1), "max_total_tokens"),
        (lambda: Phase("ph", [ONE], max_total_tokens=1.5), "max_total_tokens"),
        (lambda: Stage("s", echo, max_total_tokens=True), "max_total_tokens"),
        (lambda: Stage("s", "text"), "Agent or a function"),
        (lambda: Stage("s", echo, goal=echo), "goal is for an agent"),
        (lambda: Stage("s", echo, skip_if=True), "skip_if"),
        (lambda: Stage("s", echo, max_attempts=2), "needs validate"),
        (lambda: Stage("s", echo, timeout_s=-1), "timeout_s"),
        (lambda: Stage("s", echo, on_failure="retry"), "on_failure"),
    ],
)
def test_bad_construction_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("waiting_in", ["on_enter", "stage"])
async def test_on_exit_finishes_when_work_returns_just_as_the_caller_cancels(waiting_in):
    waiting, release, exited, later = asyncio.Event(), asyncio.Event(), asyncio.Event(), []

    async def wait(context):
        waiting.set()
        await release.wait()

    async def on_exit(context):
        await asyncio.sleep(0.001)
        exited.set()

    stages = [Stage("a", wait)] if waiting_in == "stage" else []
    stages.append(Stage("b", echo, skip_if=later.append))
    on_enter = wait if waiting_in == "on_enter" else None
    phase = Phase("ph", stages, on_enter=on_enter, on_exit=on_exit)
    task = asyncio.create_task(Pipeline("p", [phase], gate=later.append).run())
    await waiting.wait()
    await asyncio.sleep(0.01)
    task.cancel()
    release.set()
    await asyncio.wait_for(exited.wait(), 10)
    await asyncio.wait([task])
    assert (task.cancelled(), later) == (True, [])


@pytest.mark.parametrize("enters", [True, False])
async def test_on_exit_follows_a_sync_on_enter_that_returns_after_a_cancellation(enters):
    began, release, exited, later = threading.Event(), threading.Event(), asyncio.Event(), []

    def on_enter(context):
        began.set()
        release.wait(10)
        if not enters:
            raise OSError
        context.state["lock"] = "taken"

    async def on_exit(context):
        later.append(context.state.get("lock"))
        exited.set()

    phase = Phase("ph", [Stage("s", later.append)], on_enter=on_enter, on_exit=on_exit)
    task = asyncio.create_task(Pipeline("p", [phase]).run())
    await asyncio.to_thread(began.wait, 10)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), later) == (True, [])
    release.set()
    with suppress(TimeoutError):
        await asyncio.wait_for(exited.wait(), 5 if enters else 0.1)
    assert later == (["taken"] if enters else [])


@pytest.mark.parametrize("drains", [True, False])
def test_neither_drain_nor_the_loops_end_comes_before_an_owed_on_exit(drains):
    began, calls = threading.Event(), []

    def on_enter(context):
        began.set()
        time.sleep(0.5)
        calls.append("enter")

    async def main():
        phase = Phase("ph", [Stage("s", calls.append)], on_enter=on_enter, on_exit=on_exit)
        task = asyncio.create_task(Pipeline("p", [phase]).run())
        await asyncio.to_thread(began.wait, 10)
        task.cancel()
        await asyncio.wait([task])
        return drains and await drain(10) and calls.copy()

    def on_exit(context):
        time.sleep(0.1)
        calls.append("exit")

    assert asyncio.run(main()) == (drains and ["enter", "exit"])
    assert calls == ["enter", "exit"]


def test_a_sync_on_exit_follows_an_on_enter_that_outlasts_the_loop(monkeypatch):
    monkeypatch.setattr("beam_agent.pipeline.phase_hooks._CLOSING_SECONDS", 0.01)
    began, loop_ended, exited = threading.Event(), threading.Event(), threading.Event()

    async def main():
        phase = Phase(
            "ph",
            [ONE],
            on_enter=lambda _: (began.set(), loop_ended.wait(10)),
            on_exit=lambda _: exited.set(),
        )
        task = asyncio.create_task(Pipeline("p", [phase]).run())
        await asyncio.to_thread(began.wait, 10)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert not exited.is_set()
    loop_ended.set()
    assert exited.wait(10)


def test_a_forked_child_leaves_an_owed_on_exit_to_its_parent():
    code = """
        import asyncio, gc, os, warnings
        from beam_agent.pipeline import Phase, Pipeline, Stage
        warnings.simplefilter("ignore")
        async def stage(context):
            loop.stop()
            await asyncio.Event().wait()
        phase = Phase("a", [Stage("s", stage)], on_exit=lambda _: print(os.getpid() == parent))
        parent, loop = os.getpid(), asyncio.new_event_loop()
        loop.create_task(Pipeline("p", [phase]).run())
        loop.run_forever()
        if os.fork():
            os.wait()
        else:
            for task in asyncio.all_tasks(loop):
                task.get_coro().close()
    """
    assert python(code).stdout.split() == ["True"]


async def test_a_sync_on_exit_runs_once_whenever_the_cancellation_comes():
    exits = []

    async def cancelled_after(turns):
        ended = asyncio.Event()

        async def stage(context):
            ended.set()

        phase = Phase("ph", [Stage("s", stage)], on_exit=lambda _: exits.append(turns))
        task = asyncio.create_task(Pipeline("p", [phase]).run())
        await ended.wait()
        for _ in range(turns % 8):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    await asyncio.gather(*map(cancelled_after, range(300)))
    assert await drain(30) and sorted(exits) == list(range(300))


@pytest.mark.parametrize("during", ["enter", "stage", "exit"])
@pytest.mark.parametrize(
    "call",
    [
        "pipeline.run_sync()",
        "asyncio.run(pipeline.run())",
        "asyncio.new_event_loop().run_until_complete(pipeline.run())",
    ],
)
def test_ctrl_c_lets_a_sync_on_exit_finish(during, call):
    code = f"""
        import asyncio, os, signal, time
        from beam_agent.pipeline import Phase, Pipeline, Stage
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def step(name):
            def work(context):
                if name == {during!r}:
                    time.sleep(0.1)
                    os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.4 if name in ({during!r}, "exit") else 0)
                if name != "stage":
                    print(name, flush=True)
            return work
        stages = [Stage("s", step("stage"))]
        pipeline = Pipeline("p", [Phase("a", stages, on_enter=step("enter"), on_exit=step("exit"))])
        try:
            {call}
        except KeyboardInterrupt:
            pass
    """
    assert python(code).stdout.split() == ["enter", "exit"]


@pytest.mark.parametrize(
    ("inner", "ending"),
    [
        (Pipeline("i", [ONE]), ("in", None, "Completed")),
        (Pipeline("i", [Stage("s", crash)]), (None, "stage_crashed", "Failed")),
        (Pipeline("i", [ONE], gate=lambda _: False), (None, "validation_failed", "Failed")),
        (
            Pipeline("i", [Stage("s", says("x"))], max_total_tokens=0),
            (None, "max_total_tokens_reached", "BudgetPressure"),
        ),
    ],
)
async def test_a_stage_ends_as_the_pipeline_that_it_returns_did(inner, ending):
    stage = await alone(lambda context: inner.run(context.input))
    assert (stage.output, stage.error_type, stage.termination_cause) == ending


async def test_a_returned_rejection_is_no_output():
    stage = await alone(lambda context: Rejected("no sources"))
    assert (stage.output, stage.error_type, stage.error) == (
        None,
        "validation_failed",
        "no sources",
    )


async def test_a_run_left_going_makes_the_usage_incomplete():
    asked, release, tasks = asyncio.Event(), asyncio.Event(), []

    async def answer(request):
        asked.set()
        await release.wait()
        return "late"

    async def start(context):
        tasks.append(asyncio.create_task(Agent(FunctionModel(answer)).run("go")))
        await asked.wait()

    result = await Pipeline("p", [Stage("s", start)]).run()
    release.set()
    assert (await tasks[0]).ok
    assert (result.usage.complete, result.stages[0].usage.complete) == (False, False)


async def test_a_replayed_reply_counts_in_the_result_but_not_in_the_stages_event(seen):
    async def replay_the_first(request, proceed, context):
        return await proceed(request) if context.iteration > 1 else Reply("", [ADD], Usage(10, 5))

    agent = Agent(ScriptedModel("done"), tools=[add], model_hooks=[replay_the_first])
    result = await Pipeline("p", [Stage("only", agent)]).run("go")
    assert result.usage.input_tokens == 20
    assert seen.named("stage.usage")[0].measurements["input_tokens"] == 10


async def test_neighbouring_sync_stages_share_a_thread_and_may_return_coroutines(seen):
    stages = [
        Stage("one", lambda context: [threading.get_ident()]),
        Stage("two", lambda context: asyncio.sleep(0.001, [*context.input, threading.get_ident()])),
        Stage("bad", lambda context: next(iter(())), on_failure="continue"),
        Stage("three", lambda context: {*context.input, threading.get_ident()}),
    ]
    result = await Pipeline("p", stages).run()
    assert [stage.ok for stage in result.stages] == [True, True, False, True]
    assert len(result.output) == 1 and threading.get_ident() not in result.output
    assert_spans_pair(seen)


async def test_a_coroutine_that_a_function_returns_too_late_is_closed():
    late = asyncio.sleep(60)
    stage = Stage("slow", lambda context: time.sleep(0.2) or late, timeout_s=0.1)
    assert (await Pipeline("p", [stage]).run()).stages[0].error_type == "stage_timeout"
    async with asyncio.timeout(10):
        while late.cr_frame is not None:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("blocks", [True, False])
async def test_cancellation_stops_a_stretch_of_sync_stages(blocks, seen):
    release, ran = threading.Event(), []
    wait = (lambda context: release.wait(60)) if blocks else (lambda context: asyncio.sleep(60))
    before = asyncio.all_tasks()
    task = asyncio.ensure_future(Pipeline("p", [Stage("a", wait), Stage("b", ran.append)]).run())
    while not seen.named("stage.start"):
        await asyncio.sleep(0.001)
    task.cancel()
    await asyncio.wait([task])
    release.set()
    await asyncio.sleep(0.1)
    assert (ran, seen.names[-1]) == ([], "beam_agent.pipeline.exception")
    assert asyncio.all_tasks() == before
    assert_spans_pair(seen)
