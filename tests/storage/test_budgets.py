import asyncio
import pickle
import time

import pytest
from sqlalchemy import Engine, event

from beam_agent import Agent, Budget, Message, ModelError, Request, Usage, drain
from beam_agent.models import OpenAIChat, Prices
from beam_agent.testing import ScriptedModel, call
from tests.support.server import fails
from tests.support.stores import race, sql


def spender(budget, **options):
    return Agent(ScriptedModel("ok", usage=Usage(70, 30), repeat=True, **options), budget=budget)


async def test_twenty_runs_on_a_budget_that_covers_one_call(store):
    agent = spender(Budget(max_tokens=100, store=store, name="team"), delay_s=0.02)
    runs = await asyncio.gather(*(agent.run("go") for _ in range(20)))
    assert sorted(run.error_type or "" for run in runs) == ["", *["max_total_tokens_reached"] * 19]
    assert await agent.budget.spent_tokens() == 100
    assert sql(store, "SELECT * FROM beam_agent_budget_holds") == []


async def test_copies_share_their_books_and_other_names_do_not(store):
    budget = Budget(max_cost_usd=0.0002, store=store, name="team")
    agent = spender(pickle.loads(pickle.dumps(budget)), prices=Prices(1.0, 1.0))
    outcomes = [(await agent.run("go")).error_type for _ in range(3)]
    assert outcomes == [None, None, "max_cost_reached"]
    assert await budget.spent_usd() == 0.0002
    assert await Budget(max_tokens=1, store=store, name="other").spent_tokens() == 0


def test_processes_spend_one_budget_exactly(store_url):
    code = """
        import sys, beam_agent.storage
        from beam_agent import Agent, Budget, Usage
        from beam_agent.testing import ScriptedModel
        budget = Budget(max_tokens=3000, store=sys.argv[1], name="team")
        agent = Agent(ScriptedModel("ok", usage=Usage(70, 30), repeat=True), budget=budget)
        print(flush=True); input()
        print(sum(agent.run_sync("go").ok for _ in range(30)))
    """
    assert sum(map(int, race(2, code, store_url))) == 30


async def test_a_dead_process_s_hold_lapses(store_url):
    code = """
        import os, sys
        from beam_agent import Agent, Budget, Guardrails
        from beam_agent.testing import FunctionModel
        budget = Budget(max_tokens=100, store=sys.argv[1], name="team")
        limits = Guardrails(max_execution_time_ms=2000, timeout_grace_ms=0)
        print(flush=True); input()
        Agent(FunctionModel(lambda _: os._exit(0)), budget=budget, guardrails=limits).run_sync("go")
    """
    race(1, code, store_url)
    run = await spender(Budget(max_tokens=100, store=store_url, name="team")).run("go")
    assert (run.ok, run.trace[0].reason) == (True, "budget")
    assert run.trace[0].duration_ms > 200


@pytest.mark.parametrize("after_s", [0, 0.001, 0.05])
async def test_a_cancelled_run_leaves_no_hold(store, after_s):
    budget = Budget(max_tokens=1000, store=store, name="team")
    await spender(budget).run("go")
    task = asyncio.create_task(spender(budget, delay_s=60).run("go"))
    await asyncio.sleep(after_s)
    task.cancel()
    await asyncio.wait([task])
    async with asyncio.timeout(20):
        assert (await spender(budget).run("go")).ok


async def test_no_call_is_made_while_the_books_are_out_of_reach(relay):
    agent = spender(Budget(max_tokens=1000, store=relay.url, name="team"))
    relay.cut()
    run = await agent.run("go")
    assert "can't use the store" in run.error and agent.model.requests == []


def test_a_store_needs_a_name():
    with pytest.raises(ValueError, match="both a store and a name"):
        Budget(max_tokens=1, store="a.db")


async def test_a_childs_stricter_limit_on_its_parents_account_holds(store):
    child = spender(Budget(max_tokens=1, store=store, name="team"))
    model = ScriptedModel([call("child", goal="go"), "done"])
    budget = Budget(max_tokens=10_000, store=store, name="team")
    assert (await Agent(model, tools=[child.as_tool("child")], budget=budget).run("go")).ok
    assert (child.model.requests, await budget.spent_tokens()) == ([], 30)


async def test_one_budget_under_two_timeouts_is_charged_once(store_url):
    patient = f"{store_url}{'&' if '?' in store_url else '?'}timeout=20"
    ours, theirs = (
        Budget(max_tokens=10**6, store=url, name="team") for url in (store_url, patient)
    )
    model = ScriptedModel([call("child", goal="go"), "done"])
    run = await Agent(model, tools=[spender(theirs).as_tool("child")], budget=ours).run("go")
    assert await ours.spent_tokens() == run.usage.total_tokens == 130


async def test_what_was_spent_before_budgets_had_periods_is_kept(store, monkeypatch, seen):
    with monkeypatch.context() as earlier:
        earlier.setattr("beam_agent.storage.migrations.latest", lambda: "0005")
        sql(store, "INSERT INTO beam_agent_budgets VALUES ('team', 850, 7)")
        sql(store, "INSERT INTO beam_agent_budget_receipts VALUES ('payer', 850, 7, 1)")
        store.close()
    monkeypatch.setattr("beam_agent.storage.expiry._ONE_WRITE_IN", 1)
    budget = Budget(max_tokens=1000, store=store, name="team")
    assert (await spender(budget).run("go")).ok and await drain()
    assert (await budget.spent_tokens(), await budget.spent_usd()) == (950, 7e-9)
    assert len(seen.named("budget.low")) == 1


async def test_an_unused_hold_is_freed_so_that_no_crash_brings_it_back(store_url):
    def note_setting(connection, cursor, statement, parameters, context, many):
        if statement.startswith("DELETE FROM beam_agent_budget_holds") and cursor.rowcount:
            settings.append(connection.exec_driver_sql(query).scalar())

    is_sqlite, settings = store_url.startswith("sqlite"), []
    query = "PRAGMA synchronous" if is_sqlite else "SHOW synchronous_commit"
    refusing = Agent(ScriptedModel([ModelError("invalid_request")]))
    event.listen(Engine, "after_cursor_execute", note_setting)
    try:
        await refusing.run("go", budget=Budget(max_tokens=100, store=store_url, name="b"))
        assert await drain()
    finally:
        event.remove(Engine, "after_cursor_execute", note_setting)
    assert settings == [2 if is_sqlite else "on"]


@pytest.mark.parametrize("how", ["free", "billed", "direct"])
async def test_a_failed_call_is_settled_in_the_store_when_its_run_returns(store_url, how, server):
    async def judge(run):
        await OpenAIChat("m", base_url=server.url).chat(Request([Message("user", "Right?")]))

    def slow_down(connection, cursor, statement, parameters, context, many):
        if statement.startswith("DELETE FROM beam_agent_budget_holds"):
            time.sleep(0.1)

    server.default = fails(400)
    refusal = ModelError("invalid_request", usage=Usage(70, 30) if how == "billed" else None)
    refusing = Agent(ScriptedModel(["Yes." if how == "direct" else refusal]), verifier=judge)
    event.listen(Engine, "after_cursor_execute", slow_down)
    try:
        await refusing.run("go", budget=Budget(max_tokens=1000, store=store_url, name="b"))
        assert sql(store_url, "SELECT count(*) FROM beam_agent_budget_holds") == [(0,)]
    finally:
        await drain()
        event.remove(Engine, "after_cursor_execute", slow_down)
