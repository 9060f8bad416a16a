import asyncio
import threading

import pytest

from beam_agent import Agent, telemetry
from beam_agent.testing import ScriptedModel


async def test_a_subscriber_gets_a_runs_events_in_order(seen):
    async with telemetry.subscribe("beam_agent.*") as events:
        await Agent(ScriptedModel("hi")).run("go")
    assert [tuple(event) async for event in events] == [tuple(event) for event in seen]
    assert [row for row in telemetry.list_handlers() if "subscription" in row.id] == []


async def test_a_waiting_subscriber_misses_nothing_from_other_threads():
    def emit(thread):
        for n in range(2000):
            telemetry.execute("a.b", {"n": n}, {"thread": thread})

    got = {thread: [] for thread in range(4)}
    async with asyncio.timeout(30), telemetry.subscribe("a.b", "a.*", buffer=8000) as events:
        threads = [threading.Thread(target=emit, args=(thread,)) for thread in got]
        for thread in threads:
            asyncio.get_running_loop().call_soon(thread.start)
        for _ in range(8000):
            event = await anext(events)
            got[event.metadata["thread"]].append(event.measurements["n"])
    assert list(got.values()) == [list(range(2000))] * 4
    assert events.dropped == 0


async def test_a_full_buffer_drops_and_counts():
    async with telemetry.subscribe(("a", "b"), buffer=3) as events:
        for n in range(10):
            telemetry.execute("a.b", {"n": n})
    assert [event.measurements["n"] async for event in events] == [0, 1, 2]
    assert events.dropped == 7


async def test_leaving_the_block_ends_a_consumer_in_another_task():
    async def consume():
        return [event.name async for event in events]

    async with telemetry.subscribe("*") as events:
        consumer = asyncio.create_task(consume())
        telemetry.execute("a.b", {})
        await asyncio.sleep(0.01)
    assert await asyncio.wait_for(consumer, 10) == ["a.b"]


async def test_a_cancelled_wait_loses_no_event():
    async with telemetry.subscribe("a.b") as events:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.01)
        telemetry.execute("a.b", {"n": 1})
        assert (await anext(events)).measurements == {"n": 1}


def test_misuse_is_named():
    with pytest.raises(ValueError, match="buffer"):
        telemetry.subscribe("a", buffer=0)
    with pytest.raises(TypeError, match="buffer"):
        telemetry.subscribe("a", buffer="9")
    with pytest.raises(ValueError, match="no event name"):
        telemetry.subscribe("a..b")
    with pytest.raises(RuntimeError, match="async with"):
        aiter(telemetry.subscribe("a"))


async def test_a_buffer_that_never_empties_leaves_the_loop_its_turns():
    turned = asyncio.Event()
    async with telemetry.subscribe("a.b") as events:
        asyncio.get_running_loop().call_soon(turned.set)
        for _ in range(1000):
            telemetry.execute("a.b", {})
            await anext(events)
        assert turned.is_set()
