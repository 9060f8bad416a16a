"""A run's own limit holds for it and its children together, even if it suspends before they end."""

import asyncio
import random

import pytest

from beam_agent import Agent, Guardrails, Reply, Run, Usage, tool
from beam_agent.models import Prices
from beam_agent.testing import FunctionModel, call

LIMITS = {
    "tokens": Guardrails(max_total_tokens=10_000, max_iterations=999, max_tool_calls=999),
    "cost": Guardrails(max_cost_usd=0.01, max_iterations=999, max_tool_calls=999),
    "both": Guardrails(
        max_total_tokens=10_000, max_cost_usd=1, max_iterations=999, max_tool_calls=999
    ),
}
ROOMY = Guardrails(max_iterations=999, max_tool_calls=999, max_context_messages=4)


async def work() -> str:
    return "ok"


async def nap() -> str:
    """By its end, a child's first call has reserved all that is left."""
    await asyncio.sleep(0.01)
    return "ok"


@tool(needs_approval=True)
async def refund() -> str:
    return "refunded"


class Office:
    """Each token costs a millionth of a dollar, so that all of `LIMITS` come to 10,000."""

    def __init__(self, limits, child_turns, parent_turns, pause=lambda: 0.001):
        self.billed, self.tasks, self.pause = 0, [], pause
        child = Agent(self.model(*["work"] * child_turns), tools=[work], guardrails=ROOMY)

        async def start() -> str:
            self.tasks.append(asyncio.create_task(child.run("go")))
            return "started"

        model = self.model(*parent_turns)
        self.agent = Agent(model, tools=[start, work, nap, refund], guardrails=limits)

    def model(self, *turns):
        script = iter(turns)

        async def reply(request):
            names = next(script, "").split()
            written = min(200, request.max_output_tokens or 200)
            self.billed += 1 + written
            if seconds := self.pause():
                await asyncio.sleep(seconds)
            calls, reason = list(map(call, names)), "length" if written < 200 else None
            return Reply("" if calls else "done", calls, Usage(1, written), reason)

        return FunctionModel(reply, prices=Prices(1, 1))

    async def approve(self, run):
        saved = Run.from_json(run.to_json())
        return await self.agent.resume(saved, {saved.pending[0].id: True})


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("pause", [0, 0.002])
@pytest.mark.parametrize("opening", [["start", "refund"], ["start refund"]])
async def test_each_side_gets_about_half_of_what_is_left(limit, pause, opening):
    office = Office(LIMITS[limit], 999, [*opening, *["work"] * 999], lambda: pause)
    suspended = await office.agent.run("go")
    [child] = await asyncio.gather(*office.tasks)
    resumed = await office.approve(suspended)
    assert child.rejection and resumed.rejection
    assert 9_000 < office.billed <= 10_000
    assert pause == 0 or min(run.usage.total_tokens for run in (child, resumed)) > 4_000


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("opening", ["start refund", "start nap refund"])
async def test_both_finish_if_they_need_little(limit, opening):
    office = Office(LIMITS[limit], 3, [opening, "work"], lambda: 0.02)
    resumed = await office.approve(await office.agent.run("go"))
    assert resumed.ok and (await office.tasks[0]).ok


async def test_a_child_that_has_ended_costs_only_what_it_spent():
    office = Office(LIMITS["tokens"], 0, ["start", "nap", "refund", *["work"] * 999])
    resumed = await office.approve(await office.agent.run("go"))
    assert resumed.usage.total_tokens > 9_000


async def test_cancelling_the_wait_for_a_childs_call_ends_both():
    pauses = iter([0, 60])
    office = Office(LIMITS["tokens"], 1, ["start nap refund"], lambda: next(pauses))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(office.agent.run("go"), 0.1)
    assert (await asyncio.wait(office.tasks, timeout=1))[0]


@pytest.mark.parametrize("seed", range(20))
async def test_the_limit_holds_through_any_number_of_suspensions(seed):
    rng = random.Random(seed)
    turns = rng.choices(["start", "refund", "work", "start refund"], k=99)
    office = Office(rng.choice([*LIMITS.values()]), 99, turns, lambda: rng.choice([0, 0.001]))
    run = await office.agent.run("go")
    while run.pending:
        run = await office.approve(run)
    children = await asyncio.gather(*office.tasks)
    assert run.rejection and all(child.ok or child.rejection for child in children)
    assert office.billed <= 10_000
