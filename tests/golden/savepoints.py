"""A savepoint of an earlier release, with a store that has long-term writes made since.

`python -O -m tests.golden.savepoints NAME` wrote `jobs/no_journal.json` with the library at commit
611cf08, and `jobs/journal.json` at 6084b42. They are never written again.
"""

import json
import sqlite3
import sys
import tempfile
from contextlib import closing

from beam_agent.beam import AgentConfig, Complete, RunAgent
from tests.beam import portable

from .streams import FOLDER, load_steps, saved_steps


async def add_up(ctx):
    ctx.longterm.save("sum", total := await ctx.longterm.load("sum", 0) + ctx.events[0])
    return Complete(total)


def start(path):
    config = AgentConfig(store=path, clock=portable.clock)
    job = portable.Job("flink", lambda source: (source | RunAgent(add_up, config))._asdict())
    job.job_id = "saved"
    return job


def write(path):
    """The key `old` has added 1 at the savepoint. Both it and `new` then add 10 and 100."""
    job = start(path).send(("old", 1))
    steps = saved_steps(job)
    job.send(("old", 10), ("new", 10)).send(("old", 100), ("new", 100))
    with closing(sqlite3.connect(path)) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master").fetchall():
            if "keep_until_ms" in str(database.execute(f"PRAGMA table_info({table})").fetchall()):
                database.execute(f"UPDATE {table} SET keep_until_ms = {2**62}")
        # Or on a machine whose clock is behind, these would be the entries of a later build.
        earliest = "CAST(json_set(CAST(entry AS TEXT), '$.built_ms', 1) AS BLOB)"
        database.execute(f"UPDATE beam_agent_longterm_journal SET entry = {earliest}")
        return {"steps": steps, "store": list(database.iterdump())}


def read(name, path):
    saved = json.loads((FOLDER / f"{name}.json").read_text())
    with closing(sqlite3.connect(path)) as database:
        database.executescript("\n".join(saved["store"]))
    load_steps(job := start(path), saved["steps"])
    return job


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (FOLDER / f"{sys.argv[1]}.json").write_text(json.dumps(write(f"{folder}/a.db")) + "\n")
