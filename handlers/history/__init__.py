"""Records the runtime's events in a store, for `beam-agent dashboard` and `beam-agent stats`."""

import os
from contextlib import AbstractContextManager, suppress
from functools import partial
from time import monotonic, time_ns
from typing import Any

from beam_agent import events, telemetry
from beam_agent.storage import Store, StoreError, StoreLike, history

from ..toolkit import FLUSH_SECONDS, Ticker, Worker, at_exit, check_count, check_number, not_at_exit
from ._rows import RECORDED, Seen, process_row, to_levels, to_rows

_USAGE = {events.USAGE_RECORDED.name, events.STAGE_USAGE.name}
_RUN_ENDINGS = {events.RUN.stop.name, events.RUN.exception.name}
_AFTER_USAGE = _RUN_ENDINGS | {events.STAGE.stop.name, events.STAGE.exception.name}
_BEGINNINGS = {events.RUN.start.name, events.PIPELINE.start.name}
_ENDINGS = _RUN_ENDINGS | {events.PIPELINE.stop.name, events.PIPELINE.exception.name}


def attach(
    store: StoreLike = "history.db",
    *,
    keep_days: float | None = None,
    keep_runs: int | None = None,
    buffer: int = 50_000,
) -> "Recorder":
    """Record runs in `store`, in batches from a thread. Raise `StoreError` if it can't be opened.

    What is older than `keep_days`, or than the newest `keep_runs`, is deleted. The store remembers
    both for every process, and starts with 14 and 100,000. At most `buffer` events wait to be
    written, and any more are dropped.
    """
    if keep_days is not None:
        check_number("keep_days", keep_days)
    if keep_runs is not None:
        check_count("keep_runs", keep_runs, minimum=1)
    check_count("buffer", buffer, minimum=1)
    store = Store(store)
    store.write_sync(partial(history.keep, keep_days, keep_runs))
    return Recorder(store, buffer)


class Recorder(AbstractContextManager["Recorder"]):
    """The history handler's attachment."""

    def __init__(self, store: Store, buffer: int) -> None:
        self._store = store
        self._reset()
        self._prune()
        self._worker: Worker[Seen] = Worker(
            "history",
            self._write,
            capacity=buffer,
            batch_size=300,  # In a busy process, a row can hold SQLite's one write lock for 10 ms.
            linger_s=0.2,
            retry_delays_s=(0.1, 0.5, 2, 5, 10, 15),
            is_outage=lambda error: isinstance(error, StoreError) and error.retryable,
        )
        self._ticker = Ticker("history", history.HEARTBEAT_SECONDS, self._heartbeat, self._reset)
        self.id = f"beam_agent.history-{telemetry.unique_id()}"
        self._attachment = telemetry.attach_many(
            self.id, [*RECORDED, *_USAGE], self._observe, on_detach=self._close
        )
        at_exit(self._close_early_if_stalled)

    @property
    def dropped(self) -> int:
        """Count the events that found the buffer full, or the store out of reach for too long."""
        return self._worker.dropped

    def flush(self, timeout_s: float = FLUSH_SECONDS) -> bool:
        """Wait until the events so far are written or dropped. Return False on timeout."""
        return self._worker.flush(timeout_s)

    def detach(self) -> bool:
        """Flush and stop. Return False if it had already gone."""
        return self._attachment.detach()

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _reset(self) -> None:
        self._in_flight: set[Any] = set()
        self._usage: dict[tuple[Any, Any], dict[str, Any]] = {}
        self._drops_noted = 0
        self._written = False

    def _observe(self, event: str, numbers: dict[str, Any], metadata: dict[str, Any]) -> None:
        if event in _USAGE:  # Kept for the row of the run or stage, whose end comes next.
            self._usage[metadata.get("run_id"), metadata.get("stage")] = numbers
            return
        if event in _AFTER_USAGE:
            numbers = self._usage.pop((metadata.get("run_id"), metadata.get("stage")), {}) | numbers
            numbers.pop("system_time", None)  # The usage event's, which would pass for a start.
        if event in _BEGINNINGS:
            self._in_flight.add(metadata.get("run_id"))
        elif event in _ENDINGS:
            self._in_flight.discard(metadata.get("run_id"))
        self._worker.put((event, numbers, metadata, time_ns()))

    def _write(self, batch: list[Seen]) -> None:
        rows, dropped = to_rows(batch), self.dropped
        if dropped > self._drops_noted:  # In the store too, where the reader will see it.
            id = f"{self.id}-{os.getpid()}-{self._drops_noted}"
            rows.append(process_row("drop", "", id, time_ns(), count=dropped - self._drops_noted))
        self._store.write_sync(partial(history.save, rows), durable=False)
        if levels := to_levels(batch):
            self._store.write_sync(partial(history.save_levels, levels), durable=False)
        self._drops_noted, self._written = dropped, True

    def _heartbeat(self) -> None:
        if in_flight := list(self._in_flight):
            self._store.write_sync(partial(history.save_heartbeat, in_flight), durable=False)
        if self._written:
            self._written = False
            self._prune()

    def _prune(self) -> None:
        while self._store.write_sync(history.forget_some, durable=False):
            pass

    def _close(self) -> None:
        not_at_exit(self._close_early_if_stalled)
        deadline = monotonic() + min(FLUSH_SECONDS, self._store.patience_s())
        self._ticker.stop()
        flushed = self._worker.close(max(0, deadline - monotonic()))
        with suppress(StoreError, TimeoutError, RuntimeError):  # The next attach prunes too.
            more = flushed and self._written and not self.dropped
            while more:
                pruning = self._store.write_soon(history.forget_some, durable=False)
                more = pruning.result(deadline - monotonic())

    def _close_early_if_stalled(self) -> None:
        """At exit, wait less for a store that has stalled than the full time that workers get."""
        if (patience_s := self._store.patience_s()) < FLUSH_SECONDS:
            self._worker.close(patience_s)
