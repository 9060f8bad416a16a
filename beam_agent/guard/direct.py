"""A call that a user's code, such as a tool or a stage, makes itself to one of our models' `chat`.

It is no turn, so it passes no hook or policy. But the provider bills it, so it is an attempt.
"""

import asyncio
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any
from weakref import ref

from ..events import GUARDRAIL_ERRORS, ErrorType
from ..models.policies import plan_routes
from ..models.protocol import Model, ModelError, Reply, Request
from ..models.tab import Send, current_guard, current_tab
from ..models.tokens import Estimator
from .attempt import STREAMS_SHARE, Attempt, attempt_metadata, stream_outgrew_its_share
from .failures import Failure
from .inheritance import inherited_budgets
from .scope import Scope
from .spans import Abandoned, Span, current
from .turn import start_routes


class _Sender:
    """The model, but for what a subclass's `chat` has already done to the request."""

    reply: Reply

    def __init__(self, model: Model, send: Send) -> None:
        self.name, self._model, self._send = model.name, model, send

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    async def chat(self, request: Request) -> Reply:
        self.reply = await self._send(request)
        return self.reply


def guard_direct_calls(scope: Scope | None) -> None:
    """Make such calls in this context attempts of `scope`, or with none each a run of its own.

    A pooled connection keeps a copy of the context, which mustn't keep the run.
    """
    current_tab.set(None)  # Inside a user's model, they would pass for that model's requests.
    current_guard.set(partial(_call, scope.span, ref(scope)) if scope else _call_as_a_run)


async def _call(span: Span, run: "ref[Scope]", model: Model, send: Send, request: Request) -> Reply:
    """Return the reply or raise its `ModelError`. A limit that stops the call ends the run."""
    if span.state == "closed" or current.get() is None:  # It outlived the run, or is a handler's.
        return await _call_as_a_run(model, send, request)
    if (scope := run()) is None:
        raise Abandoned
    span.check_live()
    if scope.ledger.inline and scope.stopped and scope.seconds_to_timeout() <= 0:
        raise Abandoned  # Nothing else can stop a `with` block that catches every refusal.
    try:
        if scope.stopped:
            raise scope.stopped.with_traceback(None)
        return await _ask_in_time(scope, _Sender(model, send), request)
    except Failure as failure:
        if failure.error_type in GUARDRAIL_ERRORS:
            scope.stop(failure)
        await asyncio.sleep(0)  # Or a caller that asks again at once would starve its timeout.
        raise


async def _call_as_a_run(model: Model, send: Send, request: Request) -> Reply:
    if Span.enclosing() is None and not inherited_budgets():
        return await send(request)
    scope = Scope.of_one_call()
    try:
        reply = await _ask_in_time(scope, _Sender(model, send), request)
    except ModelError:
        scope.close("failed", ErrorType.EXECUTION_FAILED)
        raise
    except Failure as failure:
        scope.refuse_above(failure)
        scope.close("failed", failure.error_type)
        await asyncio.sleep(0)  # As in `_call`.
        raise
    except BaseException as error:
        scope.span.fail(error)
        raise
    scope.close("finished")
    return reply


async def _ask_in_time(scope: Scope, sender: _Sender, request: Request) -> Reply:
    """An inline scope has no task of its own for the hard timeout to cancel."""
    timeout = asyncio.timeout(scope.seconds_to_timeout() if scope.ledger.inline else None)
    try:
        async with timeout:
            return await _ask(scope, sender, request)
    except TimeoutError:
        if not timeout.expired():
            raise
        raise scope.stopped or scope.stop(scope.timed_out()) from None


async def _ask(scope: Scope, sender: _Sender, request: Request) -> Reply:
    (route,) = await start_routes(scope, plan_routes(sender, ()))
    estimator, numbers = Estimator(route.name), count(1)
    wanted = STREAMS_SHARE if request.on_delta else 0
    while True:
        scope.check_time("before_step")
        metadata = attempt_metadata(route, scope.iterations, next(numbers))
        attempt = Attempt(scope, route, request, metadata, estimator)
        try:
            await attempt.reserve(wanted)
            await attempt.send()
        except Exception:
            await attempt.close()
            raise
        finally:
            attempt.release()
        await attempt.close()
        if attempt.step.error_type and (breach := attempt.cut_by()):
            raise scope.reject(breach, "after_step")
        if not (wanted := attempt.larger_share()):
            return replace(sender.reply, usage=attempt.step.usage)
        if request.on_delta:
            raise stream_outgrew_its_share()
