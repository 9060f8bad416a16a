import asyncio
import sqlite3
import time
from contextlib import closing

import pytest
from beam_agent.handlers import history
from beam_agent.handlers.dashboard.overview import overview
from beam_agent.handlers.dashboard.reading import History
from beam_agent.handlers.dashboard.selection import Selection
from beam_agent.handlers.history._rows import RECORDED, to_rows
from beam_agent.handlers.toolkit import Worker
from hypothesis import given, settings
from hypothesis import strategies as st

from beam_agent import Agent, ToolError, Usage, telemetry
from beam_agent.models import Prices
from beam_agent.storage import Store, StoreError
from beam_agent.storage import history as table
from beam_agent.testing import FunctionModel, ScriptedModel, call, capture
from tests.support.checks import MARKER, add, python
from tests.support.stores import locked, race, relay, sql, sqlite_url, store, store_url  # noqa: F401

# ruff: noqa: F811

COUNT = "SELECT count(*) FROM beam_agent_history WHERE kind = 'run' AND status = 'ok'"


def adder(**options):
    model = ScriptedModel([call("add", a=1, b=2), "3"], prices=Prices(1.0, 2.0), repeat=True)
    return Agent(model, tools=[add], **options)


def figures(store):
    return Store(store).read_sync(lambda connection: overview(History(connection), Selection()))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_run_is_a_row_for_each_span_with_its_figures(store):
    with history.attach(store) as recorder:
        run = adder(name="sums").run_sync("go")
    columns = "kind, agent, name, status, input_tokens, output_tokens, cost_nano_usd"
    assert sql(store, f"SELECT {columns} FROM beam_agent_history ORDER BY started_us, id") == [
        ("run", "sums", "", "ok", 20, 10, 40_000),
        ("model", "sums", "scripted", "ok", 10, 5, 20_000),
        ("tool", "sums", "add", "ok", None, None, None),
        ("model", "sums", "scripted", "ok", 10, 5, 20_000),
        ("verification", "sums", "", "ok", None, None, None),
    ]
    assert figures(store)["duration_ms"]["p50"] == pytest.approx(run.duration_ms, abs=100)
    assert (recorder.dropped, recorder.detach(), telemetry.list_handlers()) == (0, False, [])


def test_no_content_is_stored(store):
    def fail(text: str):
        raise (ToolError if text.endswith("!") else RuntimeError)(text)

    child = Agent(ScriptedModel([RuntimeError(MARKER)]), name="child")
    script = [call(MARKER), call("child", goal=MARKER), call("fail", text=f"{MARKER}!")]
    model = ScriptedModel([*script, call("fail", text=MARKER)])
    agent = Agent(model, tools=[fail, child.as_tool()], on_unknown_tool="retry")
    with history.attach(store):
        telemetry.execute("my_app.login", {}, {"password": MARKER, "run_id": "1"})
        telemetry.execute("beam_agent.run.start", {}, {"run_id": "2", "goal": MARKER})
        assert agent.run_sync(MARKER).tool_calls == 4
    rows = sql(store, "SELECT * FROM beam_agent_history")
    assert len(rows) == 12 and MARKER not in repr(rows)


def test_odd_labels_and_absurd_counts_cost_no_events(store):
    agent = Agent(ScriptedModel("hi", usage=Usage(10**30, 1)), name="a\0\udc80" + "é" * 5000)
    with history.attach(store) as recorder:
        agent.run_sync("go")
    assert (recorder.dropped, figures(store)["ok"]) == (0, 1)


@settings(max_examples=15)
@given(cuts=st.sets(st.integers(0, 10)), twice=st.booleans())
def test_the_rows_do_not_depend_on_batches_or_retries(sqlite_url, cuts, twice):
    with capture(*RECORDED) as events:
        adder().run_sync("go")
    seen = [(*event, time.time_ns()) for event in events]

    def stored(batches):
        sql(sqlite_url, "DELETE FROM beam_agent_history")
        for batch in batches:
            for _ in range(1 + twice):
                Store(sqlite_url).write_sync(lambda db, b=batch: table.save(to_rows(b), db))
        sql(sqlite_url, "UPDATE beam_agent_history SET seen_ms = 0")
        return sql(sqlite_url, "SELECT * FROM beam_agent_history ORDER BY id")

    edges = sorted({0, *cuts, len(seen)})
    assert stored(seen[a:b] for a, b in zip(edges, edges[1:], strict=False)) == stored([seen])  # noqa: RUF007


def test_a_locked_store_never_holds_up_a_run_and_drops_are_counted(sqlite_url):
    with history.attach(sqlite_url, buffer=100) as recorder:
        with locked(sqlite_url):
            assert all(adder().run_sync("go").ok for _ in range(50))
        assert recorder.flush()
    assert 300 <= recorder.dropped <= 400
    assert figures(sqlite_url)["dropped_events"] == recorder.dropped


def test_events_wait_for_a_database_that_returns(relay, caplog):
    with history.attach(relay.url) as recorder:
        relay.cut()
        adder().run_sync("go")
        eventually(lambda: "can't use the store" in caplog.text)
        relay.up = True
        assert recorder.flush(30)
    assert (recorder.dropped, sql(relay.url, COUNT)) == (0, [(1,)])


def test_an_outage_outlasts_the_usual_tries(relay, monkeypatch):
    pauses = []
    monkeypatch.setattr(Worker, "_pause", lambda *_: pauses.append(time.sleep(0.05)))
    with history.attach(relay.url) as recorder:
        relay.cut()
        adder().run_sync("go")
        eventually(lambda: len(pauses) > 10 or recorder.dropped)
        relay.up = True
        assert recorder.flush(30)
    assert (recorder.dropped, sql(relay.url, COUNT)) == (0, [(1,)])


def test_processes_and_their_forks_share_a_history_and_flush_at_exit(store_url):
    code = """
        import multiprocessing, sys, warnings
        from beam_agent import Agent
        from beam_agent.handlers import history
        from beam_agent.testing import ScriptedModel
        warnings.filterwarnings("ignore", ".*fork")
        print(flush=True); input()
        history.attach(sys.argv[1])
        def work():
            for _ in range(25):
                Agent(ScriptedModel("hi")).run_sync("go")
        work()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start(); child.join(); work()
    """
    race(2, code, store_url)
    assert sql(store_url, COUNT) == [(150,)]


def test_only_the_newest_runs_are_kept(store, monkeypatch):
    monkeypatch.setattr(table, "_CHUNK", 7)
    with history.attach(store, keep_runs=3):
        for n in range(10):
            adder(name=f"n{n}").run_sync("go")
    rows = sql(store, "SELECT agent, count(*) FROM beam_agent_history GROUP BY 1 ORDER BY 1")
    assert rows == [("n7", 5), ("n8", 5), ("n9", 5)]


def test_retention_belongs_to_the_store(store):
    def age(days):
        sql(store, f"UPDATE beam_agent_history SET started_us = started_us - {days * 86400}000000")

    with history.attach(store, keep_days=90):
        adder().run_sync("go")
    age(30)
    history.attach(store).detach()
    history.attach(store, keep_runs=10**30).detach()
    assert sql(store, COUNT) == [(1,)]
    age(61)
    with history.attach(store):
        assert sql(store, COUNT) == [(0,)]
        adder().run_sync("go")
    age(2)
    history.attach(store, keep_days=1).detach()
    assert sql(store, COUNT) == [(0,)]


def test_a_runs_row_has_its_cache_writes(sqlite_url):
    with history.attach(sqlite_url):
        Agent(ScriptedModel("hi", usage=Usage(10, 5, cache_write_tokens=7))).run_sync("go")
    [(details,)] = sql(sqlite_url, "SELECT details FROM beam_agent_history WHERE kind = 'run'")
    assert '"cache_write_tokens":7' in details


def test_old_runs_go_while_it_records(sqlite_url, monkeypatch):
    monkeypatch.setattr(table, "HEARTBEAT_SECONDS", 0.02)
    with history.attach(sqlite_url) as recorder:
        adder().run_sync("go")
        recorder.flush()
        sql(sqlite_url, f"UPDATE beam_agent_history SET started_us = started_us - {15 * 86400}e6")
        adder().run_sync("go")
        recorder.flush()
        eventually(lambda: sql(sqlite_url, COUNT) == [(1,)])


async def test_a_run_is_in_flight_only_while_its_process_vouches_for_it(store, monkeypatch):
    monkeypatch.setattr(table, "HEARTBEAT_SECONDS", 0.02)
    asked = asyncio.Event()
    agent = Agent(FunctionModel(lambda _: (asked.set(), asyncio.Event().wait())[1]))
    a_minute_passes = "UPDATE beam_agent_history SET seen_ms = seen_ms - 60000"
    with history.attach(store) as recorder:
        task = asyncio.create_task(agent.run("go"))
        await asked.wait()
        recorder.flush()
        sql(store, a_minute_passes)
        eventually(lambda: figures(store)["running"] == 1)
    sql(store, a_minute_passes)
    assert (figures(store)["running"], figures(store)["lost"]) == (0, 1)
    task.cancel()
    await asyncio.wait([task])


def test_the_command_line_records_a_run(sqlite_url, server):
    main = "from beam_agent.cli import main; main()"
    options = "--model", "openai:any", "--base-url", server.url, "--handler"
    done = python(main, "run", "hello", *options, f"history={sqlite_url}")
    assert done.returncode == 0, done.stderr
    assert sql(sqlite_url, COUNT) == [(1,)]


def test_a_store_that_cannot_be_used_fails_the_attach(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as newer:
        newer.execute("CREATE TABLE beam_agent_version AS SELECT '9999' AS version_num")
    with pytest.raises(StoreError, match="newer"):
        history.attach(tmp_path / "a.db")
    with pytest.raises(ValueError, match="keep_runs"):
        history.attach(tmp_path / "b.db", keep_runs=0)
    assert telemetry.list_handlers() == []
