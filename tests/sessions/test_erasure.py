"""What `delete` and `rewind` leave in SQLite's files."""

import asyncio
import random
import re
import sqlite3
from contextlib import closing

import pytest

from beam_agent import Agent, Session, tool
from beam_agent.storage import Store, StoreError, migrations
from beam_agent.testing import FunctionModel, ScriptedModel, call
from tests.support.checks import MARKER, add
from tests.support.stores import closing_store, impatient, sql

agent = Agent(FunctionModel(lambda _: "ok"))
asking = Agent(
    ScriptedModel([call("add", a=1, b=2)], repeat=True), tools=[tool(add, needs_approval=True)]
)


@pytest.fixture
def run_script(tmp_path):
    """Use the store's file as another program would."""

    def run(script):
        with closing(sqlite3.connect(tmp_path / "store.db")) as other:
            other.executescript(script)

    return run


@pytest.fixture
def numbers_left(tmp_path):
    """Find each `<number>` in the store's files."""

    def find():
        files = b"".join(file.read_bytes() for file in tmp_path.iterdir())
        return set(map(int, re.findall(rb"<(\d{6})>", files)))

    return find


def goal(number, times=1):
    return f"<{number:06}>" * times


@pytest.mark.parametrize("remove", [Session.delete, Session.rewind])
@pytest.mark.parametrize("who", [agent, asking], ids=["answered", "suspended"])
@pytest.mark.parametrize("page_size", [1024, 4096, 16384])
async def test_no_text_is_left_as_a_shared_files_sessions_go_one_by_one(
    sqlite_url, run_script, numbers_left, remove, who, page_size
):
    run_script(f"PRAGMA page_size = {page_size}; CREATE TABLE notes (text)")
    rng, sessions = random.Random(1), {}
    for number in range(60):
        sessions[number] = await Session.open(who, str(number), store=sqlite_url)
        await sessions[number].run(goal(number, rng.randint(1, page_size // 30)))
    for number in rng.sample(list(sessions), len(sessions)):
        await remove(sessions.pop(number))
        assert numbers_left() == set(sessions)


@pytest.mark.parametrize("remove", [Session.delete, Session.rewind])
async def test_no_text_is_left_of_a_long_turn(sqlite_url, numbers_left, remove):
    for number in 1, 2:
        session = await Session.open(agent, str(number), store=sqlite_url)
        await session.run(goal(number, 5000))
    await remove(session)
    assert numbers_left() == {1}


async def test_an_upgrade_clears_old_copies_and_keeps_what_the_files_owner_added(
    sqlite_url, run_script, numbers_left, monkeypatch
):
    with monkeypatch.context() as first_release:
        first_release.setattr(migrations, "latest", lambda: "0003")
        sql(sqlite_url, "SELECT 1")
        Store(sqlite_url).close()
    messages = f'[{{"role": "user", "content": "{goal(1, 50_000)}"}}]'
    run_script(f"""
        PRAGMA secure_delete = OFF;
        INSERT INTO beam_agent_sessions VALUES ('s', 'e', 1, 1, 0, NULL, 0, 0, x'7b7d', NULL);
        INSERT INTO beam_agent_turns VALUES ('s', 1, CAST('{messages}' AS BLOB), NULL);
        CREATE VIEW lengths AS SELECT number FROM beam_agent_turns;
        CREATE INDEX by_number ON beam_agent_turns (number);
        ALTER TABLE beam_agent_turns ADD "the tenant" TEXT NOT NULL DEFAULT 'a';
        ALTER TABLE beam_agent_turns ADD twice AS (number * 2);
        UPDATE beam_agent_turns SET rowid = 6;
        CREATE TABLE audit (number);
        CREATE TRIGGER noting AFTER INSERT ON BEAM_AGENT_TURNS
            BEGIN INSERT INTO audit VALUES (new.number); END;
        UPDATE beam_agent_sessions SET suspended = '{goal(1, 500_000)}';
        UPDATE beam_agent_sessions SET suspended = NULL;
    """)
    session = await Session.open(agent, "s", store=sqlite_url)
    assert [each.content for each in session.messages] == [goal(1, 50_000)]
    assert sql(sqlite_url, "SELECT * FROM lengths") == [(1,)]
    assert sql(sqlite_url, "SELECT number FROM beam_agent_turns INDEXED BY by_number") == [(1,)]
    await session.run(goal(2))
    added = sql(sqlite_url, 'SELECT rowid, "the tenant", twice FROM beam_agent_turns ORDER BY 1')
    assert (added, sql(sqlite_url, "SELECT * FROM audit")) == ([(6, "a", 2), (7, "a", 4)], [(2,)])
    await session.delete()
    assert numbers_left() == set()


@pytest.mark.parametrize("then", ["write", "close"])
async def test_a_rewind_passes_a_long_read_and_the_text_is_cleared_later(
    sqlite_url, tmp_path, numbers_left, then
):
    session = await Session.open(agent, "s", store=sqlite_url)
    await session.run(goal(1))
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM beam_agent_turns").fetchall()
        assert await asyncio.wait_for(session.rewind(), 4)
        assert session.messages == []
        await session.run(goal(2))
        reader.execute("COMMIT")
        sql(sqlite_url, "SELECT 1") if then == "write" else Store(sqlite_url).close()
        assert numbers_left() == {2}


async def test_delete_says_when_a_reader_keeps_the_text(sqlite_url, tmp_path):
    with closing_store(impatient(sqlite_url)) as url:
        session = await Session.open(agent, "s", store=url)
        await session.run(MARKER)
        with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM beam_agent_turns").fetchall()
            with pytest.raises(StoreError, match="delete again"):
                await session.delete()
        await session.delete()
        assert all(MARKER.encode() not in file.read_bytes() for file in tmp_path.iterdir())
