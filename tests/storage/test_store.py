import asyncio
import importlib
import pickle
import pkgutil
import sqlite3
import stat
import threading
import time
import traceback
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import make_url, select, text

from beam_agent import Budget, Session, storage
from beam_agent.storage import Store, StoreError, migrations, replays, schema
from tests.support.checks import MARKER, python
from tests.support.stores import closing_store, impatient, locked, race, sql

NAMES = "SELECT name FROM beam_agent_budgets ORDER BY name"


def adding(name):
    statement = text("INSERT INTO beam_agent_budgets (name, tokens, cost) VALUES (:name, 0, 0)")
    return lambda connection: connection.execute(statement, {"name": name}).rowcount


def test_every_spelling_of_a_file_is_one_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    spellings = ["a.db", "./a.db", "~/a.db", Path("a.db"), " sqlite:///a.db\n", "sqlite:///~/a.db"]
    spellings += [f"sqlite:///{tmp_path}/a.db", "sqlite+aiosqlite:///a.db", "SQLite:///a.db"]
    assert {Store(each) for each in spellings} == {Store(tmp_path / "a.db")}


def test_every_spelling_of_postgresql_is_one_store():
    schemes = "postgres", "postgresql", "postgresql+psycopg2", "postgresql+asyncpg"
    assert len({Store(f"{scheme}://me:p%40ss@db/app") for scheme in schemes}) == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "needs a file"),
        (":memory:", "in memory"),
        ("sqlite://", "in memory"),
        ("sqlite://a.db", "three slashes"),
        ("sqlite:a.db", "malformed"),
        ("sqlite:///a.db?mode=ro", "only option"),
        ("sqlite:///a.db?timeout=soon", "seconds"),
        (f"mysql://me:{MARKER}@db/app", "can't be mysql"),
        (f"postgresql:/me:{MARKER}@db/app", "malformed"),
        (f"postgresql://me:{MARKER}@db:port/app", "malformed"),
        (f"postgresql://me:x@{MARKER}@db/app", "%40"),
        (f"host=db password={MARKER}", "malformed"),
        (f"Server=db;Password={MARKER}", "malformed"),
        (f"me:{MARKER}@db/app", "malformed"),
        (f"postgresql//me:{MARKER}@db/app", "malformed"),
        (f"postgresql://me:{MARKER}/app", "malformed"),
        (f"postgresql://me:{MARKER}\udc80@db/app", "malformed"),
        (f"postgresql://me:x@{MARKER}?y@db/app", "%40"),
        (f"postgresql://db:5432/app?password=x@{MARKER}", "%40"),
        (f"postgresql://db?password={MARKER}@x", "%40"),
        (Path(f"postgresql://me:{MARKER}@db/app"), "not a Path"),
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(url, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Store(url)
    assert MARKER not in repr(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("a.db", False),
        ("postgresql://me@db/app?passfile=/run/pgpass", False),
        ("postgresql://me:@db/app", False),
        ("postgresql://me:p%40ss@db/app?application_name=a@b", True),
        ("postgresql://db/app?password=p@ss", True),
        ("postgresql://db/app?sslpassword=p", True),
    ],
)
def test_a_store_says_whether_it_holds_a_password(url, expected):
    assert Store(url).has_password is expected


def test_a_new_file_is_private_and_in_wal_mode(tmp_path):
    with closing_store(tmp_path / "odd ?#%41.db") as path:
        assert sql(path, "PRAGMA journal_mode") == [("wal",)]
        assert sql(path, "PRAGMA synchronous") == [(2,)]
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}
    assert modes == {path.name + suffix: 0o600 for suffix in ("", "-wal", "-shm")}


def test_the_migrations_build_the_declared_tables(store):
    for module in pkgutil.iter_modules(storage.__path__):
        importlib.import_module(f"beam_agent.storage.{module.name}")

    def differences(connection):
        options = {
            "version_table": migrations.VERSION_TABLE,
            "include_name": lambda name, *_: name != "padding",  # It is only SQLite's layout.
        }
        context = MigrationContext.configure(connection, opts=options)
        return compare_metadata(context, schema.metadata)

    assert store.write_sync(differences) == []
    assert all(name.startswith("beam_agent_") for name in schema.metadata.tables)


def test_work_that_raises_leaves_nothing(store):
    with pytest.raises(ZeroDivisionError):
        store.write_sync(lambda connection: adding("a")(connection) / 0)
    assert sql(store, NAMES) == []


def test_a_copy_reaches_the_same_data(store):
    pickle.loads(pickle.dumps(store)).write_sync(adding("a"))
    assert sql(store, NAMES) == [("a",)]


def test_the_databases_clock_is_unix_milliseconds(store):
    now = store.read_sync(lambda connection: connection.scalar(select(schema.now_ms())))
    assert now == pytest.approx(time.time() * 1000, abs=60_000)


async def test_the_loop_runs_while_a_write_waits_and_cancellation_undoes_it(store):
    go, undone = threading.Event(), threading.Event()

    def undo(connection):
        adding("undo")(connection)
        undone.set()

    task = asyncio.create_task(store.write(lambda db: go.wait() and adding("do")(db), undo=undo))
    await asyncio.sleep(0.01)
    task.cancel()
    await asyncio.wait([task])
    go.set()
    assert task.cancelled() and undone.wait(30)
    store.close()
    assert sql(store, NAMES) == [("do",), ("undo",)]


async def test_a_locked_store_fails_its_whole_queue_after_one_wait(store_url):
    with closing_store(impatient(store_url)) as url:
        store = Store(url)
        await store.write(adding("before"))
        with locked(url, "beam_agent_budgets"):
            writes = [store.write(adding(str(n))) for n in range(2000)]
            async with asyncio.timeout(20):  # One wait each would take minutes.
                errors = await asyncio.gather(*writes, return_exceptions=True)
            assert all(isinstance(e, StoreError) and "locked" in str(e) for e in errors)
            assert all(error.retryable for error in errors)
        await store.write(adding("later"))
        assert sql(store, NAMES) == [("before",), ("later",)]


def failure_of(url):
    with closing_store(url), pytest.raises(StoreError) as caught:
        Store(url).write_sync(adding("a"))
    return pickle.loads(pickle.dumps(caught.value))


def test_a_file_that_can_never_be_a_store_is_not_retryable(tmp_path):
    (tmp_path / "notes.db").write_text("These are not a database's pages. " * 100)
    for path in (tmp_path, tmp_path / "missing/a.db", tmp_path / "notes.db"):
        assert failure_of(path).retryable is False


def test_a_server_that_turns_us_away_is_not_retryable_and_one_that_is_down_is(relay):
    url = make_url(relay.url)
    mistakes = [url.set(database="missing"), url.set(username="nobody")]
    for option in ({"sslmode": "perhaps"}, {"colour": "red"}, {"options": "-ccolour=red"}):
        mistakes.append(url.update_query_dict(option))
    for mistake in mistakes:
        assert failure_of(mistake.render_as_string(False)).retryable is False, mistake
    relay.cut()
    assert failure_of(relay.url).retryable is True


def test_errors_hold_no_content(store):
    store.write_sync(adding(MARKER))
    with pytest.raises(StoreError) as caught:
        store.write_sync(adding(MARKER))
    assert MARKER not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


def test_a_database_that_goes_away_and_returns(relay):
    url = make_url(relay.url).update_query_dict({"sslpassword": MARKER})
    url = url.set(password=url.password or MARKER)
    with closing_store(Store(url.render_as_string(False))) as store:
        store.write_sync(adding("before"))
        relay.cut()
        with pytest.raises(StoreError, match=r"127\.0\.0\.1.*connection") as caught:
            store.write_sync(adding("during"))
        assert MARKER not in f"{caught.value} {store!r}"
        relay.up = True
        store.write_sync(adding("after"))
        relay.cut()
        relay.up = True  # A restart that nobody noticed costs no error.
        assert sql(store, NAMES) == [("after",), ("before",)]


@pytest.mark.parametrize("content", [b"Dear diary, " * 100, b"SQLite format 3\0" + b"\xff" * 999])
def test_a_file_that_is_no_database_is_left_alone(tmp_path, content):
    (path := tmp_path / "notes").write_bytes(content)
    with closing_store(path), pytest.raises(StoreError, match="notes: file is not a database"):
        sql(path, NAMES)
    assert path.read_bytes() == content


def test_a_place_that_cannot_be_a_file(tmp_path):
    with pytest.raises(StoreError, match="is a directory"):
        sql(tmp_path, NAMES)
    with pytest.raises(StoreError, match="directory doesn't exist"):
        sql(tmp_path / "missing" / "a.db", NAMES)


def test_a_file_that_is_removed_while_open_is_begun_again(sqlite_url, tmp_path):
    Store(sqlite_url).write_sync(adding("removed"))
    (tmp_path / "store.db").unlink()
    Store(sqlite_url).write_sync(adding("new"))
    Store(sqlite_url).close()
    assert sql(sqlite_url, NAMES) == [("new",)]


def test_a_full_store_keeps_what_it_had(sqlite_url):
    def overfill(connection):
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        adding("x" * 1_000_000)(connection)

    Store(sqlite_url).write_sync(adding("kept"))
    with pytest.raises(StoreError, match="full"):
        Store(sqlite_url).write_sync(overfill)
    assert sql(sqlite_url, NAMES) == [("kept",)]


def test_a_newer_format_is_refused(store):
    sql(store, "UPDATE beam_agent_version SET version_num = '9999'")
    store.close()
    with pytest.raises(StoreError, match=r"9999.*newer.*upgrade"):
        store.write_sync(adding("a"))


def test_a_newer_file_is_left_byte_for_byte(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "a.db")) as newer:
        newer.execute("CREATE TABLE beam_agent_version AS SELECT '9999' AS version_num")
    before = path.read_bytes()
    with closing_store(path), pytest.raises(StoreError, match="newer"):
        sql(path, NAMES)
    assert path.read_bytes() == before


def test_an_older_format_is_upgraded_with_its_data(store, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(migrations, "latest", lambda: "0001")
        store.write_sync(adding("old"))
        store.close()
    with pytest.raises(StoreError, match="older"):
        Store(store, read_only=True).read_sync(migrations.version_of)
    assert sql(store, NAMES) == [("old",)]
    assert store.read_sync(migrations.version_of) == migrations.latest()


async def test_reading_a_store_that_is_not_there_creates_nothing(store, tmp_path):
    assert await Session.list(store) == []
    assert await Budget(max_tokens=1, store=store, name="team").spent_tokens() == 0
    assert await replays.find(store, "id") is None
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(StoreError, match=r"no such file|none of beam-agent's tables"):
        Store(store, read_only=True).read_sync(migrations.version_of)
    store.write_sync(adding("a"))
    assert store.read_sync(lambda connection: connection.scalar(text(NAMES))) == "a"


async def test_reading_another_programs_file_changes_nothing(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "theirs.db")) as theirs:
        theirs.execute("CREATE TABLE notes (text)")
    before = path.read_bytes()
    with closing_store(path):
        assert await Session.list(path) == []
    assert path.read_bytes() == before


def test_a_read_only_store_makes_and_changes_nothing(store):
    reader = Store(store, read_only=True)
    with pytest.raises(StoreError, match=r"no such file|none of beam-agent's tables"):
        reader.read_sync(migrations.version_of)
    store.write_sync(adding("a"))
    for transact in reader.read_sync, reader.write_sync:
        with pytest.raises(StoreError, match=r"read-?only"):
            transact(adding("b"))


def test_processes_that_start_together_migrate_once(store_url):
    code = """
        import sys, alembic.script, sqlalchemy
        from beam_agent.storage import Store
        insert = sqlalchemy.text(f"INSERT INTO beam_agent_budgets (name, tokens, cost) "
                                 f"VALUES ('{sys.argv[2]}', 0, 0)")
        print(flush=True); input()
        Store(sys.argv[1]).write_sync(lambda connection: connection.execute(insert))
    """
    race(2, code, store_url)
    assert sql(store_url, NAMES) == [("0",), ("1",)]


def test_a_forked_child_keeps_its_writes_after_the_parent_closes(store_url):
    code = """
        import asyncio, os, sys, warnings, sqlalchemy
        from beam_agent.storage import Store
        warnings.filterwarnings("ignore", ".*fork")
        store = Store(sys.argv[1])
        def add(name):
            insert = sqlalchemy.text(f"INSERT INTO beam_agent_budgets (name, tokens, cost) "
                                     f"VALUES ('{name}', 0, 0)")
            asyncio.run(store.write(lambda connection: connection.execute(insert).close()))
        add("a")
        (child_in, to_child), (parent_in, to_parent) = os.pipe(), os.pipe()
        if os.fork() == 0:
            add("b"); os.write(to_parent, b"."); os.read(child_in, 1); add("d"); os._exit(0)
        os.read(parent_in, 1); add("c"); store.close(); os.write(to_child, b".")
        sys.exit(os.wait()[1])
    """
    done = python(code, store_url)
    assert (done.returncode, done.stderr) == (0, "")
    assert sql(store_url, NAMES) == [("a",), ("b",), ("c",), ("d",)]


@pytest.mark.parametrize("tail", ["?password=AAAA@BBBB", "&password=BBBB", " password=BBBB"])
def test_a_password_among_mistyped_options_is_not_shown(tail):
    with pytest.raises(ValueError, match="malformed") as caught:
        Store(f"postgresql://me@127.0.0.1:5432/db{tail}")
    assert "BBBB" not in str(caught.value)
