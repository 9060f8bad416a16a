"""What only a stored session can do, and suffer."""

import asyncio
import signal
import socket
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from beam_agent import Agent, Guardrails, Session, Usage, drain, tool
from beam_agent.sessions import SessionStateError, stored
from beam_agent.storage import StoreError
from beam_agent.testing import FunctionModel, ScriptedModel, call
from tests.support.checks import MARKER, add, assert_valid_transcript, python
from tests.support.stores import closing_store, impatient, locked, race, sql, start_python

PRELUDE = """
        import os, sys
        from beam_agent import Agent, Session, Usage, tool
        from beam_agent.sessions import stored
        from beam_agent.testing import FunctionModel, ScriptedModel, call
        counter = Agent(FunctionModel(lambda r: str(len(r.messages)), usage=Usage(10, 5)))
"""


def agent_doing(action=lambda: None):
    return Agent(FunctionModel(lambda _: (action(), "ok")[1], usage=Usage(10, 5)))


async def test_sessions_are_listed_by_prefix_and_page_and_deleted(store):
    for id in "b", "a_1", "aB", "A_2", "a_3":
        await (await Session.open(agent_doing(), id, store=store)).run(MARKER)
    await Session.open(agent_doing(), "never ran", store=store)
    asking = Agent(ScriptedModel([call("add", a=1, b=2)]), tools=[tool(add, side_effect=True)])
    await (await Session.open(asking, "b", store=store)).run("go")

    async def ids(**options):
        return [info.id for info in await Session.list(store, **options)]

    assert await ids() == ["A_2", "aB", "a_1", "a_3", "b"]
    assert await ids(prefix="a_") == ["a_1", "a_3"]
    assert await ids(after="aB", limit=1) == ["a_1"]
    *others, b = await Session.list(store)
    assert (b.turns, b.suspended, b.metrics.total_tokens) == (2, True, 30)
    assert abs(datetime.now(UTC) - b.updated) < timedelta(minutes=5)
    for info in others:
        await info.delete()
    assert await ids() == ["b"]
    assert sql(store, "SELECT DISTINCT session_id FROM beam_agent_turns") == [("b",)]


@pytest.mark.parametrize("id", ["a\0b", "\udc80", "x" * 2000])
async def test_an_id_that_a_database_would_refuse(id):
    with pytest.raises(ValueError, match="id must be"):
        await Session.open(agent_doing(), id, store="unused.db")


@pytest.mark.parametrize("options", [{"after": None}, {"prefix": 7}, {"prefix": "\udc80"}])
async def test_a_listing_names_the_argument_that_is_wrong(sqlite_url, options):
    with pytest.raises((TypeError, ValueError), match=f"{min(options)} must be"):
        await Session.list(sqlite_url, **options)


async def test_processes_take_turns_and_lose_none(store_url):
    code = f"""{PRELUDE}
        session = Session.open_sync(counter, "s", store=sys.argv[1])
        print(flush=True); input()
        for n in range(25):
            session.run_sync(f"{{sys.argv[2]}}-{{n}}")
    """
    race(2, code, store_url)
    session = await Session.open(agent_doing(), "s", store=store_url)
    said = [message.content for message in session.messages]
    assert set(said[::2]) == {f"{who}-{n}" for who in range(2) for n in range(25)}
    assert said[1::2] == [str(n) for n in range(1, 100, 2)]
    assert session.metrics.total_tokens == 750


async def test_a_killed_process_loses_no_turn_that_it_acknowledged(store_url):
    code = f"""{PRELUDE}
        stored.LEASE_SECONDS = 0.3
        session = Session.open_sync(counter, "s", store=sys.argv[1])
        while True:
            print(session.run_sync("x" * 50_000).ok, flush=True)
    """
    with start_python(code, store_url) as writer:
        acknowledged = [writer.stdout.readline() for _ in range(20)]
        writer.kill()
        acknowledged += writer.stdout.readlines()
    session = await Session.open(agent_doing(), "s", store=store_url)
    assert (await session.run("after")).ok
    turns = len(session.messages) // 2 - 1
    assert turns - len(acknowledged) in (0, 1)
    assert session.metrics.total_tokens == 15 * (turns + 1)


async def test_a_process_that_dies_while_resuming_runs_no_tool_twice(store_url):
    code = f"""{PRELUDE}
        stored.LEASE_SECONDS = 0.3
        pay = tool(lambda: os._exit(9), name="pay", needs_approval=True)
        agent = Agent(ScriptedModel([call("pay")]), tools=[pay])
        session = Session.open_sync(agent, "s", store=sys.argv[1])
        answers = {{session.run_sync("pay").pending[0].id: True}}
        __import__("asyncio").run(session.resume(answers))
    """
    assert python(code, store_url).returncode == 9
    session = await Session.open(agent_doing(), "s", store=store_url)
    assert session.pending == ()
    with pytest.raises(SessionStateError, match="resumed already"):
        await session.resume({session.messages[1].tool_calls[0].id: True})
    assert (await session.run("did it work?")).ok
    assert "may or may not" in session.messages[2].content
    assert_valid_transcript(session.messages)


def test_no_first_use_imports_or_connects_on_the_loops_thread(sqlite_url, relay):
    code = f"""{PRELUDE}
        import asyncio, threading
        def watch(event, args):
            slow = event == "import" and args[0].startswith(("sqlalchemy", "psycopg"))
            if slow or event == "sqlite3.connect":
                places.add(threading.current_thread() is threading.main_thread())
        async def main():
            for store in sys.argv[1:]:
                await (await Session.open(counter, "s", store=store)).run("go")
        places = set()
        sys.addaudithook(watch)
        asyncio.run(main())
        print(places)
    """
    assert python(code, sqlite_url, relay.url).stdout == "{False}\n"


def test_a_thread_that_outlives_the_main_one_keeps_its_turns(sqlite_url):
    code = f"""{PRELUDE}
        import threading
        def work():
            threading.main_thread().join()
            print(session.run_sync("late").answer)
        session = Session.open_sync(counter, "s", store=sys.argv[1])
        session.run_sync("early")
        threading.Thread(target=work).start()
    """
    assert python(code, sqlite_url).stdout == "3\n"


async def run_blocking_the_loop(url, until, **options):
    async def block(request):
        deadline = time.monotonic() + 10
        while not until(*sql(url, "SELECT holder, held_until_ms FROM beam_agent_sessions")):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return "ok"

    session = await Session.open(Agent(FunctionModel(block), **options), "s", store=url)
    return await session.run("go")


async def test_a_long_run_renews_its_lease_though_it_blocks_the_loop(sqlite_url, monkeypatch):
    monkeypatch.setattr(stored, "LEASE_SECONDS", 0.1)
    leases = set()
    run = await run_blocking_the_loop(sqlite_url, lambda row: leases.add(row) or len(leases) == 3)
    assert run.ok and len({holder for holder, _ in leases}) == 1


async def test_a_run_that_hangs_past_its_time_limit_lets_its_lease_lapse(sqlite_url, monkeypatch):
    monkeypatch.setattr(stored, "LEASE_SECONDS", 0.1)
    limits = Guardrails(max_execution_time_ms=200, timeout_grace_ms=0)
    run = await run_blocking_the_loop(
        sqlite_url, lambda row: row[1] / 1000 < time.time() - 0.2, guardrails=limits
    )
    assert run.duration_ms < 10_000


async def test_a_stalled_process_overwrites_nothing(store):
    usurp = agent_doing(lambda: sql(store, "UPDATE beam_agent_sessions SET holder = 'other'"))
    with pytest.raises(StoreError, match="taken over") as caught:
        await (await Session.open(usurp, "s", store=store)).run("go")
    assert caught.value.run.ok and sql(store, "SELECT * FROM beam_agent_turns") == []


async def test_a_run_whose_save_fails_reaches_the_caller(store_url):
    with closing_store(impatient(store_url)) as url:
        await (await Session.open(agent_doing(), "s", store=url)).run("first")
        with ExitStack() as locks:
            agent = agent_doing(lambda: locks.enter_context(locked(url)))
            session = await Session.open(agent, "s", store=url)
            with pytest.raises(StoreError, match="locked") as caught:
                await session.run("second")
            assert caught.value.run.answer == "ok"
            with pytest.raises(StoreError, match="locked") as caught:
                await session.run("third")
            assert caught.value.run is None
        session = await Session.open(agent_doing(), "s", store=url)
        assert (len(session.messages), session.metrics.total_tokens) == (2, 15)
        async with asyncio.timeout(5):  # Well within the lease that it couldn't give back.
            assert (await session.run("fourth")).ok


async def test_a_corrupt_record_is_named_but_not_quoted_and_can_be_deleted(sqlite_url):
    await (await Session.open(agent_doing(), "s", store=sqlite_url)).run("go")
    sql(sqlite_url, f"UPDATE beam_agent_turns SET messages = CAST('[{MARKER}' AS BLOB)")
    sql(sqlite_url, "UPDATE beam_agent_sessions SET epoch = 'unseen'")
    with pytest.raises(StoreError, match="corrupt") as caught:
        await Session.open(agent_doing(), "s", store=sqlite_url)
    assert MARKER not in str(caught.value)
    await (await Session.list(sqlite_url))[0].delete()
    assert (await Session.open(agent_doing(), "s", store=sqlite_url)).messages == []


HELD = "SELECT count(*) FROM beam_agent_sessions WHERE holder IS NOT NULL"


def assert_saved_and_released(url):
    [(messages,)] = sql(url, "SELECT messages FROM beam_agent_turns")
    assert b"my question" in bytes(messages) and sql(url, HELD) == [(0,)]


async def start_a_turn(url):
    asked = asyncio.Event()
    agent = Agent(FunctionModel(lambda _: (asked.set(), asyncio.Event().wait())[1]))
    task = asyncio.create_task((await Session.open(agent, "s", store=url)).run("my question"))
    await asked.wait()
    return task


@pytest.mark.parametrize("cancellations", [1, 2, 10])
async def test_drain_waits_for_a_cancelled_turns_save(store_url, cancellations):
    task = await start_a_turn(store_url)
    assert await drain(30)  # A turn that is under way has nothing to wait for.
    with locked(store_url):
        for _ in range(cancellations):
            task.cancel()
            await asyncio.sleep(0)
        assert not await drain(0.05)
    assert await drain(30)
    assert_saved_and_released(store_url)
    await asyncio.wait([task])


@pytest.mark.parametrize("ending", ["", "loop.close()", "loop.close(); session.run_sync('next')"])
def test_a_turn_whose_loop_ends_under_it_is_saved(sqlite_url, ending):
    code = f"""{PRELUDE}
        import asyncio
        async def reply(request):
            if len(request.messages) == 1:
                loop.stop()
                await asyncio.Event().wait()
            os._exit(0 if request.messages[0].content == "my question" else 1)
        stored.LEASE_SECONDS = 600
        session = Session.open_sync(Agent(FunctionModel(reply)), "s", store=sys.argv[1])
        loop = asyncio.new_event_loop()
        loop.create_task(session.run("my question"))
        loop.run_forever()
        {ending}
    """
    assert python(code, sqlite_url).returncode == 0
    if "next" not in ending:
        assert_saved_and_released(sqlite_url)


@pytest.mark.parametrize(
    "turn", ["await session.run('my question')", "[_ async for _ in session.stream('my question')]"]
)
def test_a_turn_that_uvicorn_cancels_is_saved_before_the_signal_kills(sqlite_url, turn):
    pytest.importorskip("uvicorn")
    code = f"""{PRELUDE}
        import asyncio, signal, socket, uvicorn
        async def hang(request):
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.Event().wait()
        async def app(scope, receive, send):
            session = await Session.open(Agent(FunctionModel(hang)), "s", store=sys.argv[1])
            {turn}
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        options = dict(lifespan="off", ws="none", log_level="critical", timeout_graceful_shutdown=0)
        uvicorn.Server(uvicorn.Config(app, **options)).run([listener])
    """
    with (
        start_python(code, sqlite_url) as server,
        socket.create_connection(("127.0.0.1", int(server.stdout.readline()))) as client,
    ):
        client.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        assert server.wait(60) == -signal.SIGTERM
    assert_saved_and_released(sqlite_url)


async def test_delete_waits_for_another_processs_turn(store_url):
    code = f"""{PRELUDE}
        agent = Agent(FunctionModel(lambda _: (print(flush=True), input(), "ok")[2]))
        print(Session.open_sync(agent, "s", store=sys.argv[1]).run_sync("go").ok)
    """
    session = await Session.open(agent_doing(), "s", store=store_url)
    with start_python(code, store_url) as other:
        other.stdout.readline()
        deleting = asyncio.create_task(session.delete())
        assert not (await asyncio.wait([deleting], timeout=0.2))[0]
        assert other.communicate("\n")[0] == "True\n"
    await deleting
    assert await Session.list(store_url) == []


@pytest.mark.parametrize("how", ["wait_for", "group"])
async def test_drain_waits_for_a_stream_that_was_cancelled_from_further_out(how, store):
    began = asyncio.Event()

    async def hang(request):
        began.set()
        await asyncio.sleep(60)

    session = await Session.open(Agent(FunctionModel(hang)), "u", store=store)

    async def listen():
        return [item async for item in session.stream("go")]

    async def in_a_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(listen())

    task = asyncio.create_task(in_a_group() if how == "group" else asyncio.wait_for(listen(), 60))
    await began.wait()
    task.cancel()
    assert await drain(30)
    assert sql(store, "SELECT turns FROM beam_agent_sessions") == [(1,)]
    await asyncio.wait([task])


async def test_a_turn_outlasts_a_restart_of_the_server(relay):
    def reply(request):
        relay.cut()
        asyncio.get_running_loop().call_later(0.5, setattr, relay, "up", True)
        return "paid for"

    session = await Session.open(Agent(FunctionModel(reply)), "u", store=relay.url)
    assert (await session.run("go")).ok
    assert sql(relay.url, "SELECT turns FROM beam_agent_sessions") == [(1,)]
