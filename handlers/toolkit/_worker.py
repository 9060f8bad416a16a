"""Takes slow work off the emitter's path: a bounded queue, and a thread that drains it."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import Any, Generic, TypeVar

from beam_agent._runtime import notices
from beam_agent._runtime.bridge import outlasts_exit
from beam_agent._runtime.drains import on_drain
from beam_agent._runtime.exits import at_exit
from beam_agent._runtime.forks import after_fork
from beam_agent._text import describe

FLUSH_SECONDS = 5.0
"""How long a detach, or the process's exit, waits for a sink."""

_CLOSING_DELAY_S = 0.25
_FLUSHING_DELAY_S = 1.0
_OUTAGE_DELAY_S = 30.0
_LONGEST_OUTAGE_S = 3600.0
_T = TypeVar("_T")
_log = notices.divert("beam_agent.handlers")  # A `FaultLog` writes to it too.
_open: "set[Worker[Any]]" = set()


class Undeliverable(Exception):
    """Raised by a sink when another try would fail in the same way."""


class Worker(Generic[_T]):
    """Calls `sink(batch)` in a thread of its own, with the items in the order they were put.

    A batch waits up to `linger_s` to fill. If the sink raises, it gets the same batch again after
    each of `retry_delays_s`. Errors for which `is_outage` is true don't use up those tries, and
    are waited out for an hour. `dropped` counts what found the queue full, ran out of tries, or was
    still waiting when `close` gave up. Pass `close` to the bus as `on_detach`.
    """

    def __init__(
        self,
        name: str,
        sink: Callable[[list[_T]], object],
        *,
        capacity: int = 10_000,
        batch_size: int = 500,
        linger_s: float = 0.0,
        retry_delays_s: Sequence[float] = (0.1, 0.5, 2.0),
        is_outage: Callable[[BaseException], bool] = lambda _: False,
    ) -> None:
        self.name = name
        self._sink = sink
        self._capacity = capacity
        self._batch_size = batch_size
        self._linger_s = linger_s
        self._retry_delays_s, self._is_outage = retry_delays_s, is_outage
        self._closed = False
        self._start()  # Not on the first item: an exiting interpreter starts no threads.
        _open.add(self)

    def _start(self) -> None:
        self.dropped = self._accepted = self._settled = self._flush_until = 0
        self._dropped_before_overflow: int | None = None
        self._failing = self._given_up = self._hurried = False
        self._queue: deque[_T] = deque()
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        name = f"beam-agent-{self.name}"
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()
        notices.start()  # For the warning of a `close` at exit.

    @property
    def backlog(self) -> int:
        """Count the items that wait for the sink."""
        return len(self._queue)

    def put(self, item: _T) -> bool:
        """Queue an item without waiting. Return False if it was dropped."""
        with self._lock:
            waiting = len(self._queue)
            if waiting < self._capacity and not self._closed:
                self._queue.append(item)
                self._accepted += 1
                if waiting in (0, self._batch_size - 1):  # A batch has just begun, or filled.
                    self._changed.notify_all()
                return True
            if warn := self._dropped_before_overflow is None and not self._closed:
                self._dropped_before_overflow = self.dropped
            self.dropped += 1
        if warn:
            _log.warning("The %s queue is full, so new items are being dropped", self.name)
        return False

    def flush(self, timeout_s: float = FLUSH_SECONDS) -> bool:
        """Wait until all that was put so far is delivered or dropped. Return False on timeout."""
        with self._lock:
            goal = self._flush_until = self._accepted
            self._hurried = True
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._settled >= goal, timeout_s)

    def close(self, timeout_s: float = FLUSH_SECONDS) -> bool:
        """Take no more items, flush, and drop what is left. Return False if anything was."""
        self._stop_taking()
        if threading.current_thread() is self._thread:  # From the sink: the rest drains after it.
            return False
        if self not in _open:
            return self.flush(0)
        flushed = self.flush(timeout_s)
        _open.discard(self)
        with self._lock:
            self.dropped += self._accepted - self._settled  # With the batch that the sink has.
            self._settled, self._given_up = self._accepted, True
            self._queue.clear()
        if not flushed or self.dropped:
            state = "drained" if flushed else "still busy"
            _log.warning("The %s queue closed %s, with %d dropped", self.name, state, self.dropped)
        return flushed

    def _stop_taking(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def _serve(self) -> None:
        outlasts_exit.set(True)
        while batch := self._take():
            size = len(batch)
            delivered = self._deliver(batch)
            with self._lock:
                if self._given_up:
                    return
                self.dropped += 0 if delivered else size
                self._settled += size
                self._changed.notify_all()
            self._report_overflow()

    def _report_overflow(self) -> None:
        """Say what an overflow cost once it is over, so that the next is warned of too."""
        if (before := self._dropped_before_overflow) is not None and not self._queue:
            self._dropped_before_overflow, lost = None, self.dropped - before
            _log.warning("The %s queue has caught up, after dropping %d", self.name, lost)

    def _take(self) -> list[_T]:
        with self._lock:
            self._changed.wait_for(lambda: self._queue or self._closed)
            self._changed.wait_for(self._due, self._linger_s)
            return [self._queue.popleft() for _ in range(min(len(self._queue), self._batch_size))]

    def _due(self) -> bool:
        flushing = self._closed or self._flush_until > self._settled
        return flushing or len(self._queue) >= self._batch_size

    def _deliver(self, batch: list[_T]) -> bool:
        tries_left, latest = len(self._retry_delays_s) + 1, monotonic() + _LONGEST_OUTAGE_S
        delays = iter(self._retry_delays_s)
        while True:
            self._hurried = outage = False
            try:
                self._sink(batch)
            except BaseException as error:
                if not self._failing:  # Once for each outage.
                    _log.warning("The %s sink failed: %s", self.name, describe(error))
                self._failing = True
                with suppress(Exception):  # A faulty test mustn't end the thread.
                    outage = bool(self._is_outage(error))
                tries_left -= not outage
                hopeless = self._given_up or isinstance(error, Undeliverable)
                if not tries_left or hopeless or (outage and monotonic() > latest):
                    return False
            else:
                self._failing = False
                return True
            self._pause(next(delays, _OUTAGE_DELAY_S), outage)

    def _pause(self, delay_s: float, outage: bool) -> None:
        """Closing cuts a delay short, and so does a flush during an outage, which may be over.

        Neither cuts it to nothing, or a blip would use up every try.
        """
        began = monotonic()
        sleep(min(delay_s, _CLOSING_DELAY_S))
        with self._lock:
            self._changed.wait_for(
                lambda: self._closed or (outage and self._hurried), began + delay_s - monotonic()
            )
            least_s = min(delay_s, _FLUSHING_DELAY_S)
            self._changed.wait_for(lambda: self._closed, began + least_s - monotonic())


def dropped_items() -> int:
    """Count the items that the open workers have dropped."""
    return sum(worker.dropped for worker in list(_open))


def close_together(workers: Iterable[Worker[Any]]) -> None:
    """Close several workers within one time limit."""
    deadline = monotonic() + FLUSH_SECONDS
    closing = list(workers)
    for worker in closing:  # All are told first, so that one that hangs costs the others nothing.
        worker._stop_taking()
    for worker in closing:
        worker.close(max(0.0, deadline - monotonic()))


@on_drain
def _all_delivered() -> bool:
    flushed = [worker.flush(0) for worker in list(_open)]  # Each is told to stop lingering.
    return all(flushed) and notices.flush(0)


at_exit(lambda: close_together(_open))


@after_fork
def _forget_the_parents_work() -> None:
    for worker in _open:
        worker._start()
