"""When another process's lease may be taken over.

A live holder's lease expires too, while the store is locked or down. So one that has just expired
is taken only after a grace: a time in which it went unrenewed, though the store was working.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from time import monotonic

_GRACE_SHARE = 0.3
_LOOKS_PER_GRACE = 4
_NO_GRACE_AFTER_MS = 60_000


def may_take_over(holder: str | None, held_until_ms: int, now_ms: int, lease_ms: int) -> bool:
    """Call it at each look at the lease, since the looks measure the grace."""
    if now_ms - held_until_ms > _NO_GRACE_AFTER_MS:
        return True
    if held_until_ms - now_ms > lease_ms / 2:
        return False
    watch, grace_s = _watch_of(holder, held_until_ms), _GRACE_SHARE * lease_ms / 1000
    # A long gap between looks counts for little, since the holder may have been kept out too.
    watch.unrenewed_s += min(monotonic() - watch.looked, grace_s / _LOOKS_PER_GRACE)
    watch.looked = monotonic()
    return held_until_ms < now_ms and watch.unrenewed_s >= grace_s


@dataclass(slots=True)
class _Watch:
    unrenewed_s: float = 0.0
    looked: float = field(default_factory=monotonic)


@lru_cache(maxsize=4096)
def _watch_of(holder: str | None, held_until_ms: int) -> _Watch:
    """Callers share it, since each may give up before the grace is over."""
    return _Watch()
