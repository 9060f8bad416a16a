"""The overview as tables of text."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from .formats import count, duration, money


def print_overview(figures: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(
        f"{count(figures['runs'])} runs in the last {figures['range']}: "
        f"{count(figures['failed'])} failed, {count(figures['running'])} in flight."
    )
    groups = list(figures["agents"].items())
    if len(groups) > 1:
        groups.append(("all", figures))
    tables: dict[Any, list[Any]] = {
        ("Agent", "Runs", "Failed", "Tokens in", "Tokens out", "Cost"): [
            (name, *(count(each[key]) for key in _COUNTS), money(each["cost_usd"]))
            for name, each in groups
        ],
        **{
            (title, "p50", "p95", "p99"): [
                (name, *map(duration, each[key].values())) for name, each in groups
            ]
            for title, key in (("Duration", "duration_ms"), ("Overhead", "overhead_ms"))
        },
        ("Failure", "Runs"): [(name, count(n)) for name, n in figures["failures"].items()],
        ("Guardrail", "Rejections"): [
            (name, count(n)) for name, n in figures["rejections"].items()
        ],
        ("Detached handler", "Raised", "Times"): [
            (each["handler"], each["exception_type"], count(each["count"]))
            for each in figures["detached_handlers"]
        ],
    }
    for headings, rows in tables.items():
        if rows:
            console.print("", _table(headings, rows))
    if dropped := figures["dropped_events"]:
        console.print(f"\n{count(dropped)} events were dropped, so these figures fall short.")


_COUNTS = ("runs", "failed", "input_tokens", "output_tokens")


def _table(headings: tuple[str, ...], rows: Iterable[Iterable[str]]) -> Table:
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    for index, column in enumerate(table.columns):
        column.justify, column.overflow = "right" if index else "left", "fold"
    for row in rows:
        table.add_row(*row)
    return table
