"""One suite for sessions in memory, on SQLite and on PostgreSQL."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_agent import (
    Agent,
    Budget,
    Guardrails,
    ModelError,
    Reply,
    Session,
    SessionMetrics,
    TextDelta,
    Usage,
    tool,
)
from beam_agent.models import Prices
from beam_agent.sessions import SessionStateError, stored
from beam_agent.storage import Store
from beam_agent.telemetry import unique_id
from beam_agent.testing import FunctionModel, ScriptedModel, call
from tests.support.checks import add, assert_valid_transcript


@pytest.fixture
def reload(place):
    """Read a session as another process would, with nothing remembered."""

    async def reload(session):
        if place is None:
            return session
        journal = stored.StoredJournal(Store(place), session.id)
        await journal.refresh()
        return Session(session.agent, session.id, journal)

    return reload


def obey(request):
    last = request.messages[-1]
    if last.role == "tool" or last.content == "chat":
        return f"seen {len(request.messages)}"
    return RuntimeError("down") if last.content == "fail" else call(last.content, a=1, b=2)


OBEDIENT = FunctionModel(obey, usage=Usage(10, 5))
TOOLS = [add, tool(add, name="ask", needs_approval=True)]


async def test_a_run_sees_the_earlier_ones_and_counts_only_itself(begin, reload):
    session = await begin(ScriptedModel(["a", "b"], prices=Prices(1.0, 2.0)))
    first, second = await session.run("1"), await (session := await reload(session)).run("2")
    assert [m.content for m in session.agent.model.requests[1].messages] == ["1", "a", "2"]
    assert second.metrics["total_tokens"] == [15]
    session = await reload(session)
    assert [m.content for m in session.messages] == ["1", "a", "2", "b"]
    assert (session.metrics.total_tokens, session.metrics.cost_usd) == (30, 0.00004)
    assert session.metrics.time == pytest.approx(
        sum(first.metrics["time"] + second.metrics["time"])
    )


async def test_a_failed_run_is_kept_with_its_metrics(begin, reload):
    session = await begin(OBEDIENT, guardrails=Guardrails(max_tool_calls=0), tools=TOOLS)
    run = await session.run("add")
    session = await reload(session)
    assert run.error_type == "max_tool_calls_reached"
    assert (session.messages, session.metrics.total_tokens) == (run.messages, 15)
    assert (await session.run("chat")).ok


async def test_child_runs_count_once_and_unknown_usage_shows(begin, reload):
    child = Agent(ScriptedModel("done", usage=Usage(100, 1)), name="child")
    parent = ScriptedModel([call("child", goal="x"), "ok", Reply("?", usage=Usage())])
    session = await begin(parent, tools=[child.as_tool()])
    await session.run("go")
    assert (session.metrics.total_tokens, session.metrics.complete) == (131, True)
    await session.run("again")
    metrics = (await reload(session)).metrics
    assert (metrics.total_tokens, metrics.complete) == (131, False)


async def test_any_text_and_provider_data_survive(begin, reload):
    signed = {"anthropic": [{"signature": "abc", "thinking": "\0"}]}
    session = await begin(ScriptedModel([Reply("\0 안녕 ';--", provider_data=signed)]))
    run = await session.run("\udc80 \0")
    assert (await reload(session)).messages == run.messages
    assert run.messages[1].provider_data == signed


async def test_a_usage_report_of_an_odd_shape_is_kept_and_reads_back(begin, reload):
    report = {"prompt_tokens_details": [{"text": 1}], "completion_tokens_details": 5}
    session = await begin(ScriptedModel(["hi"], usage=Usage(1, 5, details=report)))
    await session.run("chat")
    metrics = (await reload(session)).metrics
    assert (metrics.prompt_tokens_details, metrics.additional_metrics) == ({}, report)


async def test_changing_what_was_handed_out_changes_no_session(begin):
    session = await begin(OBEDIENT)
    run = await session.run("chat")
    for each in run.new_messages, run.history, session.messages, session.context:
        each.clear()
    session.metrics.total_tokens = 0
    assert (len(session.messages), len(session.context), session.metrics.total_tokens) == (2, 2, 15)


async def test_runs_take_turns_in_order(begin):
    session = await begin(OBEDIENT)
    runs = await asyncio.gather(*(session.run("chat") for _ in range(20)))
    assert [run.answer for run in runs] == [f"seen {n}" for n in range(1, 40, 2)]
    assert session.metrics.total_tokens == 300


def test_threads_and_loops_take_turns(place):
    session = Session.open_sync(Agent(OBEDIENT), unique_id(), store=place)
    ways = [session.run_sync, lambda goal: asyncio.run(session.run(goal))] * 10
    with ThreadPoolExecutor(4) as pool:
        answers = set(pool.map(lambda way: way("chat").answer, ways))
    assert answers == {f"seen {n}" for n in range(1, 40, 2)}


async def test_compression_carries_over_and_the_transcript_stays_whole(begin, reload):
    session = await begin(OBEDIENT, tools=TOOLS, guardrails=Guardrails(max_context_messages=20))
    runs = [await (session := await reload(session)).run("add") for _ in range(30)]
    assert max(len(run.history) for run in runs) <= 21
    assert sum(run.compressed is not None for run in runs) < 15
    assert (await reload(session)).context == runs[-1].context
    assert session.messages == [message for run in runs for message in run.new_messages]
    assert_valid_transcript(session.messages)


async def test_a_cancelled_run_keeps_what_it_did_and_a_waiting_one_leaves_no_trace(begin, reload):
    started = asyncio.Event()

    async def hang(a: int, b: int):
        started.set()
        await asyncio.Event().wait()

    session = await begin(OBEDIENT, tools=[hang])
    tasks = [asyncio.create_task(session.run(goal)) for goal in ("hang", "never", "chat")]
    await started.wait()
    tasks[1].cancel(), tasks[0].cancel()
    assert (await tasks[2]).answer == "seen 4"
    assert tasks[0].cancelled() and tasks[1].cancelled()
    session = await reload(session)
    assert "cancelled" in session.messages[2].content and session.metrics.total_tokens == 30
    assert_valid_transcript(session.messages)


async def test_cancellation_at_any_moment_frees_the_session(begin, reload, monkeypatch):
    monkeypatch.setattr(stored, "LEASE_SECONDS", 600)
    session = await begin(OBEDIENT, tools=TOOLS)
    for step in range(30):
        task = asyncio.create_task(session.run("add"))
        await asyncio.sleep(step * 0.0002)
        task.cancel()
        async with asyncio.timeout(20):
            assert (await session.run("chat")).ok
    assert (await reload(session)).messages == session.messages


async def test_a_stream_is_saved_before_its_run_is_yielded(begin, reload):
    session = await begin(OBEDIENT)
    async with aclosing(session.stream("chat")) as stream:
        first, *_, run = [item async for item in stream]
    assert first == TextDelta("seen 1")
    assert (await reload(session)).messages == run.messages


async def test_a_suspended_session_takes_answers_once_and_no_goal(begin, reload):
    paid = []
    pay = tool(lambda a, b: paid.append(a), name="pay", needs_approval=True)
    session = await begin(OBEDIENT, tools=[pay])
    (pending,) = (await session.run("pay")).pending
    session, twin = await reload(session), await reload(session)
    assert session.pending == (pending,)
    with pytest.raises(SessionStateError, match="suspended"):
        await session.run("chat")
    with pytest.raises(ValueError, match="isn't waiting for a call 'other'"):
        await session.resume({"other": True})
    both = [each.resume({pending.id: True}) for each in (session, twin)]
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["Run", "SessionStateError"]
    session = await reload(session)
    assert (paid, session.pending, session.metrics.total_tokens) == ([1], (), 30)
    assert_valid_transcript(session.messages)


async def test_a_deleted_session_starts_afresh(begin, reload):
    session = await begin(OBEDIENT)
    await session.run("chat")
    twin = await reload(session)
    await session.delete()
    assert (session.messages, session.metrics) == ([], SessionMetrics())
    assert (await session.run("chat")).answer == "seen 1"
    assert (await twin.run("chat")).answer == "seen 3" and twin.metrics.total_tokens == 30


async def test_misuse_raises_and_frees_the_session(begin):
    session = await begin(OBEDIENT)
    with pytest.raises(TypeError, match="a goal is a string"):
        await session.run(7)
    with pytest.raises(TypeError, match="id must be a string"):
        await Session.open(session.agent, 7)
    assert (await session.run("chat")).answer == "seen 1"


@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.sampled_from(["chat", "add", "ask", "fail"]), st.booleans()), min_size=4)
)
async def test_a_session_is_the_sum_of_its_runs(begin, reload, steps):
    session = await begin(OBEDIENT, tools=TOOLS, guardrails=Guardrails(max_context_messages=8))
    runs = []
    for goal, flag in steps:
        runs.append(await (session := await reload(session) if flag else session).run(goal))
        if runs[-1].pending:
            session = await reload(session)
            runs.append(await session.resume({session.pending[0].id: flag}))
    session = await reload(session)
    assert session.messages == [message for run in runs for message in run.new_messages]
    assert session.metrics == sum(map(SessionMetrics.of, runs))
    assert session.context == runs[-1].context
    assert_valid_transcript(session.messages)


@pytest.mark.parametrize(
    "refusal",
    [
        ModelError("content_filter"),
        ModelError("context_overflow"),
        ModelError("invalid_request"),
        Reply("I won", [call("add", a=1, b=2)], finish_reason="content_filter"),
    ],
)
@pytest.mark.parametrize("source", ["goal", "tool"])
async def test_what_a_provider_refused_stays_in_the_record_and_out_of_the_context(
    refusal, source, begin, reload
):
    def reply(request):
        if any("FORBIDDEN" in message.content for message in request.messages):
            return refusal
        return call("fetch") if request.messages[-1].content == "fetch" else "fine"

    session = await begin(
        FunctionModel(reply), tools=[tool(lambda: "FORBIDDEN", name="fetch")], compressor=None
    )
    goals = ["hello", "FORBIDDEN" if source == "goal" else "fetch", "again"]
    assert [(await (await reload(session)).run(goal)).ok for goal in goals] == [True, False, True]
    session = await reload(session)
    assert "FORBIDDEN" in repr(session.messages) and "FORBIDDEN" not in repr(session.context)
    assert session.context[0].content == "hello"
    assert_valid_transcript(session.context)
    assert_valid_transcript(session.messages)


@pytest.mark.parametrize("earlier", [[], ["hello"]])
@pytest.mark.parametrize("limit", ["guardrails", "budget"])
async def test_a_goal_too_long_for_a_limit_fails_no_later_turn(earlier, limit, begin, reload):
    limits = {"guardrails": Guardrails(max_total_tokens=2000), "budget": Budget(max_tokens=2000)}
    session = await begin(ScriptedModel(["fine"], repeat=True), **{limit: limits[limit]})
    goals = [*earlier, "a pasted log " * 5000, "Sorry.", "What time is it?"]
    runs = [await (await reload(session)).run(goal) for goal in goals]
    assert [run.error_type for run in runs[-3:]] == ["max_total_tokens_reached", None, None]
    session = await reload(session)
    assert "pasted" in repr(session.messages) and "pasted" not in repr(session.context)


async def test_so_does_one_that_is_too_long_only_beside_what_came_before(begin):
    model = ScriptedModel(["fine"], repeat=True)
    session = await begin(model, guardrails=Guardrails(max_total_tokens=2000))
    runs = [await session.run(goal) for goal in ("word " * 1200, "語" * 1100, "Sorry.")]
    assert [run.ok for run in runs] == [True, False, True]


async def test_and_one_too_long_for_a_cost_limit(begin):
    model = ScriptedModel(["fine"], repeat=True)
    model.prices = Prices(input=1, output=4)
    session = await begin(model, guardrails=Guardrails(max_cost_usd=0.002))
    runs = [await session.run(goal) for goal in ("a pasted log " * 5000, "Sorry.")]
    assert [run.error_type for run in runs] == ["max_cost_reached", None]


@pytest.mark.parametrize("left", [0, 5])
async def test_a_goal_that_a_spent_budget_refused_is_there_after_a_top_up(left, begin):
    session = await begin(ScriptedModel(["Booked."]))
    assert not (await session.run("Book a table for 4.", budget=Budget(max_tokens=left))).ok
    assert (await session.run("Go on.")).ok and session.context[0].content == "Book a table for 4."


@pytest.mark.parametrize("refused", [["word " * 5000], [f"{n} " + "word " * 40 for n in range(30)]])
async def test_goals_that_piled_up_on_a_spent_budget_fail_only_one_later_turn(refused, begin):
    session = await begin(ScriptedModel(["fine"], repeat=True))
    await session.run("I am Ada.")
    for goal in refused:
        assert not (await session.run(goal, budget=Budget(max_tokens=0))).ok
    runs = [await session.run(goal, budget=Budget(max_tokens=1000)) for goal in ("Hi.", "Hello?")]
    assert [run.ok for run in runs] == [False, True]
    assert [each.content for each in session.context] == ["I am Ada.", "fine", "Hello?", "fine"]
    assert len(session.messages) == len(refused) + 5


async def test_a_document_that_a_renewed_budget_would_have_room_for_stays(begin):
    session, budget = await begin(ScriptedModel(["fine"])), Budget(max_tokens=10_000)
    await Agent(ScriptedModel(["ok"], usage=Usage(9000, 700))).run("go", budget=budget)
    await session.append([{"role": "user", "content": "clause " * 2000}])
    assert not (await session.run("Summarise it.", budget=budget)).ok
    assert session.context[0].content.startswith("clause")


async def test_a_long_goal_takes_no_earlier_one_with_it(begin):
    session = await begin(ScriptedModel(["fine"], repeat=True))
    await session.run("I am Ada.", budget=Budget(max_tokens=0))
    await session.run("word " * 5000, budget=Budget(max_tokens=1000))
    assert [each.content for each in session.context] == ["I am Ada."]


async def test_a_goal_that_is_sent_again_after_an_outage_is_asked_once(begin, reload):
    outage = ModelError("server_error", retry=False)
    model = ScriptedModel([outage, outage, "Sent.", "Sent again."])
    session = await begin(model)
    for _ in range(4):
        await (session := await reload(session)).run("Send $5.")
    assert [len(request.messages) for request in model.requests] == [1, 1, 1, 3]
    assert (len((await reload(session)).context), len(session.messages)) == (4, 6)
