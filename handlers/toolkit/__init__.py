"""What our handlers are built from, for yours to use too. See docs/telemetry.md."""

from beam_agent._checks import UsageError, check_count, check_label, check_number, needs_extra
from beam_agent._runtime.bridge import run_sync
from beam_agent._runtime.drains import on_drain
from beam_agent._runtime.exits import at_exit, not_at_exit
from beam_agent._runtime.faults import FaultLog
from beam_agent._runtime.notices import divert
from beam_agent._runtime.output import Pipe, between_forks
from beam_agent._runtime.threads import abandoned_threads, is_async
from beam_agent._runtime.tickers import Ticker
from beam_agent._secrets import redact
from beam_agent._text import one_line

from ._logging import split_logger
from ._selection import MISSING, OVERFLOW, Fields, Keep, check_fields, compile_keep, label
from ._worker import FLUSH_SECONDS, Undeliverable, Worker, close_together, dropped_items

__all__ = [
    "FLUSH_SECONDS",
    "MISSING",
    "OVERFLOW",
    "FaultLog",
    "Fields",
    "Keep",
    "Pipe",
    "Ticker",
    "Undeliverable",
    "UsageError",
    "Worker",
    "abandoned_threads",
    "at_exit",
    "between_forks",
    "check_count",
    "check_fields",
    "check_label",
    "check_number",
    "close_together",
    "compile_keep",
    "divert",
    "dropped_items",
    "is_async",
    "label",
    "needs_extra",
    "not_at_exit",
    "on_drain",
    "one_line",
    "redact",
    "run_sync",
    "split_logger",
]
