"""A database that freezes, loses bytes, is slow or has no room."""

import asyncio
import logging
import signal
import socket
import struct
import threading
import time
from contextlib import nullcontext, suppress

import pytest
from sqlalchemy import text

from beam_agent import Agent, Budget, Session, Usage, drain, tool
from beam_agent.storage import Store, StoreError
from beam_agent.storage.grouping import write_grouped
from beam_agent.testing import FunctionModel, ScriptedModel, call
from tests.support.checks import MARKER, python
from tests.support.stores import closing_store, impatient, limited, sql, start_python


@pytest.fixture
def url(relay):
    """The relay's store, which gives up after two seconds of silence."""
    with closing_store(f"{relay.url}&timeout=2") as url:
        sql(url, "SELECT 1")
        yield url
        relay.thaw()


def chatty(**options):
    return Agent(ScriptedModel("ok", usage=Usage(70, 30), repeat=True), **options)


def after_commit_of(relay, statement, action):
    """Act once, after the server is sent the commit that follows `statement`."""
    seen = False

    def watch(data):
        nonlocal seen
        seen = seen or statement in data
        if seen and b"COMMIT" in data:
            relay.on_request = lambda _: None
            action()

    relay.on_request = watch


async def test_all_that_waits_on_a_frozen_server_fails_together_and_works_after(relay, url):
    budget = Budget(max_tokens=10**6, store=url, name="team")
    session = await Session.open(chatty(), "s", store=url)

    def everything():
        return [
            *(session.run("go") for _ in range(30)),
            *(Session.open(chatty(), str(n), store=url) for n in range(100)),
            *(write_grouped(Store(url), echo, n) for n in range(5000)),
            session.delete(),
            Session.list(url),
            budget.spent_tokens(),
        ]

    def echo(items, _):
        return items

    relay.freeze()
    async with asyncio.timeout(10):
        run, *errors = await asyncio.gather(
            chatty(budget=budget).run("go"), *everything(), return_exceptions=True
        )
    assert "doesn't answer" in run.error
    assert all(isinstance(error, StoreError) for error in errors)
    relay.thaw()
    await asyncio.gather(*everything())
    assert (await chatty(budget=budget).run("go")).ok and await budget.spent_tokens() == 100


async def test_a_statement_and_a_queue_may_outlast_the_timeout(url):
    def nap(seconds):
        return Store(url).read(lambda db: db.execute(text(f"SELECT pg_sleep({seconds})")).close())

    await asyncio.gather(nap(3), *(nap(0.1) for _ in range(200)))


async def test_a_connection_that_loses_its_bytes_keeps_no_lock(relay, url):
    def stranded(connection):
        connection.execute(text("LOCK TABLE beam_agent_sessions"))
        relay.swallow()

    with pytest.raises(StoreError, match="doesn't answer"):
        await Store(url).write(stranded)
    assert (await (await Session.open(chatty(), "s", store=url)).run("go")).ok


async def test_a_charge_whose_commit_went_unanswered_is_stored_once(relay, url, seen):
    budget = Budget(max_tokens=1000, warn_at=0.1, store=url, name="team")
    after_commit_of(relay, b"INSERT INTO beam_agent_budget_receipts", relay.swallow)
    assert (await chatty(budget=budget).run("go")).ok and await drain(30)
    assert sql(url, "SELECT tokens FROM beam_agent_budgets") == [(100,)]
    assert len(seen.named("budget.low")) == 1


async def test_a_resume_whose_mark_went_unanswered_takes_the_same_answers(relay, url, monkeypatch):
    monkeypatch.setattr("beam_agent.sessions.stored.LEASE_SECONDS", 600)
    paid = []
    pay = tool(lambda: paid.append(1), name="pay", needs_approval=True)
    agent = Agent(ScriptedModel([call("pay"), "done"]), tools=[pay])
    session = await Session.open(agent, "s", store=url)
    answers = {(await session.run("pay")).pending[0].id: True}
    after_commit_of(relay, b"SET resuming", relay.freeze)
    with pytest.raises(StoreError):
        await session.resume(answers)
    await drain(30)
    relay.thaw()
    session = await Session.open(agent, "s", store=url)
    assert paid == [] and session.pending
    assert (await session.resume(answers)).ok and paid == [1]


async def test_a_save_that_a_freeze_stops_gives_the_run_and_loses_no_lease(relay, url, monkeypatch):
    monkeypatch.setattr("beam_agent.sessions.stored.LEASE_SECONDS", 600)
    freezing = Agent(FunctionModel(lambda _: relay.freeze() or "ok"))
    with pytest.raises(StoreError) as caught:
        await (await Session.open(freezing, "s", store=url)).run("go")
    assert caught.value.run.ok
    relay.thaw()
    async with asyncio.timeout(30):
        assert (await (await Session.open(chatty(), "s", store=url)).run("go")).ok


async def test_a_turns_lease_is_taken_so_that_no_crash_of_the_server_undoes_it(relay, url):
    session, sent = await Session.open(chatty(), "s", store=url), []
    relay.on_request = sent.append
    await session.run("go")
    taking, saved, _ = b"".join(sent).partition(b"INSERT INTO beam_agent_turns")
    assert saved and b"synchronous_commit" not in taking.partition(b"COMMIT\0")[0]


@pytest.mark.parametrize("cuts", [1, 2, 3])
async def test_a_save_that_loses_its_connection_starts_again_twice(relay, url, cuts):
    def restart(data):
        if b"INSERT INTO beam_agent_turns" in data and len(restarts) < cuts:
            relay.cut()
            restarts.append(threading.Timer(0.3, setattr, (relay, "up", True)))
            restarts[-1].start()

    restarts, session = [], await Session.open(chatty(), "s", store=url)
    relay.on_request = restart
    with pytest.raises(StoreError) if cuts == 3 else nullcontext():
        await session.run("go")
    restarts[-1].join()
    saved = (await Session.open(chatty(), "s", store=url)).messages
    assert [each.content for each in saved] == (["go", "ok"] if cuts < 3 else [])


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize("overtaken", [False, True])
async def test_a_save_that_is_cut_off_during_its_commit_learns_what_became_of_it(
    relay, url, monkeypatch, committed, overtaken
):
    def restart():
        if committed:
            relay.swallow(replies_only=True)
        else:
            relay.cut()
        loop.call_soon_threadsafe(cut_off.set)

    monkeypatch.setattr("beam_agent.sessions.stored.LEASE_SECONDS", 0.5)
    loop, cut_off = asyncio.get_running_loop(), asyncio.Event()
    session = await Session.open(chatty(), "s", store=f"{relay.url}&timeout=30")
    after_commit_of(relay, b"INSERT INTO beam_agent_turns", restart)
    turn = asyncio.create_task(session.run("go"))
    await cut_off.wait()
    with closing_store(relay.direct_url) as direct:
        while committed and not await Session.list(direct):
            await asyncio.sleep(0.01)
        relay.cut()
        if overtaken:  # By a turn that looks just the same.
            await (await Session.open(chatty(), "s", store=direct)).run("go")
        relay.up = True
        lost = overtaken and not committed
        with pytest.raises(StoreError, match="taken over") if lost else nullcontext():
            await turn
        (info,) = await Session.list(direct)
    Store(f"{relay.url}&timeout=30").close()
    turns = overtaken + (not lost)
    assert (info.turns, info.metrics.total_tokens) == (turns, 100 * turns)


async def test_a_save_is_not_locked_out_by_its_own_lost_connection(relay, url):
    def reset():
        relay.cut(servers_side=False)
        relay.up = True
        raise ConnectionResetError

    session = await Session.open(chatty(), "s", store=url)
    after_commit_of(relay, b"INSERT INTO beam_agent_turns", reset)
    assert (await session.run("go")).ok
    assert [info.turns for info in await Session.list(url)] == [1]


async def test_an_edit_whose_commit_went_unanswered_does_not_invite_a_retry(relay, url):
    session = await Session.open(chatty(), "s", store=url)
    await session.run("go")
    after_commit_of(relay, b"DELETE FROM beam_agent_turns", relay.swallow)
    with pytest.raises(StoreError, match="may be stored") as caught:
        await session.rewind()
    assert caught.value.unconfirmed and not caught.value.retryable


async def test_a_commit_that_the_server_refuses_is_known_not_to_be_stored(pg):
    for statement in (
        """CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql
           AS 'BEGIN RAISE disk_full; END'""",
        """CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON beam_agent_turns
           INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION no_room()""",
    ):
        sql(pg, statement)
    with pytest.raises(StoreError) as caught:
        await (await Session.open(chatty(), "s", store=pg)).run("go")
    assert caught.value.retryable and "may be stored" not in str(caught.value)


@pytest.mark.parametrize("interrupt", [False, True])
def test_the_waits_of_a_session_a_budget_the_history_and_the_exit_overlap(relay, interrupt):
    code = """
        import signal, sys
        from beam_agent import Agent, Budget, Session
        from beam_agent.handlers import history
        from beam_agent.storage import StoreError
        from beam_agent.testing import FunctionModel
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` ignores it.
        model = FunctionModel(lambda _: (print(flush=True), input(), print(flush=True), "ok")[-1])
        agent = Agent(model, budget=Budget(max_tokens=10**6, store=sys.argv[1], name="team"))
        history.attach(sys.argv[1])
        try:
            with history.attach(sys.argv[1]):
                Session.open_sync(agent, "s", store=sys.argv[1]).run_sync("go")
        except (StoreError, KeyboardInterrupt) as error:
            print(type(error).__name__)
    """
    with start_python(code, f"{relay.url}&timeout=1") as child:
        child.stdout.readline()
        relay.freeze()
        print(file=child.stdin, flush=True)
        child.stdout.readline()
        if interrupt:
            child.send_signal(signal.SIGINT)
        try:
            child.wait(12)  # One after another, they would take 19 seconds.
        finally:
            child.kill()
        assert child.stdout.read() == ("KeyboardInterrupt\n" if interrupt else "StoreError\n")


@pytest.mark.parametrize("connections", [1, 3])
def test_writes_share_the_connections_that_a_full_server_allows(pg, connections):
    def work(connection):
        connection.exec_driver_sql("SELECT pg_sleep(0.02)")

    with limited(pg, connections) as url, closing_store(f"{url}&timeout=1") as hurried:
        writes = [Store(hurried).write_soon(work, durable=False) for _ in range(100 * connections)]
        assert {write.exception() for write in writes} == {None}


def test_a_save_outlasts_a_restart_that_an_earlier_one_gave_up_on(relay):
    with closing_store(f"{relay.url}&timeout=3") as url:
        sql(url, "SELECT 1")
        relay.cut()
        first = Store(url).save_soon(lambda _: "saved")
        time.sleep(2)
        second = Store(url).save_soon(lambda _: "saved")
        assert "the server is down" in str(first.exception())
        relay.up = True
        assert second.result() == "saved"


def test_a_server_that_stays_full_is_an_outage(pg):
    with limited(pg, 0) as url, closing_store(f"{url}&timeout=0.2") as hurried:
        with pytest.raises(StoreError, match="too many connections") as caught:
            Store(hurried).write_sync(lambda _: None)
        assert caught.value.retryable


def test_a_shortage_of_descriptors_is_waited_out_and_not_remembered(store_url):
    code = """
        import os, resource, sys, threading
        from contextlib import suppress
        from beam_agent.storage import Store, StoreError
        def exhaust():
            with suppress(OSError):
                while True:
                    taken.append(os.dup(1))
        def free():
            while taken:
                os.close(taken.pop())
        taken, (patient, impatient) = [], map(Store, sys.argv[1:])
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        exhaust()
        try:
            impatient.write_sync(lambda _: None)
        except StoreError as error:
            print("too many open files" in str(error))
        free()
        impatient.write_sync(lambda _: None)
        exhaust()
        threading.Timer(0.3, free).start()
        patient.write_sync(lambda _: None)
    """
    done = python(code, store_url, impatient(store_url))
    assert (done.stdout, done.returncode) == ("True\n", 0), done.stderr


@pytest.mark.parametrize("spare", [1, 2])
def test_a_few_spare_descriptors_are_a_shortage_too(sqlite_url, tmp_path, spare):
    code = """
        import os, resource, sys, threading
        from contextlib import suppress
        from beam_agent.storage import Store
        spare, (old, new) = int(sys.argv[1]), map(Store, sys.argv[2:])
        old.write_sync(lambda _: None)
        old.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for store in old, new:
            taken = []
            with suppress(OSError):
                while True:
                    taken.append(os.dup(1))
            for _ in range(spare):
                os.close(taken.pop())
            (freeing := threading.Timer(0.3, lambda: [*map(os.close, taken)])).start()
            print(store.write_sync(lambda _: "written"))
            freeing.join()
    """
    done = python(code, str(spare), sqlite_url, str(tmp_path / "new.db"))
    assert done.stdout == "written\n" * 2, done.stderr


@pytest.mark.parametrize("source", ["user", "query", "PGPASSWORD", "passfile"])
def test_a_password_reaches_the_server_and_no_error_or_log(source, tmp_path, monkeypatch, caplog):
    secret, encoded, heard = f"{MARKER}@1", f"{MARKER}%401", []

    def refuse():
        """Ask for a password in clear text, as PostgreSQL does, and then turn it down."""
        with suppress(OSError), listener.accept()[0] as client:
            client.recv(1000)
            client.sendall(b"R" + struct.pack("!ii", 8, 3))
            heard.append(client.recv(1000)[5:-1].decode())
            error = b"SFATAL\0C28P01\0Mpassword authentication failed\0\0"
            client.sendall(b"E" + struct.pack("!i", 4 + len(error)) + error)

    (passfile := tmp_path / "pgpass").touch(0o600)
    passfile.write_text(f"*:*:*:me:{secret}")
    monkeypatch.setenv("PGPASSWORD", secret if source == "PGPASSWORD" else "")
    user = f"me:{encoded}" if source == "user" else "me"
    query = {"query": f"&password={encoded}", "passfile": f"&passfile={passfile}"}.get(source, "")
    for name in "", "psycopg", "sqlalchemy":
        caplog.set_level(logging.DEBUG, name)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, daemon=True).start()
        place = f"127.0.0.1:{listener.getsockname()[1]}/app?sslmode=disable&gssencmode=disable"
        store = Store(f"postgresql://{user}@{place}{query}")
        with pytest.raises(StoreError, match="authentication failed") as caught:
            store.write_sync(lambda _: None)
    assert heard == [secret] and store.has_password == (source in ("user", "query"))
    assert MARKER not in f"{caught.value!r} {store!r} {caplog.text}"
    assert caught.value.__context__ is None
