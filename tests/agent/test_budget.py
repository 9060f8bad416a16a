import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from beam_agent import Agent, Budget, Guardrails, ModelError, Usage
from beam_agent.models import Prices
from beam_agent.testing import FunctionModel, ScriptedModel, call


def spender(budget, **options):
    options = {"usage": Usage(600, 400), "delay_s": 0.01, **options}
    return Agent(ScriptedModel(["ok"], repeat=True, **options), budget=budget)


@pytest.mark.parametrize("calls", [1, 7])
async def test_twenty_runs_at_once_get_exactly_what_the_budget_covers(calls, seen):
    agent = spender(Budget(max_tokens=1000 * calls))
    runs = await asyncio.gather(*(agent.run("go") for _ in range(20)))
    assert sum(run.ok for run in runs) == len(agent.model.requests) == calls
    assert {run.error_type for run in runs} == {None, "max_total_tokens_reached"}
    assert await agent.budget.spent_tokens() == 1000 * calls
    assert len(seen.named("guardrail.rejected")) == 20 - calls


def test_threads_with_loops_of_their_own_share_a_budget_of_money():
    agent = spender(Budget(max_cost_usd=0.005), prices=Prices(1, 1))
    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(lambda goal: asyncio.run(agent.run(goal)), ["go"] * 12))
    assert [run.error_type for run in runs].count("max_cost_reached") == 7
    assert asyncio.run(agent.budget.spent_usd()) == 0.005


async def test_a_failed_or_abandoned_call_gives_its_reservation_back():
    budget = Budget(max_tokens=1000)
    brief = Guardrails(max_execution_time_ms=50, timeout_grace_ms=0)
    await Agent(ScriptedModel([ModelError("authentication")]), budget=budget).run("go")
    assert await budget.spent_tokens() == 0
    await Agent(ScriptedModel(["late"], delay_s=60), budget=budget, guardrails=brief).run("go")
    assert (await spender(budget).run("go")).ok
    assert 1000 < await budget.spent_tokens() < 1020


async def test_a_child_is_charged_to_its_parents_budget_once():
    budget = Budget(max_tokens=10_000)
    children = [spender(budget).as_tool("one"), spender(None).as_tool("two")]
    model = ScriptedModel([[call("one", goal="x"), call("two", goal="x")], "done"])
    run = await Agent(model, tools=children, budget=budget).run("go")
    assert await budget.spent_tokens() == run.usage.total_tokens == 2030


def test_a_budget_in_memory_refuses_to_pickle():
    with pytest.raises(TypeError, match="each worker would get the whole"):
        pickle.dumps(spender(Budget(max_tokens=1)))


async def test_a_model_that_never_returns_does_not_keep_its_reservation():
    release, budget = asyncio.Event(), Budget(max_tokens=2000)

    async def deaf(request):
        with suppress(asyncio.CancelledError):
            await release.wait()
        await release.wait()

    brief = Guardrails(max_execution_time_ms=50, timeout_grace_ms=0)
    await Agent(FunctionModel(deaf), budget=budget, guardrails=brief).run("go")
    assert (await asyncio.wait_for(spender(budget).run("go"), 10)).ok
    release.set()
