"""How long to wait for a database that has stopped serving, so that the waits don't add up.

A failed save is followed by a release, a flush and the process's exit. They share one clock: the
first waits in full, and those that follow soon after get only a brief try.
"""

from math import inf
from time import monotonic

BRIEF_S = 1.0
"""Long enough to reach a database that has come back."""

_SOON_S = 5.0


class Stalls:
    """What all of a process's connections to one database have seen. It needs no lock."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        # The rest of the timeout is for the brief tries.
        self.longest_silence_s = max(0.8 * timeout_s, 2 * BRIEF_S)
        self._silent_since = inf
        self._wrote_at = self._last_chance_until = -inf
        self._timeout = -inf, ""

    def asked(self) -> float:
        """Note that a request awaits the server's answer. Return the time."""
        now = monotonic()
        if not 0 <= now - self._silent_since <= self.longest_silence_s + _SOON_S:
            self._silent_since = now
        return now

    def answered(self) -> None:
        self._silent_since = inf

    def wrote(self) -> None:
        self._wrote_at = monotonic()

    def timed_out(self, message: str) -> None:
        self._timeout = monotonic(), message

    def deadline(self, asked: float) -> float:
        """Return when to give up on a request that has had no answer."""
        return max(min(asked, self._silent_since) + self.longest_silence_s, asked + BRIEF_S)

    def is_silent(self) -> bool:
        """Say whether the server has been silent for too long, on every connection."""
        return monotonic() >= self._silent_since + self.longest_silence_s

    def timeout_since(self, moment: float) -> str | None:
        """Return the message of a timeout after `moment`, unless other writes were succeeding."""
        when, message = self._timeout
        return message if moment < when and self._wrote_at < when - self.timeout_s / 2 else None

    def patience_s(self) -> float:
        """Return how much longer a flush or an exit should wait. It is infinite if all is well."""
        now = monotonic()
        if not self.timeout_since(now - _SOON_S):
            return max(self._silent_since + self.longest_silence_s - now, BRIEF_S)
        if now > self._last_chance_until + BRIEF_S / 2:  # Callers in a row share one chance.
            self._last_chance_until = now + BRIEF_S
        return max(self._last_chance_until - now, 0)
