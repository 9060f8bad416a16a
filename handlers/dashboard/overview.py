"""The figures of the overview, which the page and `beam-agent stats` share."""

import json
import math
from collections import Counter, defaultdict
from itertools import chain
from typing import Any

from sqlalchemy import Connection, Text, cast, func, literal_column, select

from .queries import SPENDING, c, status, within
from .selection import STATUSES, Selection

PERCENTILES = (50, 95, 99)
_DETACHMENTS = 20
_TIMES = ("duration_us", "overhead_us")

_Group = dict[str, Any]
"""The runs that share a time slot, an agent, a status and an error: their sums and their times."""


def overview(connection: Connection, selection: Selection) -> dict[str, Any]:
    """Return plain JSON values. `None` is unknown, which is not zero."""
    width = selection.slot_us
    first, last = selection.since_us // width, selection.now_us // width
    groups, failures = _groups(connection, selection), Counter[str]()
    by_agent: dict[str, list[_Group]] = defaultdict(list)
    by_slot: dict[int, list[_Group]] = {slot: [] for slot in range(first, last + 1)}
    for group in groups:
        by_agent[group["agent"]].append(group)
        by_slot[min(group["slot"], last)].append(group)
        if group["status"] == "failed":
            failures[group["error"]] += group["runs"]
    agents = {name: _summary(by_agent[name]) for name in sorted(by_agent)}
    return {
        "version": 1,
        "range": selection.range,
        "agent": selection.agent or None,
        **_summary(groups),
        "failures": dict(failures.most_common()),
        "rejections": _rejections(connection, selection),
        **_recording_troubles(connection, selection),
        "agents": dict(sorted(agents.items(), key=lambda item: -item[1]["runs"])),
        "series": [
            {"time_ms": slot * width // 1000, **_summary(each)} for slot, each in by_slot.items()
        ],
    }


def _groups(connection: Connection, selection: Selection) -> list[_Group]:
    slot = c.started_us.op("/")(literal_column(str(selection.slot_us))).label("slot")
    keys = slot, c.agent, status, c.error
    sums = (func.sum(c[name]).label(name) for name in SPENDING)
    # Exact percentiles need every value, and one string crosses the driver far faster than rows.
    times = (func.aggregate_strings(cast(c[name], Text), ",").label(name) for name in _TIMES)
    query = select(*keys, func.count().label("runs"), *sums, *times)
    positions: Any = (literal_column(str(n + 1)) for n in range(len(keys)))
    rows = connection.execute(query.where(*within(selection, "run")).group_by(*positions))
    # Sorted once here, so that each summary's sort only has to merge.
    return [
        {**row, **{name: sorted(json.loads(f"[{row[name] or ''}]")) for name in _TIMES}}
        for row in rows.mappings()
    ]


def _summary(groups: list[_Group]) -> dict[str, Any]:
    """Each run counts its own tokens and cost, so a child run's count once."""

    def total(name: str) -> int | None:
        known = [group[name] for group in groups if group[name] is not None]
        return int(sum(known)) if known else None

    cost = total("cost_nano_usd")
    return {
        "runs": total("runs") or 0,
        **{name: sum(g["runs"] for g in groups if g["status"] == name) for name in STATUSES},
        "duration_ms": _percentiles(groups, "duration_us"),
        "overhead_ms": _percentiles(groups, "overhead_us"),
        "input_tokens": total("input_tokens"),
        "output_tokens": total("output_tokens"),
        "cost_usd": None if cost is None else cost / 1e9,
    }


def _percentiles(groups: list[_Group], time: str) -> dict[str, float | None]:
    """By nearest rank, so each is the figure of a real run."""
    microseconds = sorted(chain.from_iterable(group[time] for group in groups))
    ranks = {f"p{p}": math.ceil(p * len(microseconds) / 100) for p in PERCENTILES}
    return {name: microseconds[rank - 1] / 1000 if rank else None for name, rank in ranks.items()}


def _rejections(connection: Connection, selection: Selection) -> dict[str, int]:
    query = select(c.name, func.count()).where(*within(selection, "rejection")).group_by(c.name)
    return dict(connection.execute(query.order_by(func.count().desc(), c.name)).all())


def _recording_troubles(connection: Connection, selection: Selection) -> dict[str, Any]:
    """These belong to a process, so the choice of agent hides none of them."""
    recent = c.started_us >= selection.since_us
    drops = connection.scalars(select(c.details).where(c.kind == "drop", recent))
    dropped = sum(json.loads(details)["count"] for details in drops)
    latest = func.max(c.started_us)
    query = select(c.name, c.error, func.count(), latest).where(c.kind == "detachment", recent)
    found = connection.execute(query.group_by(c.name, c.error).order_by(latest.desc())).all()
    return {
        "dropped_events": dropped,
        "detachments": sum(count for _, _, count, _ in found),
        "detached_handlers": [
            {"handler": name, "exception_type": error, "count": count, "time_ms": at // 1000}
            for name, error, count, at in found[:_DETACHMENTS]
        ],
    }
