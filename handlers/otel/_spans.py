"""The spans that are open, and which of them is current.

A span may end in another task or thread than it began in, where OpenTelemetry's own `detach`
would fail. So nothing here keeps a token: the earlier context is attached again instead.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from opentelemetry import context
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from ._conventions import ERROR_TYPE

_MAX_OPEN = 100_000


class Scope(Context):
    """The context inside one of our spans."""

    __slots__ = ("outer", "span")
    span: Span
    outer: Context


_NOWHERE = Context()


class OpenSpans:
    def __init__(self) -> None:
        self._scopes: dict[Hashable, Scope] = {}
        self.get = self._scopes.get

    def start(
        self,
        key: Hashable,
        tracer: Tracer,
        name: str,
        attributes: Mapping[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
        inherited: Mapping[str, object] = _NOWHERE,
    ) -> None:
        """Start a span under the current one, and make it current, with any `inherited` values."""
        if len(self._scopes) >= _MAX_OPEN:  # Someone emits starts that never end.
            self.end(next(iter(self._scopes)), error="abandoned")
        outer = context.get_current()
        span = tracer.start_span(name, outer, kind, attributes)
        scope = self._scopes[key] = Scope(set_span_in_context(span, outer), **inherited)
        scope.span, scope.outer = span, outer
        context.attach(scope)

    def end(
        self, key: Hashable, attributes: Mapping[str, Any] | None = None, error: str | None = None
    ) -> None:
        """End a span, unless it began before the handler was attached."""
        scope = self._scopes.pop(key, None)
        if scope is None:
            return
        current = context.get_current()
        if current is scope:
            context.attach(scope.outer)
        elif isinstance(current, Scope) and current.outer is scope:  # Ended out of order.
            current.outer = scope.outer
        scope.outer = _NOWHERE
        if attributes:
            scope.span.set_attributes(attributes)
        if error:
            scope.span.set_attribute(ERROR_TYPE, error)
            scope.span.set_status(StatusCode.ERROR)
        scope.span.end()

    def end_all(self) -> None:
        for key in reversed(list(self._scopes)):
            self.end(key)
