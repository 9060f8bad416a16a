"""Calling a user's function, so that whatever it does becomes a classified fault."""

import traceback
from collections.abc import Callable
from typing import Any

from .._text import describe, encodable
from .._threads import invoke
from ..agent.spans import Abandoned, Span
from ..agent.verification import Rejected


class Fault(Exception):
    """Fails a stage or a pipeline."""

    def __init__(self, error_type: str, reason: str, traceback: str | None = None) -> None:
        self.error_type = error_type
        self.reason = reason
        self.traceback = traceback


def blame(span: Span, error: BaseException, error_type: str, what: str) -> BaseException:
    """Return what to raise for an error from a user's code. Cancellation and Ctrl-C pass."""
    if isinstance(error, KeyboardInterrupt | GeneratorExit):
        return error
    if not span.live:
        return Abandoned()
    text = encodable("".join(traceback.format_exception(error)))
    return Fault(error_type, f"{what} raised: {describe(error)}", text)


async def call(
    span: Span, function: Callable[[Any], Any], argument: Any, error_type: str, what: str
) -> Any:
    try:
        result = await invoke(function, argument)
    except BaseException as error:
        raise blame(span, error, error_type, what) from None
    if not span.live:  # It swallowed its cancellation.
        raise Abandoned
    return result


async def objection(
    span: Span, judge: Callable[[Any], Any], subject: Any, error_type: str, what: str
) -> str | None:
    """Return why a validator or a gate rejects `subject`, or None if it passes."""
    verdict = await call(span, judge, subject, error_type, what)
    if verdict is True:
        return None
    if verdict is False or isinstance(verdict, Rejected):
        return encodable(str(getattr(verdict, "reason", ""))) or f"{what} rejected it"
    raise Fault(error_type, f"{what} returned {type(verdict).__name__}, not a bool or Rejected")
