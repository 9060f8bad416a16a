"""The tree of open spans, which is also what lets a caller walk away from work.

Work can do nothing observable without opening or closing a span, and both raise `Abandoned` once
someone has given up on it. So limits hold even against code that swallows its cancellation.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from time import monotonic_ns, time_ns
from typing import Any, TypeVar

from ..events import Event, SpanEvents
from ..telemetry import kind_of, listening, unique_id
from .ledger import Ledger

_T = TypeVar("_T")
Fields = dict[str, Any]
Report = Callable[[_T], tuple[Fields, Fields]]
"""Turns a result into an event's measurements and metadata. Only called if someone listens."""

_WIND_DOWN_SECONDS = 0.01

current: "ContextVar[Span | None]" = ContextVar("beam_agent.span", default=None)


class Abandoned(asyncio.CancelledError):
    """Nobody waits for this work any longer."""


class Expired(Exception):
    """Guarded work ran past its time, and was abandoned."""


class Span:
    """Emits a start event when made, and exactly one terminal event.

    It is `live` while the work inside may go on, and `abandoned` once ended from outside.
    """

    __slots__ = (
        "_children",
        "_context",
        "_events",
        "_id",
        "_labels",
        "_siblings",
        "_task",
        "_waiter",
        "abandoned",
        "before_end",
        "ledger",
        "live",
        "started",
    )

    def __init__(
        self, events: SpanEvents, parent: "Span | None", ledger: Ledger, labels: Fields
    ) -> None:
        if parent is not None and not parent.live:
            raise Abandoned
        self.ledger = ledger
        self.live: bool = True
        self.abandoned = False
        self.before_end: Callable[[], None] | None = None
        self._events = events
        self._labels = labels
        self._id = ""
        self._children: dict[Span, bool] = {}
        self._siblings: dict[Span, bool] = {} if parent is None else parent._children
        self._context: Context | None = None
        self._task: asyncio.Task[None] | None = None
        self._waiter: asyncio.Future[Any] | None = None
        self.started = monotonic_ns()
        if listening(events.start.name):
            stamps = {"system_time": time_ns(), "monotonic_time": self.started}
            events.start.emit(stamps, self._identify({}))
        self._siblings[self] = True
        if parent is not None and not parent.live:  # Abandoned meanwhile, from another thread.
            self.abandon()
            raise Abandoned

    @staticmethod
    def isolated(
        events: SpanEvents, parent: "Span | None", ledger: Ledger, labels: Fields
    ) -> "Span":
        """Open a span in a copy of the caller's context, ready for `guard`."""
        context = copy_context()
        span = context.run(Span, events, parent, ledger, labels)
        context.run(current.set, span)
        span._context = context
        return span

    @staticmethod
    def enclosing() -> "Span | None":
        """Return the span that new work belongs to. Work that outlived its span has none."""
        span = current.get()
        if span is not None and not span.live:
            raise Abandoned
        return span if span is not None and span in span._siblings else None

    async def guard(self, work: Callable[[], Awaitable[_T]], seconds: float | None) -> _T:
        """Await `work()` in a task of its own, and raise `Expired` if it takes too long.

        After `Expired` the span is still the caller's to `stop`. Any other exception has ended it.
        """
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[Any]
        waiter = self._waiter = loop.create_future()
        task = self._task = loop.create_task(_deliver(work, waiter), context=self._context)
        due = None if seconds is None else loop.time() + seconds
        timer = None
        try:
            await asyncio.sleep(0)  # Work that never waits is done by then, and needs no timer.
            if due is not None and not waiter.done():
                timer = loop.call_at(due, self._expire, context=self._context)
            result: _T
            result, error = await waiter
            if error is not None:
                raise error
            return result
        except BaseException as error:
            if not isinstance(error, Expired):
                self.fail(error)
            if isinstance(error, Expired | asyncio.CancelledError) and not task.done():
                try:
                    await wind_down([task])
                except asyncio.CancelledError as cancelled:
                    self.fail(cancelled)
                    raise
            raise
        finally:
            self._task = self._waiter = None
            if timer is not None:
                timer.cancel()

    def stop(self, report: Report[_T], result: _T) -> None:
        """Emit the stop event, or raise `Abandoned` if the span has been ended from outside."""
        if not self._siblings.pop(self, False):
            raise Abandoned
        if self._context is None:
            self._end(self._events.stop, report, result)
        else:
            self._context.run(self._end, self._events.stop, report, result)

    def fail(self, error: BaseException) -> None:
        """Abandon the work inside, then emit the exception event, unless the span has ended."""
        if self._context is None:
            self._fail(error)
        else:
            self._context.run(self._fail, error)

    def abandon(self) -> None:
        """End the span from outside, perhaps from another thread."""
        self.abandoned = True
        copy_context().run(self._fail, Abandoned())

    def abandon_children(self) -> None:
        for child in reversed(list(self._children)):
            child.abandon()

    def point(self, event: Event, measurements: Fields, metadata: Fields) -> None:
        """Emit an event that has no duration."""
        if listening(event.name):
            stamps = {"system_time": time_ns(), "monotonic_time": monotonic_ns(), "count": 1}
            event.emit({**stamps, **measurements}, {**self.ledger.ids(), **metadata})

    def _expire(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result((None, Expired()))
            self._interrupt()

    def _interrupt(self) -> None:
        was_live, self.live = self.live, False
        self.abandon_children()
        task, waiter = self._task, self._waiter
        if was_live and task is not None and waiter is not None:
            with suppress(RuntimeError):  # Its loop has closed.
                task.get_loop().call_soon_threadsafe(_cancel, task, waiter)

    def _fail(self, error: BaseException) -> None:
        if self._siblings.pop(self, False):
            self._interrupt()
            self._end(self._events.exception, _report_escape, error)

    def _end(self, event: Event, report: Report[_T], result: _T) -> None:
        if self.before_end is not None:
            self.before_end()
        self._context = self.before_end = None  # Both lead back here; spare the cycle collector.
        if listening(event.name):
            measurements, metadata = report(result)
            now = measurements["monotonic_time"] = monotonic_ns()
            measurements["duration"] = now - self.started
            event.emit(measurements, self._identify(metadata))

    def _identify(self, metadata: Fields) -> Fields:
        self._id = self._id or unique_id()
        return {**self.ledger.ids(), "telemetry_span_context": self._id, **self._labels, **metadata}


def _report_escape(error: BaseException) -> tuple[Fields, Fields]:
    return {}, {"error_type": "exception", "kind": kind_of(error)}


async def _deliver(work: Callable[[], Awaitable[Any]], waiter: asyncio.Future[Any]) -> None:
    # As a value, so that SystemExit can't stop the loop and a late error is never logged.
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = (None, None) if waiter.done() else (await work(), None)
    except BaseException as error:
        outcome = None, error
    if not waiter.done():
        waiter.set_result(outcome)


def _cancel(task: asyncio.Task[None], waiter: asyncio.Future[Any]) -> None:
    task.cancel()
    waiter.cancel()


async def wind_down(tasks: list[asyncio.Task[None]]) -> None:
    """Give cancelled tasks a moment to run their `finally` blocks, and then forget them."""
    for task in tasks:
        # asyncio logs the collection of a stubborn task, and has no public way to turn that off.
        task._log_destroy_pending = False  # type: ignore[attr-defined]
    if tasks:
        await asyncio.wait(tasks, timeout=_WIND_DOWN_SECONDS)
