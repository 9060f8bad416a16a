"""One model turn: its attempts, and the retries, waits and fallbacks between them."""

import asyncio
from time import monotonic, monotonic_ns
from typing import Any, Literal

from .. import events
from .._text import one_line
from ..agent import reports
from ..agent.context import shrink_context
from ..agent.state import MS, Failure, RunState
from ..agent.streaming import Deltas
from ..events import ErrorType
from ..messages import Message
from ..models.policies import Route
from ..models.prices import prices_of
from ..models.protocol import ModelError, Reply, Request
from ..usage import Usage
from . import replies
from .attempt import Bill
from .spans import Fields, Span
from .steps import ModelStep, WaitStep

_CUT_OFF = {"length": "the output limit", "content_filter": "a content filter"}


async def ask_model(state: RunState) -> Message:
    """Add the model's next reply to the transcript, and return it."""
    state.iteration += 1
    route, *fallbacks = state.routes
    attempt = failures = 0
    while True:
        attempt += 1
        labels = {
            "iteration": state.iteration,
            "attempt": attempt,
            "model": route.name,
            "provider": route.provider,
        }
        try:
            if route.breaker or route.rate_limits:
                return await _attempt_when_allowed(state, route, labels)
            return await _attempt(state, route, labels)
        except ModelError as caught:
            error = caught
        labels["error_type"] = error.kind
        overflow = error.kind == "context_overflow"
        if overflow and await shrink_context(state, state.prompt_tokens() // 2):
            state.point(events.RETRIED, {"delay": 0}, **labels)
        elif _fits(state, delay := route.retry.delay(error, failures := failures + 1)):
            await _wait(state, "retry", delay or 0.0, labels)
        elif fallbacks:
            route, failures = fallbacks.pop(0), 0
            state.point(events.FELL_BACK, {}, fallback=route.name, **labels)
        else:
            tries = f" after {attempt} attempts" if attempt > 1 else ""
            raise Failure(
                ErrorType.EXECUTION_FAILED, one_line(f"{route.name} failed{tries}: {error}")
            )
        state.check_time("before_step")
        state.check_spending("before_step")


def _fits(state: RunState, delay: float | None) -> bool:
    return delay is not None and delay < state.time_left_s()


async def _wait(
    state: RunState, reason: Literal["retry", "rate_limit"], seconds: float, labels: Fields
) -> None:
    event = events.RETRIED if reason == "retry" else events.THROTTLED
    state.point(event, {"delay": round(seconds * 1000 * MS)}, **labels)
    step = WaitStep(state.iteration, reason, state.elapsed_ms())
    await asyncio.sleep(seconds)
    step.duration_ms = state.elapsed_ms() - step.started_ms
    state.record(step)


async def _attempt_when_allowed(state: RunState, route: Route, labels: Fields) -> Message:
    def announce(change: str | None) -> None:
        if change:
            state.span.point(events.CIRCUIT_CHANGED, {}, {**labels, "state": change})

    probe = route.breaker.admit() if route.breaker else None
    announce(probe)
    for rate_limit in route.rate_limits:
        delay = rate_limit.book(state.time_left_s())
        if delay is None:
            raise ModelError("rate_limited", "no slot is free in time", retry_after=float("inf"))
        if delay:
            start = monotonic() + delay
            try:
                await _wait(state, "rate_limit", delay, labels)
            except asyncio.CancelledError:
                rate_limit.release(start)
                raise
    if route.breaker is None:
        return await _attempt(state, route, labels)
    try:
        message = await _attempt(state, route, labels)
    except ModelError as error:
        announce(route.breaker.record(not error.transient, bool(probe)))
        raise
    announce(route.breaker.record(True, bool(probe)))
    return message


async def _attempt(state: RunState, route: Route, labels: Fields) -> Message:
    bill = Bill(state, route)
    try:
        if state.ledger.budgets:
            await bill.reserve()
        span = Span(events.MODEL, state.span, state.ledger, labels)
        started_ms = (span.started - state.started) / MS
        step = bill.step = ModelStep(state.iteration, labels["attempt"], route.name, started_ms)
        deltas = Deltas(state.listener) if state.listener else None
        request = Request(state.context.copy(), state.tools.specs, deltas)
        state.on_interrupt = bill.interrupt
        try:
            reply = await route.model.chat(request)
        except BaseException as error:
            state.check_wanted()
            raise _note_error(bill, span, error, deltas) from None
        ended = monotonic_ns()
        if route.priced and bill.prices is None:
            # A process's first reply may outrun the price list, which is not worth a failed run.
            bill.prices = await prices_of(route.model, state.time_left_s() / 4)
        state.check_wanted()
        step.duration_ms = (ended - span.started) / MS
        return _note_reply(bill, span, reply, deltas)
    finally:
        if bill.holds:
            await bill.settle()


def _note_error(bill: Bill, span: Span, error: BaseException, deltas: Deltas | None) -> Any:
    step = bill.step
    step.duration_ms = (monotonic_ns() - span.started) / MS
    if deltas:
        deltas.retract()
    if isinstance(error, ModelError):
        step.error_type, step.error = error.kind.value, one_line(str(error))
        bill.close(error.usage, error.received_tokens)
        span.stop(reports.model_stop, step)
        return error
    step.error_type = "exception"
    bill.close(Usage())
    span.fail(error)
    return Failure.caused_by(error, ErrorType.EXECUTION_FAILED, f"{step.model} raised")


def _note_reply(bill: Bill, span: Span, reply: Reply, deltas: Deltas | None) -> Message:
    state, step = bill.state, bill.step
    try:
        position = state.folded_away + len(state.history) + len(state.new_messages)
        message = step.message = replies.to_message(reply, position, state.call_ids)
    except (TypeError, ValueError) as error:
        step.error_type = "unexpected_result"
        bill.close(Usage())
        span.stop(reports.model_stop, step)
        reason = f"{step.model} returned no valid Reply: {error}"
        raise Failure(ErrorType.UNEXPECTED_RESULT, one_line(reason)) from None
    if isinstance(reply.time_to_first_token, float):
        step.time_to_first_token_ms = reply.time_to_first_token * 1000
    if deltas and (first := deltas.finish(message.content)) and not step.time_to_first_token_ms:
        step.time_to_first_token_ms = (first - span.started) / MS
    step.replayed = reply.replayed is True
    step.finish_reason = replies.finish_reason(reply)
    cut_off = _CUT_OFF.get(step.finish_reason)
    step.error_type = cut_off and "truncated"
    bill.close(reply.usage or Usage())
    state.add(message)
    state.calls = message.tool_calls
    span.stop(reports.model_stop, step)
    if cut_off:
        raise Failure(ErrorType.EXECUTION_FAILED, f"the reply was cut off by {cut_off}")
    return message
