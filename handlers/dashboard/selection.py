"""Which part of the history a page shows."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import urlencode

DEFAULT_RANGE = "24h"
RANGES = ("5m", "1h", "6h", "24h", "7d", "30d")
STATUSES = ("running", "ok", "failed", "suspended", "cancelled", "lost")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_SLOTS = 60


@dataclass(frozen=True)
class Selection:
    """Raises `ValueError`, with a sentence for the user, for a value that makes no sense."""

    range: str = DEFAULT_RANGE
    agent: str = ""
    status: str = ""
    error: str = ""
    before: str = ""
    """Where a page of runs starts: the last one's `started_us:run_id` on the page before."""
    now_us: int = field(default_factory=lambda: time.time_ns() // 1000)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[1-9][0-9]{0,3}[smhd]", self.range):
            raise ValueError("range is a number and a unit, such as 90s, 15m, 6h or 7d")
        if self.status not in ("", *STATUSES):
            raise ValueError(f"status is one of {', '.join(STATUSES)}")
        if not re.fullmatch(r"([0-9]{1,18}:.+)?", self.before):
            raise ValueError("before is a position from a link to older runs")
        if not (self.agent + self.error + self.before).isprintable():
            raise ValueError("a filter can't hold control characters")

    @staticmethod
    def parse(query: Mapping[str, str]) -> "Selection":
        if unknown := set(query) - set(_PARAMETERS):
            raise ValueError(f"{min(unknown)!r} is no parameter: use {', '.join(_PARAMETERS)}")
        given: dict[str, Any] = {name: text.strip() for name, text in query.items() if text.strip()}
        return Selection(**given)

    @property
    def since_us(self) -> int:
        return self.now_us - self._length_us

    @property
    def slot_us(self) -> int:
        """The width of a chart's bar."""
        return self._length_us // _SLOTS

    @property
    def _length_us(self) -> int:
        return int(self.range[:-1]) * _UNITS[self.range[-1]] * 1_000_000

    def link(self, path: str, **changes: str) -> str:
        """Return a URL that keeps the range and the agent, unless `changes` replaces them."""
        query = {"range": self.range, "agent": self.agent, **changes}
        kept = {name: value for name, value in query.items() if value != getattr(Selection, name)}
        return f"{path}?{urlencode(kept)}" if kept else path


_PARAMETERS = [each.name for each in fields(Selection) if each.name != "now_us"]
