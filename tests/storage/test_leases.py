"""A live process keeps its leases, however busy it or its store is."""

import asyncio
import sqlite3
import time
from contextlib import closing, contextmanager
from functools import partial
from threading import Event

import psycopg
import pytest
from sqlalchemy import Engine, event, make_url

from beam_agent import Agent, Budget, Session, drain
from beam_agent.beam import Effector, ToolIntent
from beam_agent.storage import Store, effects, sessions
from beam_agent.testing import FunctionModel, ScriptedModel
from tests.support.budgets import Held
from tests.support.otel import eventually
from tests.support.stores import closing_store, impatient, limited, locked, sql

LEASE_S = 1.0
SESSIONS = "SELECT held_until_ms FROM beam_agent_sessions WHERE holder IS NOT NULL"
HOLDS = "SELECT expires_ms FROM beam_agent_budget_holds"


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr("beam_agent.sessions.stored.LEASE_SECONDS", LEASE_S)
    monkeypatch.setattr("beam_agent.guard.stored.leases.LEASE_MS", round(LEASE_S * 1000))


def ends_of(url, query):
    """Read as another process would, outside this one's queue."""
    address = make_url(url).difference_update_query(["timeout"])
    if url.startswith("sqlite"):
        other = sqlite3.connect(address.database)
    else:
        other = psycopg.connect(address.render_as_string(hide_password=False))
    with closing(other):
        return [end for (end,) in other.execute(query)]


def is_renewed(url, query, within_s=5):
    """Say whether the one lease moves on. It blocks the loop, and only waits for a failure."""
    deadline, seen = time.monotonic() + within_s, set()
    while len(seen) < 3 and time.monotonic() < deadline:
        seen.update(ends_of(url, query))
        time.sleep(0.02)
    return len(seen) == 3


@contextmanager
def backlog(url):
    over = Event()
    for _ in range(1000):
        Store(url).write_soon(lambda _: over.wait(0.02), durable=False)
    try:
        yield
    finally:
        over.set()


class Waiting:
    def __init__(self):
        self.asked, self.let_go = asyncio.Semaphore(0), asyncio.Event()
        self.agent = Agent(FunctionModel(self._answer))

    async def _answer(self, request):
        self.asked.release()
        await self.let_go.wait()
        return "ok"

    async def start(self, url, id="s", **options):
        session = await Session.open(self.agent, id, store=url)
        task = asyncio.create_task(session.run("go", **options))
        await self.asked.acquire()
        return task


async def test_a_sessions_renewal_goes_ahead_of_a_backlog(sqlite_url):
    task = await (model := Waiting()).start(sqlite_url)
    with backlog(sqlite_url):
        renewed = is_renewed(sqlite_url, SESSIONS)
    model.let_go.set()
    assert (await task).ok and renewed


async def test_a_budgets_renewal_goes_ahead_of_a_backlog(sqlite_url):
    task = await (model := Held()).start(Budget(max_tokens=100, store=sqlite_url, name="b"))
    with backlog(sqlite_url):
        renewed = is_renewed(sqlite_url, HOLDS)
    model.let_go.set()
    assert (await task).ok and renewed


@pytest.mark.parametrize("connections", [1, 3])
async def test_a_renewal_goes_ahead_of_a_backlog_on_a_full_server(pg, connections):
    with limited(pg, connections) as url:
        task = await (model := Waiting()).start(url)
        with backlog(url):
            time.sleep(0.3)
            renewed = is_renewed(pg, SESSIONS, within_s=3)
        model.let_go.set()
        assert (await task).ok and renewed


async def test_a_lease_is_renewed_before_a_blocked_loop_hears_that_it_is_taken(sqlite_url):
    session = await Session.open(Agent(ScriptedModel(["ok"])), "s", store=sqlite_url)
    with locked(sqlite_url):
        task = asyncio.create_task(session.run("go"))
        await asyncio.sleep(0.05)
    renewed = is_renewed(sqlite_url, SESSIONS)
    assert (await task).ok and renewed


async def test_a_lease_is_renewed_while_a_save_that_nobody_awaits_is_queued(sqlite_url):
    task = await Waiting().start(sqlite_url)
    with backlog(sqlite_url):
        while not task.done():
            task.cancel()
            await asyncio.sleep(0.01)
        renewed = is_renewed(sqlite_url, SESSIONS)
    assert await drain() and renewed
    assert ends_of(sqlite_url, SESSIONS) == []
    assert sql(sqlite_url, "SELECT turns FROM beam_agent_sessions") == [(1,)]


async def test_many_leases_are_renewed_together(store_url):
    def count(connection, cursor, statement, parameters, context, many):
        if statement.startswith("UPDATE") and " IN (" in statement and not many:
            table = statement.split()[1]
            most[table] = max(most.get(table, 0), cursor.rowcount)

    model, most = Waiting(), {}
    tenants = Budget(max_tokens=10**9, store=store_url, name="tenants")
    tasks = [await model.start(store_url, f"s{n}", budget=tenants.of(str(n % 3))) for n in range(9)]
    event.listen(Engine, "after_cursor_execute", count)
    try:
        async with asyncio.timeout(20):
            while most != {"beam_agent_sessions": 9, "beam_agent_budget_holds": 9}:
                await asyncio.sleep(0.02)
    finally:
        model.let_go.set()
        runs = await asyncio.gather(*tasks)
        event.remove(Engine, "after_cursor_execute", count)
    assert all(run.ok for run in runs) and await drain()
    assert sql(store_url, HOLDS) == []


def rival(store, lease_s=LEASE_S):
    """Try to take the session, as a caller in another process would that soon gives up."""
    return store.write_sync(sessions.Lease("s", lease_s).take)


def test_a_lease_that_lapsed_in_an_outage_is_left_to_its_holder_for_a_while(store):
    assert store.write_sync(sessions.Lease("s", LEASE_S).take) and not rival(store)
    time.sleep(LEASE_S)
    assert not rival(store)
    assert eventually(lambda: rival(store))


def test_so_is_an_effects(store):
    def claim(holder):
        return store.write_sync(partial(effects.claim, [effects.Lease("e", holder, 300, 2**50)]))

    assert (claim("first"), claim("second")) == ([1], [None])
    time.sleep(0.4)
    assert claim("second") == [None]
    assert eventually(lambda: claim("second") == [2])


async def test_a_lock_on_the_effects_holds_up_no_sessions_renewal(pg):
    async def send() -> str:
        model.asked.release()
        await model.let_go.wait()
        return "sent"

    tasks = [await (model := Waiting()).start(pg)]
    for n in range(3):
        intent = ToolIntent(f"i{n}", "key", "send", {}, 2**50)
        tasks.append(asyncio.create_task(Effector([send], store=pg, lease_ms=500 + n)(intent)))
        await model.asked.acquire()
    with locked(pg, "beam_agent_effects"):
        await asyncio.sleep(0.3)
        renewed = is_renewed(pg, SESSIONS)
    model.let_go.set()
    run, *results = await asyncio.gather(*tasks)
    assert renewed and run.ok and [each.value for each in results] == ["sent"] * 3


async def test_a_renewal_soon_leaves_a_connection_that_has_gone_silent(relay, monkeypatch):
    monkeypatch.setattr("beam_agent.sessions.stored.LEASE_SECONDS", 10)
    with closing_store(f"{relay.url}&timeout=60") as url:
        task = await (model := Waiting()).start(url)
        relay.swallow()  # Well before the first renewal, and so between transactions.
        renewed = is_renewed(url, SESSIONS, within_s=20)
        model.let_go.set()
        assert (await task).ok and renewed


@pytest.mark.parametrize(
    ("lock", "connections"),
    [
        ("LOCK TABLE beam_agent_turns IN SHARE MODE", 20),  # As `CREATE INDEX` does.
        ("LOCK TABLE beam_agent_turns IN SHARE MODE", 8),
        ("LOCK TABLE beam_agent_turns IN SHARE MODE", 1),
        ("LOCK TABLE beam_agent_sessions IN EXCLUSIVE MODE", 20),
        ("SELECT * FROM beam_agent_sessions WHERE id = 's' FOR UPDATE", 20),
        ("SELECT * FROM beam_agent_sessions WHERE id LIKE 'c%' FOR UPDATE", 2),
    ],
)
async def test_another_programs_long_lock_costs_no_turn(pg, lock, connections, monkeypatch):
    def keep_trying():
        while not over.wait(0.02):
            if rival(Store(rivals_url), lease_s):
                return "taken over"
        return None

    monkeypatch.setattr("beam_agent.sessions.stored.LEASE_SECONDS", lease_s := 4.0)
    model, chats, over = Waiting(), Waiting(), Event()
    with limited(pg, connections + 1) as url, closing_store(f"{url}&timeout=29") as rivals_url:
        sql(rivals_url, "SELECT 1")  # It has one connection of its own.
        tasks = [await model.start(url), *[await chats.start(url, f"c{n}") for n in range(12)]]
        with psycopg.connect(pg) as other:
            other.execute(lock)
            trying = asyncio.create_task(asyncio.to_thread(keep_trying))
            chats.let_go.set()  # Their saves may wait for the lock, on all of the connections.
            await asyncio.sleep(1.1 * lease_s)
        await asyncio.sleep(0.4 * lease_s)
        over.set()
        taken = await trying
        model.let_go.set()
        assert all(run.ok for run in await asyncio.gather(*tasks)) and not taken


def test_a_wait_for_another_sessions_row_delays_no_takeover(pg):
    for id in "s", "other":
        Store(pg).write_sync(sessions.Lease(id, LEASE_S).take)
    touch = "UPDATE beam_agent_sessions SET resuming = resuming WHERE id = 'other'"
    with psycopg.connect(pg) as frozen:
        frozen.execute(touch)
        waiting = Store(pg).write_soon(lambda each: each.exec_driver_sql(touch))
        assert eventually(lambda: rival(Store(pg))) and not waiting.done()
    waiting.result()


def test_a_lease_is_left_to_a_holder_that_a_full_server_may_be_keeping_out(pg):
    with limited(pg, 2) as url:
        with psycopg.connect(url):
            assert rival(Store(url))
            deadline = time.monotonic() + 2 * LEASE_S
            while time.monotonic() < deadline:
                assert not rival(Store(url))
                time.sleep(0.02)
        assert eventually(lambda: rival(Store(url)))


def test_the_server_frees_the_locks_of_a_holder_that_freezes_in_a_transaction(pg, monkeypatch):
    def freeze(connection):
        sessions.Lease("s", LEASE_S).take(connection)
        began.set()
        thaw.wait()

    monkeypatch.setattr("beam_agent.storage.watched._ABANDONED_AFTER_S", 1)
    began, thaw = Event(), Event()
    with closing_store(impatient(pg)) as url:
        frozen = Store(url).write_soon(freeze)
        try:
            assert began.wait(20) and rival(Store(pg))
        finally:
            thaw.set()
        assert frozen.exception().retryable


def test_a_duplicates_claim_locks_no_row_that_the_holder_has_to_renew(pg):
    def claim_and_probe(connection):
        assert effects.claim([effects.Lease("e", "duplicate", 60_000, 0)], connection) == [None]
        return sql(pg, "SELECT holder FROM beam_agent_effects FOR UPDATE SKIP LOCKED")

    Store(pg).write_sync(partial(effects.claim, [effects.Lease("e", "first", 60_000, 2**50)]))
    assert Store(pg).write_sync(claim_and_probe) == [("first",)]


def test_a_lease_that_lapsed_long_ago_is_taken_at_once(store):
    holder, other = (sessions.Lease("s", LEASE_S) for _ in range(2))
    store.write_sync(holder.take)
    sql(store, "UPDATE beam_agent_sessions SET held_until_ms = held_until_ms - 62000")
    assert store.write_sync(other.take).holder == other.holder
