"""The threads that do a database's work for event loops.

A stock executor won't do: it refuses work once the main thread ends, while other threads still run.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any, TypeVar

_T = TypeVar("_T")
_IDLE_SECONDS = 60.0


class Threads:
    """Starts jobs in order, in up to `limit` threads."""

    def __init__(self, limit: int) -> None:
        self.writes: set[Future[Any]] = set()
        """Each stays until its callbacks have run, since they may submit another."""
        self._limit = limit
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._lock = Lock()
        self._threads = self._jobs = 0

    def submit(self, work: Callable[[], _T], writes: bool) -> Future[_T]:
        with self._lock:
            if self._threads <= self._jobs and self._threads < self._limit:
                self._add_thread()
            self._jobs += 1
        job: Future[_T] = Future()
        if writes:
            self.writes.add(job)
        self._queue.put((job, work))
        return job

    def _add_thread(self) -> None:
        try:
            Thread(target=self._serve, name="beam-agent-store", daemon=True).start()
            self._threads += 1
        except RuntimeError:
            if not self._threads:  # Otherwise the job only waits longer.
                raise

    def _serve(self) -> None:
        while True:
            try:
                self._perform(*self._queue.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._threads > self._jobs:
                        self._threads -= 1
                        return

    def _perform(self, job: Future[_T], work: Callable[[], _T]) -> None:
        try:
            if job.set_running_or_notify_cancel():
                job.set_result(work())
        except BaseException as error:
            job.set_exception(error)
        self.writes.discard(job)
        with self._lock:
            self._jobs -= 1


class Lane:
    """The threads, and the share of the connections, for one kind of work."""

    def __init__(self, connections: int) -> None:
        self.threads = Threads(connections)
        self.slots: SimpleQueue[None] = SimpleQueue()  # A token for each free connection.
        self._connections = self._paused = connections
        self.unpause()

    def pause(self, timeout_s: float) -> None:
        with suppress(Empty):
            for _ in range(self._connections):
                self.slots.get(timeout=timeout_s)
                self._paused += 1

    def unpause(self) -> None:
        while self._paused:
            self._paused -= 1
            self.slots.put(None)
