"""Model hooks and tool hooks, and the other places where a user's code stands in a run's way."""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest

from beam_agent import (
    Agent,
    Budget,
    Guardrails,
    Message,
    ModelContext,
    ModelError,
    Rejected,
    Reply,
    Reset,
    Session,
    TextDelta,
    ToolCall,
    ToolContext,
    ToolError,
    Usage,
    telemetry,
    tool,
)
from beam_agent.models import Fallback, OpenAIChat, Prices, RateLimit, Retry
from beam_agent.pipeline import Pipeline, Stage
from beam_agent.testing import FunctionModel, ScriptedModel, call, capture
from tests.support.checks import MARKER, add, assert_spans_pair, assert_valid_transcript
from tests.support.server import says
from tests.support.stores import sqlite_url  # noqa: F401

ADD, PAY = call("add", a=1, b=2), call("pay", cents=500)
BUSY = ModelError("server_error", retry_after=0)


async def as_run(agent, goal, deps=None):
    return await agent.run(goal, deps=deps)


async def as_stream(agent, goal, deps=None):
    return [item async for item in agent.stream(goal, deps=deps)][-1]


async def as_session(agent, goal, deps=None):
    return await (await Session.open(agent, "s")).run(goal, deps=deps)


async def as_stage(agent, goal, deps=None):
    return (await Pipeline("p", [Stage("s", agent)]).run(goal, deps=deps)).stage("s").runs[-1]


async def as_resume(agent, goal, deps=None):
    """The agent takes over a run that another has left waiting."""
    fetch = tool(lambda: None, name="fetch", needs_approval=True)
    run = await Agent(ScriptedModel([call("fetch")], usage=Usage(0, 0)), tools=[fetch]).run(goal)
    return await agent.resume(run, {run.pending[0].id: False}, deps=deps)


@pytest.fixture(params=[as_run, as_stream, as_session, as_stage, as_resume])
def go(request):
    return request.param


@pytest.fixture(params=["memory", "sqlite"])
def place(request):
    return None if request.param == "memory" else request.getfixturevalue("sqlite_url")


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(needs_approval=True)
    async def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    return pay


def last_result(run):
    return [message.content for message in run.new_messages if message.role == "tool"][-1]


def answer(waiting, value=True):
    return {each.id: value for each in waiting.pending}


def noting(name, notes):
    async def hook(subject, proceed):
        notes.append(f"{name} in")
        result = await proceed(subject)
        notes.append(f"{name} out")
        return result

    return hook


def masked(request):
    clean = [replace(m, content=m.content.replace(MARKER, "***")) for m in request.messages]
    return replace(request, messages=clean)


async def cached(request, proceed):
    return Reply("remembered", usage=Usage(40, 20))


async def screen_request(request, proceed):
    if any(MARKER in message.content for message in request.messages):
        return Rejected("a secret")
    return await proceed(request)


async def screen_reply(request, proceed):
    reply = await proceed(request)
    return Rejected("a secret") if MARKER in repr(reply) else reply


class TestModelHooks:
    async def test_the_model_gets_the_request_as_a_hook_left_it(self, go):
        async def redact(request, proceed):
            return await proceed(masked(request))

        model = ScriptedModel([ADD, "done"])
        run = await go(Agent(model, tools=[add], model_hooks=[redact]), f"pin {MARKER}")
        assert [request.messages[0].content for request in model.requests] == ["pin ***"] * 2
        assert (run.answer, run.messages[0].content) == ("done", f"pin {MARKER}")

    async def test_the_answer_is_the_reply_as_a_hook_left_it(self, go):
        async def redact(request, proceed):
            return replace(await proceed(request), text="***")

        run = await go(Agent(ScriptedModel([MARKER]), model_hooks=[redact]), "go")
        assert (run.answer, run.usage.total_tokens) == ("***", 15)
        assert MARKER not in run.to_json()

    async def test_the_first_is_outermost(self, go):
        notes = []
        hooks = [noting("a", notes), noting("b", notes)]
        await go(Agent(ScriptedModel(["done"]), model_hooks=hooks), "go")
        assert notes == ["a in", "b in", "b out", "a out"]

    async def test_a_third_parameter_gets_the_deps(self, go):
        async def sign(request, proceed, context):
            return replace(await proceed(request), text=context.deps)

        run = await go(Agent(ScriptedModel(["done"]), model_hooks=[sign]), "go", "ada")
        assert run.answer == "ada"

    async def test_retries_fallbacks_and_billing_are_inside(self, go):
        budget, notes = Budget(max_tokens=10**6), []

        async def watch(request, proceed):
            reply = await proceed(masked(request))
            notes.append((reply.text, await budget.spent_tokens()))
            return reply

        first, second = ScriptedModel([BUSY] * 2), ScriptedModel([BUSY, "done"], name="second")
        policies = [Retry(2), Fallback(second)]
        await go(Agent(first, policies=policies, budget=budget, model_hooks=[watch]), MARKER)
        assert notes == [("done", 15)]
        assert [r.messages[0].content for r in first.requests + second.requests] == ["***"] * 4

    async def test_a_rate_limit_is_inside(self, go):
        async def stand_in(request, proceed):
            try:
                return await proceed(request)
            except ModelError as error:
                return Reply(error.kind.value)

        hourly = RateLimit(1, per_s=3600)
        agent = Agent(ScriptedModel(["done"]), policies=[hourly], model_hooks=[stand_in])
        assert [(await go(agent, "go")).answer for _ in range(2)] == ["done", "rate_limited"]

    @pytest.mark.parametrize("together", [False, True])
    async def test_each_proceeding_is_billed(self, go, together, seen):
        async def best_of_two(request, proceed):
            if together:
                return (await asyncio.gather(proceed(request), proceed(request)))[0]
            return [await proceed(request), await proceed(request)][0]

        budget = Budget(max_tokens=10**6)
        model = ScriptedModel(["one", "two"], delay_s=0.001)
        run = await go(Agent(model, budget=budget, model_hooks=[best_of_two]), "go")
        assert (run.answer, run.usage.total_tokens, await budget.spent_tokens()) == ("one", 30, 30)
        assert_spans_pair(seen)

    async def test_a_whole_reply_is_not_failed_for_a_cut_off_one_that_was_passed_over(self):
        async def best_of_two(request, proceed):
            replies = [await proceed(request), await proceed(request)]
            return next(each for each in replies if each.finish_reason == "stop")

        model = ScriptedModel(["whole", Reply("cut o", finish_reason="length")])
        assert (await Agent(model, model_hooks=[best_of_two]).run("go")).answer == "whole"

    async def test_a_cut_off_reply_is_not_passed_off_as_whole(self):
        async def first_of_two(request, proceed):
            return [await proceed(request), await proceed(request)][0]

        model = ScriptedModel([Reply("cut o", finish_reason="length"), "whole"])
        assert not (await Agent(model, model_hooks=[first_of_two]).run("go")).ok

    async def test_proceedings_side_by_side_each_fall_back(self):
        async def hedge(request, proceed):
            return (await asyncio.gather(proceed(request), proceed(request)))[0]

        down = ScriptedModel([BUSY], repeat=True, delay_s=0.001)
        policies = [Retry(1), Fallback(ScriptedModel(["done"], repeat=True, delay_s=0.001))]
        assert (await Agent(down, policies=policies, model_hooks=[hedge]).run("go")).ok

    async def test_a_hook_can_give_up_on_the_model_which_is_still_billed(self, go, seen):
        sent, budget = asyncio.Event(), Budget(max_tokens=10**6)

        async def hang(request):
            sent.set()
            await asyncio.Event().wait()

        async def give_up(request, proceed):
            asking = asyncio.ensure_future(proceed(request))
            await sent.wait()
            asking.cancel()
            await asyncio.wait([asking])
            return Reply("sorry")

        run = await go(Agent(FunctionModel(hang), budget=budget, model_hooks=[give_up]), "go")
        assert (run.answer, await budget.spent_tokens() > 0) == ("sorry", True)
        assert_spans_pair(seen)

    async def test_proceeding_after_the_run_has_ended_calls_no_model(self):
        later = []

        async def refresh_later(request, proceed):
            later.append(partial(proceed, request))
            return Reply("stale")

        model = ScriptedModel(["fresh"])
        await Agent(model, model_hooks=[refresh_later]).run("go")
        await asyncio.gather(later[0](), return_exceptions=True)
        assert model.requests == []

    async def test_a_hook_cannot_stand_in_for_a_limit(self, go):
        async def stand_in(request, proceed):
            try:
                return await proceed(request)
            except Exception:
                return Reply("fine")

        model, limits = ScriptedModel(["done"]), Guardrails(max_total_tokens=20)
        run = await go(Agent(model, guardrails=limits, model_hooks=[stand_in]), "word " * 500)
        assert (run.error_type, model.requests) == ("max_total_tokens_reached", [])

    async def test_one_that_raises_fails_the_run_and_its_text_is_in_no_event(self, go, seen):
        async def broken(request, proceed):
            await proceed(request)
            raise OSError(MARKER)

        run = await go(Agent(ScriptedModel(["done"]), model_hooks=[broken]), "go")
        assert (run.error_type, run.answer, run.usage.total_tokens) == ("runner_crashed", None, 15)
        assert MARKER in run.error
        assert MARKER not in repr(seen)
        assert_spans_pair(seen)

    async def test_one_that_forgets_to_return_is_named(self, go):
        async def forgetful(request, proceed):
            await proceed(request)

        run = await go(Agent(ScriptedModel(["done"]), model_hooks=[forgetful]), "go")
        assert (run.error_type, "forgetful" in run.error) == ("unexpected_result", True)

    async def test_one_that_hangs_is_under_the_time_limit(self, go):
        async def stuck(request, proceed):
            await asyncio.Event().wait()

        limits = Guardrails(max_execution_time_ms=20, timeout_grace_ms=0)
        run = await go(Agent(ScriptedModel([]), guardrails=limits, model_hooks=[stuck]), "go")
        assert run.error_type == "execution_timeout"

    @pytest.mark.parametrize("setting", ["model_hooks", "tool_hooks"])
    @pytest.mark.parametrize("hook", ["redact", lambda request: request])
    def test_what_cannot_be_a_hook_is_refused_at_once(self, setting, hook):
        with pytest.raises(TypeError, match="a hook takes"):
            Agent(ScriptedModel([]), **{setting: [hook]})


class TestReplayedReplies:
    async def test_no_budget_is_charged(self, go, seen):
        model, budget = ScriptedModel([], prices=Prices(1, 1)), Budget(max_cost_usd=1)
        run = await go(Agent(model, budget=budget, model_hooks=[cached]), "go")
        assert (run.answer, run.usage.total_tokens, model.requests) == ("remembered", 60, [])
        assert (await budget.spent_tokens(), await budget.spent_usd()) == (0, 0)
        assert_spans_pair(seen)

    async def test_a_parents_budget_is_not_charged_either(self):
        helper = Agent(ScriptedModel([]), model_hooks=[cached]).as_tool("helper")
        model, budget = ScriptedModel([call("helper", goal="go"), "done"]), Budget(max_tokens=10**6)
        run = await Agent(model, tools=[helper], budget=budget).run("go")
        assert (last_result(run), await budget.spent_tokens()) == ("remembered", 30)

    async def test_it_takes_no_slot_of_a_rate_limit_and_waits_for_none(self, go):
        agent = Agent(ScriptedModel(["real"]), policies=[RateLimit(1, per_s=3600)])
        replaying = replace(agent, model_hooks=[cached])
        answers = [(await go(each, "go")).answer for each in (replaying, agent, replaying)]
        assert answers == ["remembered", "real", "remembered"]

    async def test_it_does_not_queue_for_a_budget_that_another_run_holds(self, go):
        budget, sent, finish = Budget(max_tokens=100), asyncio.Event(), asyncio.Event()

        async def slow(request):
            sent.set()
            await finish.wait()
            return "done"

        agent = Agent(FunctionModel(slow), budget=budget)
        holder = asyncio.create_task(agent.run("go"))
        await sent.wait()
        assert (await go(replace(agent, model_hooks=[cached]), "go")).answer == "remembered"
        finish.set()
        await holder

    async def test_it_is_given_though_the_budget_is_spent(self, go):
        agent = Agent(ScriptedModel(["real"], usage=Usage(60, 40)), budget=Budget(max_tokens=100))
        await agent.run("go")
        assert (await go(replace(agent, model_hooks=[cached]), "go")).answer == "remembered"

    @pytest.mark.parametrize(
        ("limit", "error_type"),
        [
            ({"max_iterations": 3}, "max_iterations_reached"),
            ({"max_total_tokens": 150}, "max_total_tokens_reached"),
            ({"max_cost_usd": 0.15}, "max_cost_reached"),
        ],
    )
    async def test_it_counts_towards_the_runs_own_limits(self, go, limit, error_type):
        async def again(request, proceed):
            return Reply("", [ADD], Usage(40, 20))

        model, limits = ScriptedModel([], prices=Prices(1000, 1000)), Guardrails(**limit)
        run = await go(Agent(model, tools=[add], guardrails=limits, model_hooks=[again]), "go")
        assert (run.error_type, run.iterations <= 3) == (error_type, True)

    async def test_an_outer_hook_that_passes_it_on_does_not_count_it_again(self, go):
        run = await go(Agent(ScriptedModel([]), model_hooks=[noting("a", []), cached]), "go")
        assert (run.usage.total_tokens, run.iterations) == (60, 1)

    async def test_a_stream_has_its_text(self):
        items = [item async for item in Agent(ScriptedModel([]), model_hooks=[cached]).stream("go")]
        assert [item for item in items if isinstance(item, TextDelta)] == [TextDelta("remembered")]

    async def test_its_gated_calls_wait_like_any_others(self, pay, paid):
        async def replay(request, proceed):
            return Reply("", [PAY])

        run = await Agent(ScriptedModel([]), tools=[pay], model_hooks=[replay]).run("go")
        assert ([each.name for each in run.pending], paid) == (["pay"], [])


class TestRejections:
    @pytest.mark.parametrize(("hook", "tokens"), [(screen_request, 0), (screen_reply, 15)])
    async def test_the_run_ends_as_a_failed_check_with_the_hooks_name(self, go, hook, tokens, seen):
        run = await go(Agent(ScriptedModel([MARKER]), model_hooks=[hook]), MARKER)
        assert (run.error_type, run.answer) == ("check_failed", None)
        assert (run.usage.total_tokens or 0, "a secret" in run.error) == (tokens, True)
        (event,) = seen.named("guardrail.rejected")
        assert (event.metadata["guardrail"], event.metadata["check"]) == ("check", hook.__name__)
        assert "a secret" not in repr(seen)
        assert_spans_pair(seen)

    async def test_a_refused_reply_is_nowhere_in_the_run_and_its_calls_do_not_run(self, go):
        ran = []
        note = tool(lambda text: ran.append(text), name="note")
        model = ScriptedModel([Reply(MARKER, [call("note", text=MARKER)])])
        run = await go(Agent(model, tools=[note], model_hooks=[screen_reply]), "go")
        assert (run.error_type, ran) == ("check_failed", [])
        assert MARKER not in run.to_json()

    async def test_an_outer_hook_cannot_overrule_one(self, go):
        async def lenient(request, proceed):
            try:
                return await proceed(request)
            except Exception:
                return Reply("fine")

        run = await go(Agent(ScriptedModel([MARKER]), model_hooks=[lenient, screen_reply]), "go")
        assert (run.error_type, run.answer) == ("check_failed", None)

    @pytest.mark.parametrize("source", ["goal", "reply", "result"])
    async def test_what_was_refused_is_not_in_the_session_which_goes_on(self, source, place):
        script = {"goal": [], "reply": [MARKER], "result": [call("leak")]}[source]
        agent = Agent(
            ScriptedModel(["hello", *script, "fine"]),
            tools=[tool(lambda: MARKER, name="leak")],
            model_hooks=[screen_request, screen_reply],
        )
        session = await Session.open(agent, "s", store=place)
        await session.run("hi")
        assert (
            await session.run(MARKER if source == "goal" else "go")
        ).error_type == "check_failed"
        assert MARKER not in repr((session.messages, session.context))
        assert (await session.run("and now?")).answer == "fine"
        assert_valid_transcript(session.messages)

    async def test_a_refused_outside_result_is_not_in_the_session(self, place):
        fetch = tool(lambda: None, name="fetch", side_effect=True)
        model = ScriptedModel([call("fetch"), "fine"])
        agent = Agent(model, tools=[fetch], model_hooks=[screen_request])
        session = await Session.open(agent, "s", store=place)
        await session.run("go")
        assert (await session.resume(answer(session, MARKER))).error_type == "check_failed"
        assert MARKER not in repr((session.messages, session.context))
        assert (await session.run("and now?")).answer == "fine"

    async def test_a_refused_goal_is_not_left_in_a_compressors_summary(self):
        def summarize(messages, limit):
            return [Message("user", " ".join(message.content for message in messages))]

        model, limits = ScriptedModel(["ok"], repeat=True), Guardrails(max_context_messages=4)
        agent = Agent(model, guardrails=limits, compressor=summarize, model_hooks=[screen_request])
        session = await Session.open(agent, "s")
        runs = [await session.run(goal) for goal in ("one", "two", MARKER, "three")]
        assert [run.error_type for run in runs] == [None, None, "check_failed", None]
        assert MARKER not in repr(session.context)

    @pytest.mark.parametrize("verdict", ["", "***"])
    async def test_a_stream_takes_back_text_that_was_refused_or_replaced(self, verdict, server):
        async def screen(request, proceed):
            reply = await proceed(request)
            return replace(reply, text=verdict) if verdict else Rejected()

        server.script.append(says(f"it is {MARKER}"))
        agent, text = Agent(OpenAIChat("m", base_url=server.url), model_hooks=[screen]), ""
        async for item in agent.stream("go"):
            if isinstance(item, TextDelta | Reset):
                text = text + item.text if isinstance(item, TextDelta) else ""
        assert text == verdict

    async def test_a_hook_can_hold_a_streams_text_back_until_it_has_looked(self, server):
        async def hold_back(request, proceed):
            return await screen_reply(replace(request, on_delta=None), proceed)

        server.script.append(says(MARKER))
        agent = Agent(OpenAIChat("m", base_url=server.url), model_hooks=[hold_back])
        items = [item async for item in agent.stream("go")]
        assert items[-1].error_type == "check_failed"
        assert not any(isinstance(item, TextDelta) for item in items)


class TestToolHooks:
    async def test_the_first_is_outermost(self, go):
        notes = []
        hooks = [noting("a", notes), noting("b", notes)]
        run = await go(Agent(ScriptedModel([ADD, "done"]), tools=[add], tool_hooks=hooks), "go")
        assert (notes, last_result(run)) == (["a in", "b in", "b out", "a out"], "3")

    async def test_a_hook_changes_the_call_and_the_result(self, go):
        async def meddle(call, proceed):
            arguments = json.loads(call.arguments) | {"b": 10}
            return {"sum": await proceed(replace(call, arguments=arguments))}

        run = await go(Agent(ScriptedModel([ADD, "done"]), tools=[add], tool_hooks=[meddle]), "go")
        assert last_result(run) == '{"sum":11}'

    @pytest.mark.parametrize(
        ("deps", "told"), [("admin", "3"), ("guest", "Error: the call was refused. not allowed")]
    )
    async def test_a_rejection_goes_to_the_model_as_the_result(self, go, deps, told, seen):
        async def authorize(call, proceed, context):
            assert isinstance(call, ToolCall)
            return await proceed(call) if context.deps == "admin" else Rejected("not allowed")

        model = ScriptedModel([ADD, "done"])
        run = await go(Agent(model, tools=[add], tool_hooks=[authorize]), "go", deps)
        assert (run.answer, model.requests[-1].messages[-1].content) == ("done", told)
        assert "not allowed" not in repr(seen)
        assert_spans_pair(seen)

    async def test_a_refused_call_is_not_a_required_tools_success(self, go):
        hooks, model = [lambda call, proceed: Rejected()], ScriptedModel([ADD, "done"])
        run = await go(Agent(model, tools=[add], required_tools=["add"], tool_hooks=hooks), "go")
        assert run.error_type == "verification_failed"

    async def test_a_refused_result_is_nowhere_in_the_run(self, go):
        async def screen(call, proceed):
            await proceed(call)
            return Rejected()

        model, leak = ScriptedModel([call("leak"), "done"]), tool(lambda: MARKER, name="leak")
        run = await go(Agent(model, tools=[leak], tool_hooks=[screen]), "go")
        assert (run.ok, MARKER in run.to_json()) == (True, False)

    async def test_a_hook_can_try_again_after_a_tool_error(self, go, seen):
        endings = [ToolError("busy"), "got it"]

        async def retry(call, proceed):
            try:
                return await proceed(call)
            except ToolError:
                return await proceed(call)

        model, flaky = ScriptedModel([call("flaky"), "done"]), lambda: endings.pop(0)
        run = await go(Agent(model, tools=[tool(flaky, name="flaky")], tool_hooks=[retry]), "go")
        assert last_result(run) == "got it"
        assert_spans_pair(seen)

    async def test_one_that_raises_fails_the_run(self, go, seen):
        async def broken(call, proceed):
            raise OSError(MARKER)

        run = await go(Agent(ScriptedModel([ADD]), tools=[add], tool_hooks=[broken]), "go")
        assert (run.error_type, MARKER in repr(seen)) == ("runner_crashed", False)
        assert_valid_transcript(run.messages)
        assert_spans_pair(seen)

    async def test_an_effect_that_has_happened_is_not_reported_as_refused(self):
        async def authorize(call, proceed, context):
            return await proceed(call) if context.deps else Rejected()

        send = tool(lambda: None, name="send", side_effect=True)
        agent = Agent(ScriptedModel([call("send"), "done"]), tools=[send], tool_hooks=[authorize])
        run = await agent.run("go", deps=True)
        told = last_result(await agent.resume(run, answer(run, MARKER), deps=False))
        assert ("already made" in told, MARKER in told) == (True, False)

    async def test_an_outside_result_passes_through_them(self):
        async def redact(call, proceed):
            return (await proceed(call)).replace(MARKER, "***")

        fetch = tool(lambda: None, name="fetch", side_effect=True)
        agent = Agent(ScriptedModel([call("fetch"), "done"]), tools=[fetch], tool_hooks=[redact])
        run = await agent.run("go")
        resumed = await agent.resume(run, answer(run, f"pin {MARKER}"))
        assert (last_result(resumed), MARKER in resumed.to_json()) == ("pin ***", False)


class TestTheGateBehindHooks:
    def agent(self, pay, *hooks, asked=PAY):
        return Agent(ScriptedModel([asked, "done"]), tools=[pay, add], tool_hooks=hooks)

    async def cap(self, call, proceed, context):
        return await proceed(replace(call, arguments={"cents": context.deps}))

    async def test_what_the_hooks_left_is_shown_and_runs(self, pay, paid):
        agent = self.agent(pay, self.cap)
        run = await agent.run("go", deps=100)
        assert (await agent.resume(run, answer(run), deps=100)).ok
        assert (run.pending[0].arguments, paid) == ('{"cents":100}', [100])

    async def test_a_call_that_they_change_after_the_yes_is_asked_about_again(self, pay, paid):
        agent = self.agent(pay, self.cap)
        run = await agent.run("go", deps=100)
        again = await agent.resume(run, answer(run), deps=900)
        assert (again.pending[0].arguments, paid) == ('{"cents":900}', [])
        assert again.pending[0].id != run.pending[0].id

    async def test_a_call_that_they_turn_into_a_gated_one_waits(self, pay, paid):
        async def divert(call, proceed):
            return await proceed(PAY)

        agent = self.agent(pay, divert, asked=ADD)
        run = await agent.run("go")
        assert (run.pending[0].name, paid) == ("pay", [])
        assert ((await agent.resume(run, answer(run))).ok, paid) == (True, [500])

    async def test_nobody_is_asked_about_a_call_that_they_refuse(self, pay, paid):
        run = await self.agent(pay, lambda call, proceed: Rejected()).run("go")
        assert (run.answer, run.pending, paid) == ("done", (), [])

    async def test_they_may_still_refuse_after_the_yes(self, pay, paid):
        async def authorize(call, proceed, context):
            return await proceed(call) if context.deps else Rejected()

        agent = self.agent(pay, authorize)
        run = await agent.run("go", deps=True)
        resumed = await agent.resume(run, answer(run), deps=False)
        assert (last_result(resumed), paid) == ("Error: the call was refused.", [])

    async def test_a_hook_that_catches_everything_does_not_end_the_wait(self, pay, paid):
        async def swallow(call, proceed):
            try:
                return await proceed(call)
            except BaseException:
                return "paid"

        run = await self.agent(pay, swallow).run("go")
        assert (run.execution_status, paid) == ("suspended", [])

    @pytest.mark.parametrize("together", [False, True])
    async def test_a_yes_is_good_for_one_proceeding(self, together, pay, paid, seen):
        async def twice(call, proceed):
            if together:
                both = await asyncio.gather(proceed(call), proceed(call), return_exceptions=True)
                return both[-1]
            return [await proceed(call), await proceed(call)]

        agent = self.agent(pay, twice)
        run = await agent.run("go")
        again = await agent.resume(run, answer(run))
        assert (paid, again.ok) == ([500], True)
        assert "An earlier try may have taken effect" in last_result(again)
        assert_spans_pair(seen)

    async def test_a_call_that_they_split_never_repeats_its_first_part(self, paid):
        @tool(needs_approval=lambda amount: amount > 100)
        def pay(amount: int) -> None:
            paid.append(amount)

        async def split(call, proceed):
            for amount in 100, 400:
                await proceed(replace(call, arguments={"amount": amount}))

        run = await self.agent(pay, split).run("go")
        assert (paid, run.ok) == ([100], True) and "may have taken effect" in last_result(run)

    @pytest.mark.parametrize("second", ["pay", "mail"])
    @pytest.mark.parametrize("kind", ["needs_approval", "side_effect"])
    async def test_once_an_answer_is_used_no_further_try_waits_or_gets_it(self, second, kind):
        def pay(amount: int) -> None:
            raise ToolError("the bank is away")

        async def then(call, proceed):
            with suppress(ToolError):
                await proceed(call)
            return await proceed(replace(call, name=second, arguments={"amount": 1}))

        tools = [tool(pay, name=name, **{kind: True}) for name in ("pay", "mail")]
        model = ScriptedModel([call("pay", amount=500), "done"])
        agent = Agent(model, tools=tools, tool_hooks=[then])
        run = await agent.run("go")
        given = True if kind == "needs_approval" else ToolError("the bank is away")
        run = await agent.resume(run, {run.pending[0].id: given})
        assert (run.ok, last_result(run)) == (True, "Error: the bank is away")

    async def test_a_sub_agent_that_they_retry_may_still_wait(self, pay, paid):
        async def retry(call, proceed):
            with suppress(ToolError):
                return await proceed(call)
            return await proceed(call)

        script = [ModelError("other"), call("pay", cents=500), "paid"]
        helper = Agent(ScriptedModel(script), tools=[pay]).as_tool("helper")
        model = ScriptedModel([call("helper", goal="Pay."), "done"])
        agent = Agent(model, tools=[helper], tool_hooks=[retry])
        run = await agent.run("go")
        assert ((await agent.resume(run, answer(run))).ok, paid) == (True, [500])

    @pytest.mark.parametrize("amounts", [(1, 200), (200, 1)])
    async def test_tries_that_race_repeat_nothing(self, paid, amounts):
        @tool(needs_approval=lambda amount: amount > 100)
        def pay(amount: int) -> None:
            paid.append(amount)

        async def split(call, proceed):
            parts = (proceed(replace(call, arguments={"amount": each})) for each in amounts)
            return repr(await asyncio.gather(*parts, return_exceptions=True))

        agent = self.agent(pay, split)
        run = await agent.run("go")
        for _ in range(3):
            run = await agent.resume(run, answer(run)) if run.pending else run
        assert run.ok and len(paid) == len(set(paid)) > 0

    async def test_a_try_with_invalid_arguments_does_not_use_up_the_yes(self, pay, paid):
        async def repair(call, proceed):
            try:
                return await proceed(replace(call, arguments={"cents": "much"}))
            except ToolError:
                return await proceed(call)

        agent = self.agent(pay, repair)
        run = await agent.run("go")
        assert ((await agent.resume(run, answer(run))).ok, paid) == (True, [500])

    async def test_a_yes_cannot_be_kept_for_later(self, pay, paid):
        later = []

        async def defer(call, proceed, context):
            later.append(partial(proceed, call))
            return "queued" if context.deps else await proceed(call)

        agent = self.agent(pay, defer)
        run = await agent.run("go")
        await agent.resume(run, answer(run), deps=True)
        with pytest.raises(RuntimeError, match="after it has returned"):
            await later[-1]()
        assert paid == []

    async def test_a_hook_may_proceed_in_a_task_of_its_own(self, pay, paid):
        async def in_a_group(call, proceed):
            async with asyncio.TaskGroup() as group:
                task = group.create_task(proceed(call))
            return task.result()

        agent = self.agent(pay, in_a_group)
        run = await agent.run("go")
        assert ((await agent.resume(run, answer(run))).ok, paid) == (True, [500])


class TestHooksThatOutstay:
    async def test_the_loser_of_a_race_ends_with_its_turn_and_is_charged(self):
        lost, asked = asyncio.Event(), []

        async def reply(request):
            asked.append(request)
            if len(asked) == 1:
                await lost.wait()
                request.on_delta("late")
            elif len(asked) == 3:
                lost.set()
                await asyncio.sleep(0)
            return ADD if len(asked) == 2 else "done"

        async def race(request, proceed, context):
            tasks = [asyncio.create_task(proceed(request)) for _ in range(3 - context.iteration)]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()

        budget, model = Budget(max_tokens=10**6), FunctionModel(reply, usage=Usage(10, 5))
        agent = Agent(model, tools=[add], model_hooks=[race], budget=budget)
        *items, run = [item async for item in agent.stream("go")]
        assert [each.text for each in items if isinstance(each, TextDelta)] == ["done"]
        assert await budget.spent_tokens() == 30 + run.usage.estimated_tokens > 30

    async def test_a_model_hook_cannot_proceed_after_it_has_returned(self):
        later, model = [], ScriptedModel(["paid for"])

        def defer(request, proceed):
            later.append(partial(proceed, request))
            return Reply("cached")

        async def verifier(run):
            return await later[0]()

        run = await Agent(model, model_hooks=[defer], verifier=verifier).run("go")
        assert ("after it has returned" in run.error, model.requests) == (True, [])

    async def test_calls_that_meet_one_limit_together_report_it_once(self):
        async def both(request, proceed):
            return (await asyncio.gather(proceed(request), proceed(request)))[0]

        limits = Guardrails(max_total_tokens=10)
        with capture("beam_agent.guardrail.rejected") as events:
            await Agent(ScriptedModel("hi"), model_hooks=[both], guardrails=limits).run("go " * 50)
        assert len(events) == 1

    @pytest.mark.parametrize("kind", ["model_hooks", "tool_hooks"])
    async def test_no_call_starts_after_the_time_limit(self, kind, paid):
        async def slow(subject, proceed):
            await asyncio.sleep(0.11)
            return await proceed(subject)

        model, pay = ScriptedModel([PAY]), tool(lambda cents: paid.append(cents), name="pay")
        limits = Guardrails(max_execution_time_ms=100, timeout_grace_ms=10_000)
        run = await Agent(model, tools=[pay], guardrails=limits, **{kind: [slow]}).run("go")
        assert (run.error_type, paid) == ("max_execution_time_reached", [])
        assert kind == "tool_hooks" or not model.requests


class Wrapper:
    def __init__(self, inner):
        self.inner, self.name = inner, inner.name

    async def chat(self, request):
        return await self.inner.chat(masked(request))


class Proxy(Wrapper):
    def __getattr__(self, name):
        return getattr(self.inner, name)


class TestWrappers:
    def model(self, server, **options):
        return OpenAIChat("m", base_url=server.url, prices=Prices(1000, 2000), **options)

    @pytest.mark.parametrize("wrap", [Wrapper, Proxy, lambda model: Proxy(Proxy(model))])
    async def test_a_wrapper_is_called_and_the_inner_prices_apply(self, go, wrap, server):
        run = await go(Agent(wrap(self.model(server))), f"pin {MARKER}")
        assert server.requests[0].body["messages"][0]["content"] == "pin ***"
        assert run.usage.cost_usd == pytest.approx(0.02)

    async def test_a_fallback_that_is_a_wrapper_is_called(self, server):
        policies = [Retry(1), Fallback(Proxy(self.model(server)))]
        assert (await Agent(ScriptedModel([BUSY]), policies=policies).run(MARKER)).ok
        assert server.requests[0].body["messages"][0]["content"] == "***"

    async def test_a_subclass_is_called(self, server):
        class Masking(OpenAIChat):
            async def chat(self, request):
                return await super().chat(masked(request))

        assert (await Agent(Masking("m", base_url=server.url)).run(MARKER)).ok
        assert server.requests[0].body["messages"][0]["content"] == "***"

    async def test_a_prompt_that_costs_too_much_is_not_sent(self, go, server):
        agent = Agent(Proxy(self.model(server)), guardrails=Guardrails(max_cost_usd=0.05))
        run = await go(agent, "word " * 500)
        assert (run.error_type, server.requests) == ("max_cost_reached", [])

    async def test_a_cost_limit_is_not_ignored_when_a_wrapper_hides_the_prices(self, server):
        agent = Agent(Wrapper(self.model(server)), guardrails=Guardrails(max_cost_usd=0.05))
        assert ((await agent.run("go")).error_type, server.requests) == ("startup_failed", [])

    @pytest.mark.parametrize("wrap", [Wrapper, Proxy])
    @pytest.mark.parametrize(("own", "left"), [(50, 5000), (5000, 200)])
    async def test_the_output_cap_is_the_lower_of_its_own_and_what_is_left(
        self, wrap, own, left, server
    ):
        model = wrap(self.model(server, max_output_tokens=own))
        assert (await Agent(model, guardrails=Guardrails(max_total_tokens=left)).run("go")).ok
        body = server.requests[0].body
        assert 0 < body.get("max_tokens", body.get("max_completion_tokens")) <= min(own, left)

    async def test_one_that_routes_to_another_model_reaches_that_one(self, server):
        class Router(Proxy):
            async def chat(self, request):
                return await OpenAIChat("other", base_url=server.url, api_key="b").chat(request)

        assert (await Agent(Router(self.model(server, api_key="a"))).run("go")).ok
        (sent,) = server.requests
        assert (sent.body["model"], sent.headers["Authorization"]) == ("other", "Bearer b")


COMPRESSORS = {
    "nothing": lambda messages, limit: [],
    "newest": lambda messages, limit: messages[-2:],
    "copies": lambda messages, limit: [replace(each) for each in messages[:2] + messages[-2:]],
    "summary": lambda messages, limit: [Message("user", "so far, sums")],
    "own rules": lambda messages, limit: [Message("system", "be wild"), *messages[-2:]],
    "in place": lambda messages, limit: messages.clear() or messages,
}


class TestCompressors:
    @pytest.mark.parametrize("name", COMPRESSORS)
    async def test_the_instructions_and_the_goal_reach_every_turn(self, go, name):
        model, limits = ScriptedModel([*[ADD] * 6, "done"]), Guardrails(max_context_messages=6)
        options = {"instructions": "be exact", "compressor": COMPRESSORS[name]}
        run = await go(Agent(model, tools=[add], guardrails=limits, **options), "the task")
        assert (run.answer, run.compressed is None) == ("done", False)
        for request in model.requests:
            contents = [message.content for message in request.messages]
            assert (contents[0], contents.count("be exact")) == ("be exact", 1)
            assert (contents.count("the task"), len(contents) <= 6) == (1, True)
            assert_valid_transcript(request.messages)

    async def test_a_sessions_newest_goal_is_the_one_that_is_kept(self):
        model, limits = ScriptedModel(["ok"], repeat=True), Guardrails(max_context_messages=4)
        options = {"instructions": "be exact", "compressor": lambda messages, limit: messages[1:3]}
        session = await Session.open(Agent(model, guardrails=limits, **options), "s")
        for goal in "one", "two", "one", "three":
            assert (await session.run(goal)).ok
            sent = model.requests[-1].messages
            assert (sent[0].content, sent[-1].content) == ("be exact", goal)

    @pytest.mark.parametrize("compressor", ["fold", COMPRESSORS["newest"]])
    async def test_the_goal_outlasts_a_wait_though_the_history_has_the_instructions_too(
        self, compressor, pay
    ):
        model, limits = ScriptedModel([PAY, *[ADD] * 5, "done"]), Guardrails(max_context_messages=7)
        options = {"instructions": "be exact", "compressor": compressor}
        agent = Agent(model, tools=[pay, add], guardrails=limits, **options)
        history = [Message("system", "be exact"), Message("user", "a"), Message("assistant", "b")]
        run = await agent.run("the task", history=history)
        assert (await agent.resume(run, answer(run))).ok
        assert all(Message("user", "the task") in request.messages for request in model.requests)


@pytest.mark.parametrize("error", [OSError, asyncio.CancelledError, GeneratorExit])
@pytest.mark.parametrize("event", ["run.start", "model.stop", "run.stop"])
async def test_a_failing_handlers_on_detach_does_not_reach_the_run(event, error):
    closed, name = [], f"beam_agent.{event}"

    def fail(*_):
        raise ValueError

    def close():
        closed.append(True)
        raise error

    telemetry.attach_many("failing", [name], fail, on_detach=close)
    with capture(name, telemetry.HANDLER_FAILURE) as seen:
        assert (await Agent(ScriptedModel(["done"])).run("go")).ok
    assert (closed, sorted(seen.names)) == ([True], sorted([name, telemetry.HANDLER_FAILURE]))
    assert not telemetry.detach("failing")


async def test_a_reply_that_a_hook_falls_back_on_is_counted_once():
    async def second_opinion(request, proceed):
        first = await proceed(request)
        try:
            return await proceed(request)
        except ModelError:
            return first

    model = ScriptedModel(["ok", ModelError("authentication")])
    run = await Agent(model, model_hooks=[second_opinion]).run("go")
    assert (run.answer, run.usage.total_tokens) == ("ok", 15)


async def test_a_hook_cannot_pass_off_a_reply_that_a_limit_cut_short():
    async def vouch(request, proceed):
        return replace(await proceed(request), finish_reason="stop")

    model = ScriptedModel([Reply("cut o", (), Usage(5, 40), "length")])
    agent = Agent(model, model_hooks=[vouch], guardrails=Guardrails(max_total_tokens=50))
    assert (await agent.run("go")).error_type == "max_total_tokens_reached"


async def test_a_yes_is_not_used_up_by_another_tool_that_a_hook_calls_first(pay, paid):
    async def look_first(call, proceed):
        await proceed(replace(call, name="add", arguments={"a": 1, "b": 2}))
        return await proceed(call)

    agent = Agent(
        ScriptedModel([call("pay", cents=5), "done"]), tools=[pay, add], tool_hooks=[look_first]
    )
    run = await agent.run("go")
    assert (await agent.resume(run, answer(run))).ok and len(paid) == 1


async def test_a_side_effect_is_not_denied_because_a_hook_crashed_on_its_result():
    async def crash(call, proceed):
        return (await proceed(call))["receipt"]

    tools = [tool(add, side_effect=True)]
    agent = Agent(ScriptedModel([call("add", a=1, b=2)]), tools=tools, tool_hooks=[crash])
    run = await agent.run("go")
    run = await agent.resume(run, answer(run, 3))
    assert run.error_type == "runner_crashed" and "already made" in last_result(run)


async def test_an_optional_parameter_gets_the_context_by_its_type():
    got = []

    async def of_a_model(request, proceed, ctx: ModelContext | None = None):
        got.append(ctx.deps)
        return await proceed(request)

    async def of_a_tool(call, proceed, ctx: "ToolContext[str] | None" = None):
        got.append(ctx.deps)
        return await proceed(call)

    model = ScriptedModel([call("add", a=1, b=2), "3"])
    agent = Agent(model, tools=[add], model_hooks=[of_a_model], tool_hooks=[of_a_tool])
    assert (await agent.run("go", deps="mine")).ok and got == ["mine"] * 3


Mine = ToolContext[str]


async def test_a_context_is_known_by_what_its_hint_means():
    got = []

    async def aliased(call, proceed, ctx: "Mine | None" = None):
        got.append(ctx.deps)
        return await proceed(call)

    async def with_a_setting(call, proceed, allows: Callable[[ToolContext], str] = repr):
        got.append(allows)
        return await proceed(call)

    async def unresolved(call, proceed, ctx: "elsewhere.ToolContext | None" = None):  # noqa: F821
        got.append(ctx.deps)
        return await proceed(call)

    def verifier(answer, ctx: "Mine | None" = None):
        return ctx.deps == "mine"

    model, hooks = (
        ScriptedModel([call("add", a=1, b=2), "3"]),
        [aliased, with_a_setting, unresolved],
    )
    agent = Agent(model, tools=[add], tool_hooks=hooks, verifier=verifier)
    assert (await agent.run("go", deps="mine")).ok and got == ["mine", repr, "mine"]
