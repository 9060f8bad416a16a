"""Renewing the process's leases from one thread, so that a blocked event loop loses no turn."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from threading import Lock, Thread
from time import monotonic, sleep

from .._runtime.forks import after_fork
from ..storage import Store, sessions

_TICK_SECONDS = 0.1


class _Renewal:
    def __init__(self, store: Store, lease: sessions.Lease, longest_s: float) -> None:
        self._store = store
        self._lease = lease
        self._loop = asyncio.get_running_loop()
        self._renewed = monotonic()
        self._until = self._renewed + longest_s
        self._job: Future[None] | None = None

    def tend(self, now: float) -> None:
        due = self._renewed + self._lease.seconds / 4 <= now < self._until
        if due and not self._loop.is_closed() and (self._job is None or self._job.done()):
            self._renewed = now
            with suppress(RuntimeError):  # No thread could start; the other leases still need us.
                self._job = self._store.write_soon(self._lease.renew, durable=False)


_renewals: set[_Renewal] = set()
_lock = Lock()
_running = False


@contextmanager
def renewing(store: Store, lease: sessions.Lease, longest_s: float) -> Iterator[None]:
    """Keep `lease` during the block, but a process that hangs lets go after `longest_s`."""
    global _running
    _renewals.add(renewal := _Renewal(store, lease, longest_s))
    try:
        with _lock:
            if not _running:
                Thread(target=_serve, name="beam-agent-leases", daemon=True).start()
                _running = True
        yield
    finally:
        _renewals.discard(renewal)


def _serve() -> None:
    global _running
    while True:
        sleep(_TICK_SECONDS)
        with _lock:
            if not _renewals:
                _running = False
                return
        for renewal in list(_renewals):
            renewal.tend(monotonic())


@after_fork
def _leave_them_to_the_parent() -> None:
    global _lock, _running
    _renewals.clear()
    _lock, _running = Lock(), False
