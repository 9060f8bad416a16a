"""The overview as tables of text."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from .formats import count, duration, money

_COUNTS = ("runs", "failed", "input_tokens", "output_tokens")


def print_overview(figures: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)

    def show(subject: str, headings: list[str], rows: Sequence[Sequence[str]]) -> None:
        numbers = (Column(heading, justify="right", overflow="fold") for heading in headings)
        names = Column(subject, overflow="fold")
        table = Table(names, *numbers, box=box.SIMPLE_HEAD, show_edge=False)
        for row in rows:
            table.add_row(*row)
        if rows:
            console.print("", table)

    console.print(
        f"{count(figures['runs'])} runs in the last {figures['range']}: "
        f"{count(figures['failed'])} failed, {count(figures['running'])} in flight."
    )
    agents = list(figures["agents"].items())
    if len(agents) > 1:
        agents.append(("all", figures))
    rows = [(name, *(count(a[key]) for key in _COUNTS), money(a["cost_usd"])) for name, a in agents]
    show("Agent", ["Runs", "Failed", "Tokens in", "Tokens out", "Cost"], rows)
    for subject, key in ("Duration", "duration_ms"), ("Overhead", "overhead_ms"):
        rows = [(name, *map(duration, each[key].values())) for name, each in agents]
        show(subject, ["p50", "p95", "p99"], rows)
    show("Failure", ["Runs"], [(name, count(n)) for name, n in figures["failures"].items()])
    rows = [(name, count(n)) for name, n in figures["rejections"].items()]
    show("Guardrail", ["Rejections"], rows)
    detached = figures["detached_handlers"]
    rows = [(each["handler"], each["exception_type"], count(each["count"])) for each in detached]
    show("Detached handler", ["Raised", "Times"], rows)
    if dropped := figures["dropped_events"]:
        console.print(f"\n{count(dropped)} events were dropped, so these figures fall short.")
