"""The threads that do a database's work for event loops.

A stock executor won't do: it refuses work once the main thread ends, though others carry on.
"""

import atexit
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any, TypeVar

from .._runtime.forks import after_fork

_T = TypeVar("_T")
_IDLE_SECONDS = 60.0
_unfinished: set[Future[Any]] = set()
after_fork(_unfinished.clear)
atexit.register(lambda: wait(list(_unfinished)))


class Threads:
    """Starts jobs in order, in up to `limit` threads. The process's exit waits for them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        self._lock = Lock()
        self._threads = self._jobs = 0

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        with self._lock:
            if self._threads <= self._jobs and self._threads < self._limit:
                Thread(target=self._serve, name="beam-agent-store", daemon=True).start()
                self._threads += 1
            self._jobs += 1
        job: Future[_T] = Future()
        _unfinished.add(job)
        job.add_done_callback(_unfinished.discard)
        self._queue.put((job, work))
        return job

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
        with self._lock:
            self._jobs -= 1
