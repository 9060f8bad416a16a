"""When another process's lease may be taken over.

A live holder's lease expires too, while the store is locked, down or out of connections. So one
that has just expired is taken only after a grace: a time in which it went unrenewed, though the
store was working.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from time import monotonic
from typing import Any

from sqlalchemy import Connection

_GRACE_SHARE = 0.3
_LOOKS_PER_GRACE = 4
_NO_GRACE_AFTER_MS = 60_000


def may_take_over(connection: Connection, row: Any, lease_ms: int) -> bool:
    """Call it at each look at the lease, since the looks measure the grace.

    `row` has the lease's `holder` and `held_until_ms`, and the database's `now_ms`.
    """
    left_ms: int = row.held_until_ms - row.now_ms
    if left_ms < -_NO_GRACE_AFTER_MS:
        return True
    if left_ms > lease_ms / 2:
        return False
    watch, grace_s = _watch_of(row.holder, row.held_until_ms), _GRACE_SHARE * lease_ms / 1000
    if _server_has_room(connection):
        # A long gap between looks counts for little, since the holder may have been kept out too.
        watch.unrenewed_s += min(monotonic() - watch.looked, grace_s / _LOOKS_PER_GRACE)
    watch.looked = monotonic()
    return left_ms < 0 and watch.unrenewed_s >= grace_s


def _server_has_room(connection: Connection) -> bool:
    """Try a new connection. If this process can't get one, the holder may have none either."""
    driver: Any = connection.connection.dbapi_connection
    return connection.dialect.name == "sqlite" or driver.server.has_room(driver.options)


@dataclass(slots=True)
class _Watch:
    unrenewed_s: float = 0.0
    looked: float = field(default_factory=monotonic)


@lru_cache(maxsize=4096)
def _watch_of(holder: str | None, held_until_ms: int) -> _Watch:
    """Callers share it, since each may give up before the grace is over."""
    return _Watch()
