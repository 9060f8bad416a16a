"""One structlog record for each event."""

import sys
from collections.abc import Iterable
from typing import Any

import structlog

from beam_agent import telemetry

_CLOCKS = ("system_time", "monotonic_time")
_DURATIONS = frozenset({"duration", "delay", "model_time", "tool_time", "time_to_first_token"})


def attach(
    logger: Any = None, events: str | Iterable[str] = "beam_agent.*"
) -> telemetry.Attachment:
    """Log the matching events, and other handlers' failures, under the event's name.

    Without a `logger`, records follow the application's structlog configuration and bound context.
    """
    patterns = [events] if isinstance(events, str) else list(events)
    log = structlog.get_logger("beam_agent") if logger is None else logger

    def write(event: str, measurements: dict[str, Any], metadata: dict[str, Any]) -> None:
        getattr(log, level_of(event, metadata))(event, **flatten(measurements, metadata))

    id = f"beam_agent.logs-{telemetry.unique_id()}"
    return telemetry.attach_many(id, [*patterns, telemetry.HANDLER_FAILURE], write)


def attach_to_stderr(format: str = "text") -> telemetry.Attachment:
    """Log `text` or `json` lines to standard error, whatever structlog's configuration is."""
    if format not in ("text", "json"):
        raise ValueError(f"a log format is text or json, not {format!r}")
    console = structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False)
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer() if format == "json" else console,
    ]
    return attach(structlog.wrap_logger(structlog.WriteLogger(sys.stderr), processors))


def level_of(event: str, metadata: dict[str, Any]) -> str:
    """A failed run or a crash is an error. What a run may yet survive is a warning."""
    if event.endswith(".start"):
        return "debug"
    if event.endswith(".exception"):
        return "warning" if metadata.get("kind") == "exit" else "error"
    if metadata.get("outcome") == "error":
        survivable = event in ("beam_agent.model.stop", "beam_agent.tool.stop")
        return "warning" if survivable else "error"
    if event == telemetry.HANDLER_FAILURE:
        return "error"
    troubled = "error_type" in metadata or metadata.get("state") == "open"
    return "warning" if troubled or event == "beam_agent.guardrail.rejected" else "info"


def flatten(measurements: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """Return one flat record, with durations in milliseconds and without the raw clocks."""
    fields = {}
    for name, value in (*metadata.items(), *measurements.items()):
        if name in _DURATIONS and isinstance(value, int):
            fields[f"{name}_ms"] = round(value / 1e6, 3)
        elif name not in _CLOCKS:
            # structlog has its own use for `event`, and `self` can't be passed by keyword.
            fields[f"{name}_" if name in ("event", "self") else str(name)] = value
    return fields
