"""What each page's template is given, from one snapshot of the history."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from sqlalchemy import Connection

from . import formats, queries, waterfall
from .charts import charts
from .overview import overview
from .selection import RANGES, STATUSES, Selection

_templates = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(RANGES=RANGES, STATUSES=STATUSES)
for name in ("count", "duration", "microseconds", "money", "nano_usd", "percent", "moment"):
    _templates.filters[name] = getattr(formats, name)


def render(template: str, **values: Any) -> str:
    return _templates.get_template(f"{template}.html").render(page=template, **values)


def overview_page(connection: Connection, selection: Selection) -> dict[str, Any]:
    figures = overview(connection, selection)
    only_pipelines = not figures["runs"] and queries.has_pipelines(connection, selection)
    return {"figures": figures, "charts": charts(figures["series"]), "pipelines": only_pipelines}


def runs_page(connection: Connection, selection: Selection) -> dict[str, Any]:
    found = queries.runs(connection, selection)
    shown, older = found[: queries.PAGE], None
    if len(found) > len(shown):
        older = "{started_us}:{run_id}".format_map(shown[-1])
    return {"runs": shown, "older": older}


def steps_page(connection: Connection, selection: Selection) -> dict[str, Any]:
    kinds = "model", "tool", "stage"
    return {"totals": {kind: queries.totals_by_name(connection, selection, kind) for kind in kinds}}


def run_page(connection: Connection, selection: Selection, id: str) -> dict[str, Any] | None:
    rows = queries.family(connection, id) if id.isprintable() else []
    run = next((row for row in rows if (row["run_id"], row["id"]) == (id, "")), None)
    if run is None:
        return None
    bars, whole_us = waterfall.lay_out(rows[: queries.MAX_ROWS], run, selection.now_us)
    return {"run": run, "bars": bars, "whole_us": whole_us, "cut": len(rows) > queries.MAX_ROWS}
