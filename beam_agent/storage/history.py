"""Run history: one row for each span or point event, which a span's end fills in.

Each distinct set of labels is stored once, and a row has only that set's id. So an index stays
narrow however many labels there are, and a filter or a grouping needs no look at the table.
The models and tools that an ended run used, and any budget that refused it, are stored as a set in
the same way. A separate table has the latest level of each budget.
"""

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from time import time_ns
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Index,
    Table,
    Text,
    bindparam,
    select,
    text,
    tuple_,
)

from .._text import one_line
from .schema import Key, batches, metadata, now_ms, upsert

FOR_EVER = 2**62
HEARTBEAT_SECONDS = 5.0
LOST_AFTER_MS = 30_000
"""A run that has had no heartbeat from its process for this long counts as lost."""

KINDS = (
    *("run", "pipeline", "stage", "model", "replay", "tool", "verification"),
    *("compression", "rejection", "budget", "policy", "skip", "detachment", "drop"),
)
SPENDING = (
    *("input_tokens", "output_tokens"),
    *("cost_nano_usd", "estimated_cost_nano_usd", "unpriced_calls"),
)
AMOUNTS = (*SPENDING, "estimated_tokens")
"""The columns that a span's end fills in. No estimate is part of a reported amount."""
USED = ("model", "tool")
"""The kinds of step whose names are in a run's `use_set`."""
HARD_TIMEOUT = "execution_timeout"
"""A run with this error has no rejection row, but counts as rejected by `TIME_LIMIT`."""
TIME_LIMIT = "max_execution_time"
RUN_ITSELF = text("id = ''")
"""Picks runs and pipelines, not their steps. It is literal SQL, to match the partial index."""

_CHUNK = 5000
_DAY_US = 86_400_000_000
FORGOTTEN = "forgotten_us"
"""The row of `retention` that has the start of the newest run to have been deleted."""
_DEFAULT_RETENTION = {"age_us": 14 * _DAY_US, "runs": 100_000}
_FIGURES = ("agent", "status", "error", "duration_us", *SPENDING, "label_set", "run_id", "id")
_NESTED = text("parent_id IS NOT NULL")
_REORDERING_US = 5_000_000

history = Table(
    "beam_agent_history",
    metadata,
    Column("run_id", Key, primary_key=True),
    Column("id", Key, primary_key=True),
    Column("parent_id", Key),
    Column("kind", Key, nullable=False),
    Column("agent", Key, nullable=False),
    Column("name", Key, nullable=False),
    Column("status", Key, nullable=False),
    Column("error", Key),
    Column("started_us", BigInteger, nullable=False),
    Column("duration_us", BigInteger),
    Column("overhead_us", BigInteger),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("cost_nano_usd", BigInteger),
    Column("seen_ms", BigInteger, nullable=False),
    Column("details", Text, nullable=False),  # The event's other fields, as JSON.
    Column("label_set", BigInteger),
    Column("estimated_tokens", BigInteger),
    Column("estimated_cost_nano_usd", BigInteger),
    Column("unpriced_calls", BigInteger),
    Column("use_set", BigInteger),  # This and the next are set on a run when it ends.
    Column("guardrail", Key),
    Index("beam_agent_history_by_time", "kind", "started_us"),
    # These two hold all that the dashboard sums, filters and sorts by.
    Index("beam_agent_history_by_name", "kind", "name", "started_us", *_FIGURES),
    Index(
        "beam_agent_history_of_runs",
        *("kind", "started_us", *_FIGURES, "overhead_us", "seen_ms", "use_set", "guardrail"),
        sqlite_where=RUN_ITSELF,
        postgresql_where=RUN_ITSELF,
    ),
    Index(
        "beam_agent_history_agents", "agent", sqlite_where=RUN_ITSELF, postgresql_where=RUN_ITSELF
    ),
    Index(
        "beam_agent_history_by_parent", "parent_id", sqlite_where=_NESTED, postgresql_where=_NESTED
    ),
)
labels = Table(
    "beam_agent_history_labels",
    metadata,
    Column("name", Key, primary_key=True),
    Column("value", Key, primary_key=True),
    Column("label_set", BigInteger, primary_key=True),
    Column("type", Key, nullable=False),  # str, int or bool, which `value` alone doesn't tell.
    Column("used_us", BigInteger, nullable=False),  # When the newest row with this set began.
    Index("beam_agent_history_labels_by_use", "used_us"),
    Index("beam_agent_history_labels_by_set", "label_set", "name", "value"),
)
uses = Table(
    "beam_agent_history_uses",
    metadata,
    Column("kind", Key, primary_key=True),
    Column("name", Key, primary_key=True),
    Column("use_set", BigInteger, primary_key=True),
    Column("used_us", BigInteger, nullable=False),  # When the newest run with this set began.
)
levels = Table(
    "beam_agent_history_budgets",
    metadata,
    Column("budget", Key, primary_key=True),
    Column("key", Key, primary_key=True),
    Column("period", Key, primary_key=True),
    Column("ends_us", BigInteger, nullable=False),
    Column("charged_us", BigInteger, nullable=False),
    Column("spent_tokens", BigInteger, nullable=False),
    Column("spent_nano_usd", BigInteger, nullable=False),
    Column("limit_tokens", BigInteger),
    Column("limit_nano_usd", BigInteger),
)
retention = Table(
    "beam_agent_history_retention",
    metadata,
    Column("name", Key, primary_key=True),
    Column("value", BigInteger, nullable=False),
)
_c = history.c
_canonical = json.JSONEncoder(sort_keys=True).encode
_by_start = itemgetter("started_us")
_OF_RUNS = _c.run_id.in_(bindparam("runs", expanding=True))
_STEPS = select(_c.run_id, _c.kind, _c.name, _c.started_us, _c.details).where(_OF_RUNS)
_BEAT = history.update().where(_OF_RUNS, _c.id == "").values(seen_ms=now_ms())


def save(rows: Sequence[dict[str, Any]], connection: Connection) -> None:
    """Insert rows, or complete those of spans that had begun. Saving twice changes nothing.

    A row with a `label_set` also has those `labels`, as a mapping.
    """
    used = _sum_up(rows, connection)
    labelled = sorted((row for row in rows if "labels" in row), key=_by_start)
    newest = {row["label_set"]: row for row in labelled}
    # Writers share these rows. Taking them last, and in one order, is brief and can't deadlock.
    members = [
        {
            "name": name,
            "value": str(value),
            "label_set": id,
            "type": type(value).__name__,
            "used_us": row["started_us"],
        }
        for id, row in sorted(newest.items())
        for name, value in sorted(row["labels"].items())
    ]
    dialect = connection.dialect.name
    if rows:
        connection.execute(_upsert(dialect), rows)
    for table, values in (labels, members), (uses, used):
        if values:
            connection.execute(_upsert_members(dialect, table), values)


def _sum_up(rows: Sequence[dict[str, Any]], connection: Connection) -> list[dict[str, Any]]:
    """Give each run that ends in `rows` its `use_set` and `guardrail`. Return the sets' members."""
    ended = [row for row in rows if row["kind"] == "run" and row["status"] != "running"]
    if not ended:
        return []
    saved = connection.execute(_STEPS, {"runs": [run["run_id"] for run in ended]}).mappings()
    used: dict[str, set[tuple[str, str]]] = defaultdict(set)
    rejected: dict[str, str] = {}
    for step in sorted([*map(dict, saved), *rows], key=_by_start):
        if step["kind"] in USED:
            used[step["run_id"]].add((step["kind"], step["name"]))
        elif step["kind"] == "rejection":
            rejected[step["run_id"]] = step["name"]
            cause = {"budget": ""} | json.loads(step["details"])
            named = (kind for kind in ("budget", "budget_key") if kind in cause)
            used[step["run_id"]].update((kind, indexable(str(cause[kind]))) for kind in named)
    newest = {}
    for run in sorted(ended, key=_by_start):
        run["use_set"] = set_id(sorted(used[run["run_id"]]))
        newest[run["use_set"]] = run
        if run["status"] == "failed":
            timed_out = run["error"] == HARD_TIMEOUT
            run["guardrail"] = TIME_LIMIT if timed_out else rejected.get(run["run_id"])
    return [
        {"kind": kind, "name": name, "use_set": id, "used_us": run["started_us"]}
        for id, run in sorted(newest.items())
        for kind, name in sorted(used[run["run_id"]])
    ]


@functools.lru_cache(maxsize=1024)
def indexable(name: str) -> str:
    """Return text that either database can index."""
    return one_line(name, 200)


def set_id(given: Mapping[str, Any] | Sequence[Any]) -> int:
    """A hash, so that every process gives a set the same id without asking the store."""
    digest = hashlib.blake2b(_canonical(given).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


@functools.cache
def _upsert_members(dialect: str, table: Table) -> Any:
    insert = upsert(dialect, table)
    used_us = insert.excluded.used_us
    return insert.on_conflict_do_update(
        index_elements=table.primary_key,
        set_={"used_us": used_us},
        where=table.c.used_us < used_us,
    )


@functools.cache
def _upsert(dialect: str) -> Any:
    insert = upsert(dialect, history).values(seen_ms=now_ms())
    ending = ["status", "error", "duration_us", "overhead_us", "details"]
    ending += [*AMOUNTS, "use_set", "guardrail"]
    return insert.on_conflict_do_update(
        index_elements=["run_id", "id"], set_={name: insert.excluded[name] for name in ending}
    )


def save_levels(rows: Sequence[dict[str, Any]], connection: Connection) -> None:
    """Keep each budget's latest level. `rows` are in the order in which they were charged."""
    ordered = sorted(rows, key=itemgetter("budget", "key", "period"))  # Or writers could deadlock.
    connection.execute(_upsert_levels(connection.dialect.name), ordered)


@functools.cache
def _upsert_levels(dialect: str) -> Any:
    """Reports that are close in time may arrive out of order, so the highest of them is kept.

    A much later report wins even if it is lower: a budget in memory starts again with its process.
    """
    insert = upsert(dialect, levels)
    old, new = levels.c, insert.excluded
    was, now = (tuple_(each.ends_us, each.spent_tokens, each.spent_nano_usd) for each in (old, new))
    later_us = new.charged_us - old.charged_us
    is_latest = (later_us > _REORDERING_US) | ((later_us > -_REORDERING_US) & (now >= was))
    return insert.on_conflict_do_update(
        index_elements=levels.primary_key, set_=dict(new), where=is_latest
    )


def save_heartbeat(run_ids: Sequence[str], connection: Connection) -> None:
    """Record that these runs are still going."""
    for some in batches(run_ids):
        connection.execute(_BEAT, {"runs": some})


def keep(days: float | None, runs: int | None, connection: Connection) -> None:
    """Set the store's retention. None leaves a limit as it is."""
    for name, value in ("age_us", days and days * _DAY_US), ("runs", runs):
        if value is not None:
            _remember(name, round(min(value, FOR_EVER)), connection)


def _remember(name: str, value: int, connection: Connection) -> None:
    insert, row = upsert(connection.dialect.name, retention), {"name": name, "value": value}
    connection.execute(insert.on_conflict_do_update(index_elements=["name"], set_=row), row)


def forget_some(connection: Connection) -> bool:
    """Delete rows past the store's retention, few enough to keep no writer waiting.

    Return whether more may remain.
    """
    limits = _DEFAULT_RETENTION | {
        row.name: row.value for row in connection.execute(select(retention))
    }
    starts = select(_c.started_us).where(_c.kind == "run").order_by(_c.started_us.desc())
    oldest_kept = connection.scalar(starts.offset(limits["runs"] - 1).limit(1)) or 0
    now_us = time_ns() // 1000
    before_us = max(oldest_kept, now_us - limits["age_us"])
    newest_to_go = connection.scalar(starts.where(_c.started_us < before_us).limit(1)) or 0
    if newest_to_go > limits.get(FORGOTTEN, 0):
        _remember(FORGOTTEN, newest_to_go, connection)
    if _delete_chunk(history, _c.kind.in_(KINDS) & (_c.started_us < before_us), connection):
        return True
    if any(_delete_chunk(sets, sets.c.used_us < before_us, connection) for sets in (labels, uses)):
        return True
    idle = (levels.c.period == "") & (levels.c.charged_us < now_us - limits["age_us"])
    return _delete_chunk(levels, (levels.c.ends_us < now_us) | idle, connection)


def _delete_chunk(table: Table, old: ColumnElement[bool], connection: Connection) -> bool:
    chunk = select(*table.primary_key).where(old).limit(_CHUNK).with_for_update(skip_locked=True)
    deletion = table.delete().where(tuple_(*table.primary_key).in_(chunk))
    return connection.execute(deletion).rowcount == _CHUNK
