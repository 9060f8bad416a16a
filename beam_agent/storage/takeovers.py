"""When another process's lease may be taken over.

A live holder's lease expires too, while the store is locked or down. So one that has just expired
is taken only after a grace: a time in which it went unrenewed, though the store was working.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from time import monotonic
from typing import Any

from sqlalchemy import Connection, text
from sqlalchemy.exc import ProgrammingError

_GRACE_SHARE = 0.3
_LOOKS_PER_GRACE = 4
_NO_GRACE_AFTER_MS = 60_000
_LONGEST_LOCK_WAIT = text("""
    SELECT extract(epoch FROM clock_timestamp() - min(waiting.waitstart))
    FROM pg_locks waiting
    JOIN pg_locks used USING (pid)
    JOIN pg_database ON pg_database.oid = used.database AND datname = current_database()
    JOIN pg_class ON pg_class.oid = used.relation AND starts_with(relname, 'beam_agent_')
    WHERE NOT waiting.granted AND pg_table_is_visible(pg_class.oid)""")


class Takeovers:
    """Judges the leases that one transaction has found held."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def allows(self, row: Any, lease_ms: int) -> bool:
        """Call it at each look at the lease, since the looks measure the grace.

        `row` has the lease's `holder` and `held_until_ms`, and the database's `now_ms`.
        """
        left_ms: int = row.held_until_ms - row.now_ms
        if left_ms < -_NO_GRACE_AFTER_MS:
            return True
        if left_ms > lease_ms / 2:
            return False
        watch, grace_s = _watch_of(row.holder, row.held_until_ms), _GRACE_SHARE * lease_ms / 1000
        gap_s, step_s = monotonic() - watch.looked, grace_s / _LOOKS_PER_GRACE
        if gap_s > step_s / 2:  # Spares the server a question for each of many waiting callers.
            watch.looked = monotonic()
            # A long gap counts for little, since the holder may have been kept out too.
            watch.unrenewed_s += min(gap_s, step_s)
            if self._longest_lock_wait_s > step_s:
                watch.unrenewed_s = 0
        return left_ms < 0 and watch.unrenewed_s >= grace_s

    @cached_property
    def _longest_lock_wait_s(self) -> float:
        """On a full server, a lock on any of our tables can tie up all a holder's connections."""
        if self._connection.dialect.name == "postgresql":
            # It fails before PostgreSQL 14, and where the server's owner has hidden the view.
            with suppress(ProgrammingError), self._connection.begin_nested():
                return float(self._connection.scalar(_LONGEST_LOCK_WAIT) or 0)
        return 0


@dataclass(slots=True)
class _Watch:
    unrenewed_s: float = 0.0
    looked: float = field(default_factory=monotonic)


@lru_cache(maxsize=4096)
def _watch_of(holder: str | None, held_until_ms: int) -> _Watch:
    """Callers share it, since each may give up before the grace is over."""
    return _Watch()
