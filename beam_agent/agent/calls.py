"""One turn's tool calls: admitting them, and running them side by side."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from time import monotonic_ns
from typing import Any

from .. import events
from .._runtime.threads import in_thread_as
from .._text import format_traceback, one_line
from ..events import ErrorType
from ..guard.limits import before_call
from ..guard.spans import Expired, Span, current, wind_down
from ..guard.steps import ToolStep
from ..messages import ToolCall
from ..tools.tool import Outcome, Tool, ToolContext, ToolError, render
from ..usage import NANO
from . import reports
from .resume import set_aside
from .state import MS, Failure, RunState

_SETTLE_SECONDS = 0.25
"""How long a crashed call's running siblings get to finish, so that their work isn't lost."""


def admit_calls(state: RunState) -> None:
    """Raise unless every call of the turn may run."""
    state.check_limits("before_tool")
    for admitted, call in enumerate(state.calls, state.tool_calls):
        if breach := before_call(state.limits, admitted):
            raise state.reject(breach, "before_tool")
        if call.name not in state.tools and state.agent.on_unknown_tool == "fail":
            reason = f"the model called {one_line(call.name, 80)!r}, which is none of its tools"
            raise Failure(ErrorType.UNKNOWN_TOOL, reason)


async def run_calls(state: RunState) -> None:
    """Answer the open calls, but for those that have to wait for someone."""
    ready = set_aside(state) if state.tools.pauses or state.answers else state.calls
    if len(ready) == 1:
        await _run_call(state, ready[0])
    elif ready:
        await _run_together(state, iter(ready), min(len(ready), state.limits.max_parallel_tools))
    state.check_wanted()
    state.close_calls()
    state.answers = None


async def _run_together(state: RunState, queue: Iterator[ToolCall], width: int) -> None:
    failures: list[BaseException] = []
    ended = asyncio.Event()
    working = width

    async def work() -> None:
        nonlocal working
        try:
            while not failures and (call := next(queue, None)):
                await _run_call(state, call)
        except BaseException as error:
            failures.append(error)
            if not isinstance(error, Failure) or error.error_type == ErrorType.RUNNER_CRASHED:
                ended.set()
        working -= 1
        if not working:
            ended.set()

    workers = [asyncio.create_task(work()) for _ in range(width)]
    try:
        await ended.wait()
        if working:
            await asyncio.wait(workers, timeout=_SETTLE_SECONDS)
            state.span.abandon_children()
    finally:
        if working:
            await wind_down([worker for worker in workers if worker.cancel()])
    if failures:
        raise failures[0]


async def _run_call(state: RunState, call: ToolCall) -> None:
    state.check_time("before_tool")
    tool = state.tools.get(call.name)
    timeout = tool.timeout_s if tool else None
    labels = {"iteration": state.iteration, "tool": tool and tool.name}
    open_span = Span if timeout is None else Span.isolated
    span = open_span(events.TOOL, state.span, state.ledger, labels)
    step = ToolStep(state.iteration, call, (span.started - state.started) / MS)
    state.outcomes[call.id] = step
    state.tool_calls += 1
    try:
        if timeout is None:
            token = current.set(span)
            outcome = await _outcome(state, tool, call)
            current.reset(token)
        else:
            outcome = await _within(timeout, span, partial(_outcome, state, tool, call))
    except BaseException as error:
        if not span.abandoned:
            _finish(step, span, ("Error: the tool crashed.", "exception"))
        span.fail(error)
        reason = f"the tool {call.name!r} raised"
        raise Failure.caused_by(error, ErrorType.RUNNER_CRASHED, reason) from None
    if not span.abandoned:
        _finish(step, span, outcome)
    span.stop(reports.tool_stop, step)


def _finish(step: ToolStep, span: Span, outcome: Outcome) -> None:
    step.result, step.error_type = outcome
    step.duration_ms = (monotonic_ns() - span.started) / MS


async def _within(seconds: float, span: Span, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
    try:
        return await span.guard(work, seconds)
    except Expired:
        return f"Error: the tool timed out after {seconds:g} s.", "timeout"


async def _outcome(state: RunState, tool: Tool | None, call: ToolCall) -> Outcome:
    if tool is None:
        return f"Error: no such tool. The tools are: {', '.join(state.tools)}.", "unknown_tool"
    signature = tool.signature
    try:
        arguments = signature.parse(call.arguments)
    except ValueError as error:
        return f"Error: invalid arguments: {signature.explain(error)}", "invalid_arguments"
    if signature.context_parameter:
        arguments[signature.context_parameter] = _context(state, tool, call)
    try:
        if tool.is_async:
            return state.render(await tool.function(**arguments))
        outcome = await in_thread_as(tool.function, partial(_blocking, state, tool, arguments))
        return outcome if isinstance(outcome, tuple) else state.render(await outcome)
    except ToolError as error:
        if error.__cause__ is not None:
            state.outcomes[call.id].cause = format_traceback(error.__cause__)
        return render(error)


def _blocking(state: RunState, tool: Tool, arguments: dict[str, Any]) -> Outcome | Awaitable[Any]:
    """Rendering is part of the call, since a lazy result does its work only when it is read."""
    result = tool.function(**arguments)
    return result if inspect.isawaitable(result) else state.render(result)


def _context(state: RunState, tool: Tool, call: ToolCall) -> ToolContext[Any]:
    deadline = state.ledger.deadline
    if tool.timeout_s is not None:
        deadline = min(deadline, monotonic_ns() + tool.timeout_s * NANO)
    return ToolContext(state.deps, state.idempotency_key(call), deadline)
