"""Nothing that happens to one key, or to one call, reaches another."""

import asyncio
import random
import sys
import time
from concurrent.futures import Future
from contextlib import contextmanager

import psycopg
import pytest
from sqlalchemy import make_url

from beam_agent import Agent, Budget, Guardrails, Reply, Usage, drain
from beam_agent.guard.stored import rounds, writer
from beam_agent.models import Prices
from beam_agent.storage import Store, StoreError
from beam_agent.testing import FunctionModel
from tests.support.budgets import Held, spender
from tests.support.stores import closing_store, impatient, sql

ACME = "WHERE name LIKE '%acme'"


@contextmanager
def uncommitted(url, statement):
    with psycopg.connect(url) as operator:
        operator.execute(statement)
        yield


async def beside_others(run, tenants):
    others = (spender().run("go", budget=tenants.of(number)) for number in range(8))
    run, *others = await asyncio.gather(run, *others)
    assert [each.error for each in others] == [None] * 8
    return run


@pytest.mark.parametrize("ms", [sys.maxsize, 10**20])
async def test_a_huge_time_limit_fails_no_run(store, ms):
    tenants = Budget(max_tokens=10**7, store=store, name="b")
    limits = Guardrails(max_execution_time_ms=ms, timeout_grace_ms=ms)
    run = spender().run("go", budget=tenants.of("acme"), guardrails=limits)
    assert (await beside_others(run, tenants)).ok


@pytest.mark.parametrize("cap", [10**30, -(10**30), float("nan"), float("inf"), 0.5])
async def test_a_models_odd_cap_keeps_no_other_call_from_the_same_budget(kept, cap):
    budget, model = Budget(max_tokens=10**7, store=kept, name="b"), Held()
    model.max_output_tokens = cap
    odd = asyncio.create_task(Agent(model).run("go", budget=budget))
    async with asyncio.timeout(20):
        runs = await asyncio.gather(*(spender().run("go", budget=budget) for _ in range(5)))
    model.let_go.set()
    await odd
    assert all(run.ok for run in runs)


async def test_a_row_that_was_set_to_the_largest_number_stops_only_its_key(store):
    tenants = Budget(max_tokens=10**7, store=store, name="b")
    task = await (model := Held()).start(tenants.of("acme"))
    sql(store, f"UPDATE beam_agent_budgets SET tokens = {2**63 - 1} {ACME}")
    model.let_go.set()
    assert (await beside_others(task, tenants)).ok and await drain()
    assert (await spender().run("go", budget=tenants.of("acme"))).rejection.budget == "b"


async def test_a_row_that_the_database_refuses_fails_only_its_key(pg):
    tenants = Budget(max_tokens=10**7, store=pg, name="b")
    sql(pg, "ALTER TABLE beam_agent_budgets ADD CHECK (name NOT LIKE '%acme')")
    run = await beside_others(spender().run("go", budget=tenants.of("acme")), tenants)
    assert "CheckViolation" in run.error and not run.retryable


@pytest.mark.parametrize(
    "statement",
    [
        f"UPDATE beam_agent_budgets SET tokens = 0 {ACME}",
        f"DELETE FROM beam_agent_budgets {ACME}",
        "DELETE FROM beam_agent_budget_holds WHERE budget LIKE '%acme'",
    ],
)
async def test_a_locked_row_holds_up_only_its_key_and_loses_no_charge(pg, statement, seen):
    tenants = Budget(max_tokens=10**7, warn_at=1e-5, store=pg, name="b")
    everyone = Budget(max_tokens=2000, store=pg, name="all")
    acme = tenants.of("acme")
    task = await (model := Held()).start(acme)
    with uncommitted(pg, statement):
        model.let_go.set()
        assert (await beside_others(task, tenants)).ok
        waiting = asyncio.create_task(spender().run("go", budget=[acme, everyone.of("free")]))
        assert (await spender().run("go", budget=everyone.of("free"))).ok
        assert (await acme.spent_tokens(), waiting.done()) == (100, False)
    assert (await waiting).ok and await drain()
    assert sql(pg, f"SELECT tokens FROM beam_agent_budgets {ACME}") == [(200,)]
    assert sql(pg, "SELECT * FROM beam_agent_budget_holds") == []
    assert [each.metadata["budget_key"] for each in seen.named("budget.low")].count("acme") == 1


async def test_an_unconfirmed_commit_beside_a_locked_row_charges_each_key_once(pg, monkeypatch):
    tenants, model = Budget(max_tokens=10**7, store=pg, name="b"), Held()
    keys, write_soon, losses = ["acme", "globex", "initech"], Store.write_soon, [True, True]

    def unconfirmed(self, work, **options):
        def relay(job):
            if losses and losses.pop():
                answer.set_exception(StoreError("the connection was lost", retryable=True))
            else:
                answer.set_result(job.result())

        answer = Future()
        write_soon(self, work, **options).add_done_callback(relay)
        return answer

    tasks = []
    for key in keys:
        model.called.clear()
        tasks.append(await model.start(tenants.of(key)))
    with uncommitted(pg, f"UPDATE beam_agent_budgets SET tokens = 0 {ACME}"):
        monkeypatch.setattr(Store, "write_soon", unconfirmed)
        model.let_go.set()
        assert all(run.ok for run in await asyncio.gather(*tasks))
        assert [await tenants.of(key).spent_tokens() for key in keys] == [100] * 3
    assert await drain(30) and not losses
    assert sql(pg, "SELECT tokens FROM beam_agent_budgets") == [(100,)] * 3


async def test_a_row_that_stays_locked_fails_its_key_as_an_outage(pg):
    with closing_store(impatient(pg)) as url:
        tenants = Budget(max_tokens=10**7, store=url, name="b")
        await spender().run("go", budget=tenants.of("acme"))
        with uncommitted(pg, f"UPDATE beam_agent_budgets SET tokens = 0 {ACME}"):
            run = await beside_others(spender().run("go", budget=tenants.of("acme")), tenants)
        assert "a row is locked" in run.error and run.retryable
        assert (await spender().run("go", budget=tenants.of("acme"))).ok


async def test_a_stall_of_the_process_is_not_taken_for_a_long_lock(pg, monkeypatch):
    tenants, tries = Budget(max_tokens=10**6, store=pg, name="b"), []
    await spender().run("go", budget=tenants.of("acme"))
    assert await drain()
    isolating_faults, skipped_s = rounds.isolating_faults, 0

    def stalling(*arguments):
        nonlocal skipped_s
        tries.append(faults := isolating_faults(*arguments))
        skipped_s = 60
        return faults

    monkeypatch.setattr(rounds, "isolating_faults", stalling)
    monkeypatch.setattr(writer, "monotonic", lambda: time.monotonic() + skipped_s)
    async with asyncio.timeout(20):
        with uncommitted(pg, f"UPDATE beam_agent_budgets SET tokens = 0 {ACME}"):
            task = asyncio.create_task(spender().run("go", budget=tenants.of("acme")))
            while len(tries) < 2 and not task.done():
                await asyncio.sleep(0.01)
        assert (await task).ok and all(tries[:2])
    assert await drain()


async def test_a_live_call_keeps_its_room_past_its_lease(store, monkeypatch):
    monkeypatch.setattr("beam_agent.guard.stored.leases.LEASE_MS", 1000)
    budget = Budget(max_tokens=100, store=store, name="b")
    task = await (model := Held()).start(budget)
    hurried = Guardrails(max_execution_time_ms=1500)
    run = await spender().run("go", budget=budget, guardrails=hurried)
    model.let_go.set()
    assert (await task).ok and run.error_type == "max_execution_time_reached"


@pytest.mark.parametrize("plans", ["a plans", "z plans"])
@pytest.mark.parametrize("tenant", [("acme",), ("acme", "ada")])
async def test_a_waiting_call_holds_no_room_whatever_the_order(kept, plans, tenant):
    tenants = Budget(max_tokens=100, store=kept, name="tenants")
    free = Budget(max_tokens=150, store=kept, name=plans).of(("free", "eu"))
    first = await (model := Held()).start(tenants.of(tenant))
    acme = [spender().run("go", budget=[tenants.of(tenant), free]) for _ in range(15)]
    queue = asyncio.gather(*acme)
    await asyncio.sleep(0.01)
    async with asyncio.timeout(20):
        assert (await spender().run("go", budget=[tenants.of("globex"), free])).ok
    model.let_go.set()
    assert (await first).ok and not any(run.ok for run in await queue)


@pytest.mark.parametrize("seed", range(3))
async def test_calls_that_want_each_others_room_all_get_through(kept, seed):
    """Each budget has room for one call at a time, and some are in memory in any case."""
    dice, flying = random.Random(seed), []
    budgets = [Budget(max_tokens=1900, store=kept if n else None, name=f"b{n}") for n in range(3)]

    async def reply(request):
        wanted = set(request.messages[-1].content)
        assert not any(wanted & other for other in flying)
        flying.append(wanted)
        await asyncio.sleep(dice.random() / 500)
        flying.remove(wanted)
        return Reply("ok", (), Usage(1, 1))

    agent = Agent(FunctionModel(reply), guardrails=Guardrails(max_execution_time_ms=30_000))
    agent.model.max_output_tokens = 1000
    stacks = [dice.sample("012", dice.randint(1, 3)) for _ in range(25)]
    runs = (agent.run("".join(s), budget=[budgets[int(n)] for n in s]) for s in stacks)
    assert {run.error for run in await asyncio.gather(*runs)} == {None}


@pytest.mark.parametrize("limit", [{"max_tokens": 1000}, {"max_cost_usd": 0.001}])
async def test_a_key_that_is_refused_short_of_warn_at_is_warned_of_once(kept, limit, seen):
    tenants, agent = Budget(**limit, store=kept, name="b"), spender(prices=Prices(1, 1))
    assert not (await agent.run("word " * 5000, budget=tenants.of("acme"))).ok
    for _ in range(7):
        await agent.run("go", budget=tenants.of("acme"))
    assert not seen.named("budget.low")  # A prompt beyond the whole limit says nothing of the key.
    long = (agent.run("word " * 400, budget=tenants.of("acme")) for _ in range(3))
    assert not any(run.ok for run in await asyncio.gather(*long))
    assert (await agent.run("go", budget=tenants.of("acme"))).ok and await drain()
    [low] = seen.named("budget.low")
    assert low.measurements["observed"] / low.measurements["limit"] == 0.7


async def test_one_budget_under_two_spellings_of_its_server_is_charged_once(pg):
    url = make_url(pg)
    options = {"application_name": "x", "options": f"-cwork_mem=8MB {url.query['options']}"}
    with closing_store(url.update_query_dict(options).render_as_string(False)) as other:
        budgets = [Budget(max_tokens=10**6, store=each, name="b") for each in (pg, other)]
        assert (await spender().run("go", budget=budgets)).ok
        assert await budgets[0].spent_tokens() == 100
    elsewhere = url.update_query_dict({"options": "-csearch_path=other"}).render_as_string(False)
    assert Budget(max_tokens=10**6, store=elsewhere, name="b") != budgets[0]
