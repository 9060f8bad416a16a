import asyncio
import itertools

import pytest

from beam_agent import Agent, Guardrails, ToolCall, Usage, tool
from beam_agent.models import Fallback, Prices
from beam_agent.testing import ScriptedModel, call
from tests.support.checks import add, assert_valid_transcript

ADD = call("add", a=1, b=2)


async def looping(*script, tools=(add,), usage=Usage(10, 5), prices=None, **limits):
    model = ScriptedModel(script or [ADD], repeat=True, usage=usage, prices=prices)
    run = await Agent(model, tools=tools, guardrails=Guardrails(**limits)).run("go")
    assert_valid_transcript(run.messages)
    return run


def rejection(seen):
    ((_, numbers, labels),) = seen.named("guardrail.rejected")
    return (
        labels["guardrail"],
        labels["phase"],
        numbers["observed"],
        numbers["limit"],
        labels["unit"],
    )


@pytest.mark.parametrize(
    "limits",
    [
        {"max_iterations": -1},
        {"max_iterations": None},
        {"max_tool_calls": 1.5},
        {"max_repeats": "3"},
        {"timeout_grace_ms": True},
        {"max_cost_usd": float("nan")},
    ],
)
def test_a_bad_limit_is_named_at_construction(limits):
    with pytest.raises((TypeError, ValueError), match=next(iter(limits))):
        Guardrails(**limits)


@pytest.mark.parametrize(
    ("limits", "turns", "calls", "expected"),
    [
        ({"max_iterations": 0}, 0, 0, ("max_iterations", "before_step", 0, 0, "count")),
        ({"max_iterations": 3}, 3, 2, ("max_iterations", "before_tool", 3, 3, "count")),
        ({"max_tool_calls": 0}, 1, 0, ("max_tool_calls", "before_tool", 0, 0, "count")),
        ({"max_tool_calls": 2}, 3, 2, ("max_tool_calls", "before_tool", 2, 2, "count")),
        ({"max_parallel_tools": 0}, 1, 0, ("max_tool_calls", "before_tool", 0, 0, "count")),
        ({"max_total_tokens": 0}, 0, 0, ("max_total_tokens", "before_step", 0, 0, "token")),
        ({"max_total_tokens": 400}, 3, 2, ("max_total_tokens", "before_tool", 450, 400, "token")),
        ({"max_cost_usd": 5e-4}, 2, 1, ("max_cost", "before_tool", 500_000, 500_000, "nano_usd")),
        ({"max_repeats": 2}, 3, 3, ("max_repeats", "before_step", 2, 2, "count")),
        ({"max_repeats": 0}, 2, 2, ("max_repeats", "before_step", 1, 0, "count")),
    ],
)
async def test_a_limit_ends_a_loop_with_one_rejection(limits, turns, calls, expected, seen):
    run = await looping(usage=Usage(50, 100), prices=Prices(1, 2), **limits)
    assert (run.iterations, run.tool_calls, rejection(seen)) == (turns, calls, expected)
    assert run.error_type == f"{expected[0]}_reached"


async def test_an_answer_on_the_last_allowed_turn_passes(seen):
    limits = {"max_iterations": 2, "max_tool_calls": 1, "max_total_tokens": 300}
    assert (await looping(ADD, "3", usage=Usage(50, 100), **limits)).ok
    assert not seen.named("guardrail.rejected")


async def test_of_500_calls_at_once_none_starts(seen):
    run = await looping([ADD] * 500)
    assert (run.error_type, run.tool_calls) == ("max_tool_calls_reached", 0)
    assert not seen.named("tool.start")


async def test_no_time_means_no_step(seen):
    run = await looping(max_execution_time_ms=0)
    assert (run.error_type, run.iterations) == ("max_execution_time_reached", 0)
    assert rejection(seen)[1::2] == ("before_step", 0)


async def test_time_is_checked_before_each_queued_call(seen):
    async def nap() -> None:
        await asyncio.sleep(0.3)

    limits = {"max_parallel_tools": 2, "max_execution_time_ms": 250}
    run = await looping([call("nap")] * 5, tools=[nap], **limits)
    assert (run.error_type, run.tool_calls) == ("max_execution_time_reached", 2)
    _, phase, observed, limit, unit = rejection(seen)
    assert (phase, limit, unit) == ("before_tool", 250, "millisecond") and observed > 290


@pytest.mark.parametrize(
    "script",
    [
        [ToolCall("", "add", '{"a":1,"b":2}'), ToolCall("", "add", '{ "b": 2, "a": 1 }')],
        [ADD, call("add", a=5, b=5)],
    ],
)
async def test_repeats_are_seen_through_reordered_keys_and_alternation(script):
    assert (
        await looping(*script, max_repeats=3, max_iterations=9)
    ).error_type == "max_repeats_reached"


async def test_a_call_whose_result_advances_is_no_repeat():
    progress = itertools.count()
    status = tool(lambda: next(progress), name="status")
    assert (await looping(*[call("status")] * 10, "done", tools=[status], max_repeats=1)).ok


async def test_a_token_limit_holds_on_an_estimate_when_usage_is_unknown():
    run = await looping(usage=None, max_total_tokens=500)
    assert (run.error_type, run.usage.total_tokens) == ("max_total_tokens_reached", None)
    assert 2 < run.iterations < 10


async def test_a_cost_limit_without_a_price_is_refused_before_the_first_call():
    priced, unpriced = ScriptedModel(["hi"], prices=Prices(1, 1)), ScriptedModel([], name="spare")
    agent = Agent(priced, policies=[Fallback(unpriced)], guardrails=Guardrails(max_cost_usd=1))
    run = await agent.run("go")
    assert (run.error_type, priced.requests) == ("startup_failed", [])
    assert "price for 'spare'" in run.error
