"""The figures of the overview, which the page and `beam-agent stats` share."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Text, cast, func, literal_column, select

from .queries import SPENDING, c, fresh, within
from .selection import STATUSES, Selection

PERCENTILES = (50, 95, 99)
_DETACHMENTS = 20


@dataclass
class Tally:
    """A group of runs. Each counts its own tokens and cost, so a child run's count once."""

    statuses: Counter[str] = field(default_factory=Counter)
    spending: Counter[str] = field(default_factory=Counter)
    durations: list[int] = field(default_factory=list)
    overheads: list[int] = field(default_factory=list)

    def absorb(self, other: "Tally") -> None:
        self.statuses.update(other.statuses)
        self.spending.update(other.spending)
        self.durations += other.durations
        self.overheads += other.overheads

    def summary(self) -> dict[str, Any]:
        cost = self.spending.get("cost_nano_usd")
        return {
            "runs": self.statuses.total(),
            **{status: self.statuses[status] for status in STATUSES},
            "duration_ms": _percentiles(self.durations),
            "overhead_ms": _percentiles(self.overheads),
            "input_tokens": self.spending.get("input_tokens"),
            "output_tokens": self.spending.get("output_tokens"),
            "cost_usd": None if cost is None else cost / 1e9,
        }


def overview(connection: Connection, selection: Selection) -> dict[str, Any]:
    """Return plain JSON values. `None` is unknown, which is not zero."""
    width = selection.slot_us
    first, last = selection.since_us // width, selection.now_us // width
    everything, failures = Tally(), Counter[str]()
    by_agent: dict[str, Tally] = defaultdict(Tally)
    by_slot = {slot: Tally() for slot in range(first, last + 1)}
    for group in _groups(connection, selection):
        status = "lost" if group.status == "running" and not group.fresh else group.status
        if status == "failed":
            failures[group.error] += group.runs
        # Sorted here and at each level above, so that every later sort only has to merge.
        tally = Tally(
            Counter({status: group.runs}),
            Counter({name: int(n) for name in SPENDING if (n := getattr(group, name)) is not None}),
            *(sorted(json.loads(f"[{text or ''}]")) for text in group[-2:]),
        )
        by_agent[group.agent].absorb(tally)
        by_slot[min(group.slot, last)].absorb(tally)
    agents = {}
    for name in sorted(by_agent, key=lambda name: (-by_agent[name].statuses.total(), name)):
        agents[name] = by_agent[name].summary()
        everything.absorb(by_agent[name])
    return {
        "version": 1,
        "range": selection.range,
        "agent": selection.agent or None,
        **everything.summary(),
        "failures": dict(failures.most_common()),
        "rejections": _rejections(connection, selection),
        **_recording_troubles(connection, selection),
        "agents": agents,
        "series": [
            {"time_ms": slot * width // 1000, **tally.summary()} for slot, tally in by_slot.items()
        ],
    }


def _groups(connection: Connection, selection: Selection) -> Any:
    slot = c.started_us.op("/")(literal_column(str(selection.slot_us))).label("slot")
    keys = slot, c.agent, c.status, c.error, ((c.status == "running") & fresh).label("fresh")
    # Exact percentiles need every value, and one string crosses the driver far faster than rows.
    samples = (
        func.aggregate_strings(cast(c[n], Text), ",") for n in ("duration_us", "overhead_us")
    )
    sums = (func.sum(c[name]).label(name) for name in SPENDING)
    query = select(*keys, func.count().label("runs"), *sums, *samples)
    positions: Any = (literal_column(str(n + 1)) for n in range(len(keys)))
    return connection.execute(query.where(*within(selection, "run")).group_by(*positions))


def _percentiles(microseconds: list[int]) -> dict[str, float | None]:
    """By nearest rank, so each is the figure of a real run."""
    microseconds.sort()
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
