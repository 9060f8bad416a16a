"""The spans that are open, and which of them is current.

A span may end in another task or thread than it began in, where OpenTelemetry's own `detach`
would fail. So nothing here keeps a token: the earlier context is attached again instead.
"""

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from opentelemetry import context
from opentelemetry.context import Context
from opentelemetry.trace import (
    INVALID_SPAN,
    Span,
    SpanKind,
    Status,
    StatusCode,
    Tracer,
    set_span_in_context,
)

from ._conventions import ERROR_TYPE

_MAX_OPEN = 100_000


class OpenSpan(Context):
    """The context inside one of our spans, with the `outer` one to return to when it ends."""

    __slots__ = ("outer", "process", "span")
    span: Span
    outer: Context
    process: int


_EMPTY = Context()
_FAILED = Status(StatusCode.ERROR)


class OpenSpans:
    """`is_ours(event)` is false for a span that another handler makes on the same provider."""

    def __init__(self, is_ours: Callable[[str | None], bool]) -> None:
        self._is_ours = is_ours
        self._open: dict[Hashable, OpenSpan] = {}
        self.get = self._open.get

    def start(
        self,
        key: Hashable,
        tracer: Tracer,
        name: str,
        attributes: Mapping[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
        values: Mapping[str, object] = _EMPTY,
        event: str | None = None,
    ) -> None:
        """Start a span under the current one, and make it current, with `values` in its context.

        `event` is the start event of an application's own span.
        """
        if len(self._open) >= _MAX_OPEN:  # Someone emits starts that never end.
            self.end(next(iter(self._open)), error="abandoned")
        outer = context.get_current()
        span: Span = INVALID_SPAN  # It ignores every call, and the other handler's stays current.
        inner = outer
        if self._is_ours(event):
            span = tracer.start_span(name, outer, kind, attributes)
            inner = set_span_in_context(span, outer)
        opened = self._open[key] = OpenSpan(inner, **values)
        opened.span, opened.outer, opened.process = span, outer, os.getpid()
        context.attach(opened)

    def end(
        self, key: Hashable, attributes: Mapping[str, Any] | None = None, error: str | None = None
    ) -> None:
        """End a span, unless it began before the handler was attached."""
        opened = self._open.pop(key, None)
        if opened is None:
            return
        current = context.get_current()
        if current is opened:
            context.attach(opened.outer)
        elif isinstance(current, OpenSpan) and current.outer is opened:  # Ended out of order.
            current.outer = opened.outer
        opened.outer = _EMPTY  # A task that outlives the span mustn't keep its ancestors alive.
        if error:
            attributes = {**(attributes or {}), ERROR_TYPE: error}
            opened.span.set_status(_FAILED)
        if attributes:
            opened.span.set_attributes(attributes)
        opened.span.end()

    def end_all(self) -> None:
        for key, opened in reversed(list(self._open.items())):
            if opened.process == os.getpid():  # After a fork, the rest are the parent's to end.
                self.end(key)
