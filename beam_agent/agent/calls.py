"""One turn's tool calls: checking them, running them side by side, and answering them in order."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from .._runtime.tasks import spawn, wind_down
from .._text import clip, one_line
from ..events import ErrorType
from ..files import File
from ..guard.failures import Failure
from ..guard.limits import call_key, digest
from ..messages import Message, ToolCall
from ..tools.errors import MAY_HAVE_RUN, WITHHELD, CallError
from ..tools.executor import Executor
from ..tools.gate import Answer, PendingCall, Waiting
from ..tools.results import render_result
from ..tools.tool import ToolError
from .effects import ran_or_approved, with_effects
from .run import Delegation
from .state import RunState
from .transcript import RUN_ENDED

_GRACE_SECONDS = 0.25
"""How long a crashed call's running siblings get to finish, so that their work isn't lost."""


def check_calls(state: RunState) -> None:
    """Raise unless every call of the turn may run."""
    state.scope.check_limits("before_tool")
    for ahead, call in enumerate(state.calls):
        state.scope.check_call(ahead)
        if call.name not in state.tools and state.agent.on_unknown_tool == "fail":
            reason = f"the model called {one_line(call.name, 80)!r}, which is none of its tools"
            raise Failure(ErrorType.UNKNOWN_TOOL, reason)


def take_results(state: RunState) -> None:
    """Record what came from outside, before anything can go wrong and lose it.

    A tool's result waits for the tool hooks, if there are any, since they may have to redact it.
    """
    executor = executor_for(state)
    for call in state.calls:
        answer = state.answers[call.id]
        if isinstance(answer.value, CallError) or not (answer.approves or state.agent._tool_hooks):
            value = answer.value
            executor.finish(call, value if isinstance(value, ToolError) else render_result(value))


async def run_calls(state: RunState, executor: Executor) -> None:
    """Answer the open calls, but for those that have to wait for someone."""
    ready = state.calls
    if state.steps:
        ready = [call for call in ready if call.id not in state.steps]
    pending: dict[str, list[PendingCall]] = {}
    if len(ready) == 1:
        await _run_call(state, executor, pending, ready[0])
    elif ready:
        await _run_together(state, partial(_run_call, state, executor, pending), ready)
    state.scope.span.check_live()
    close_calls(state)
    state.answers = {}
    if pending:
        state.pending = tuple(each for call in state.calls for each in pending[call.id])


def close_calls(state: RunState, ending: str | None = None) -> None:
    """Answer the open calls in their order. With an `ending`, also those that never ran."""
    scope, waiting = state.scope, []
    for call in state.calls:
        if step := state.steps.pop(call.id, None):
            if step.error_type == "interrupted":
                step.result = f"{RUN_ENDED} ({ending}) before this call returned. {MAY_HAVE_RUN}"
            if scope.listener:
                scope.listener.on_step(step)
            if state.limits.max_repeats is not None:
                scope.count_repeat(call, step.result + _digests(step.files))
        elif not ending:
            waiting.append(call)
            continue
        delegation = state.delegations.pop(call.id, None)
        did = "returned" if delegation else "ran"
        result = step.result if step else f"{RUN_ENDED} ({ending}) before this call {did}."
        answer = state.answers.get(call.id) if ending else None
        if answer and not answer.approves and (not step or step.error_type == "exception"):
            result = f"Error: {WITHHELD}"  # It has run elsewhere, and its hooks never finished.
        if delegation and (not step or step.error_type):
            result = with_effects(result, _ran_or_approved(delegation, state.answers.get(call.id)))
        files, layout = (step.files, step.layout) if step and not step.error_type else ((), ())
        message = Message("tool", result, (), call.id, None, files, layout)
        state.transcript.add(_shortened(message, state.limits.max_tool_result_chars))
    state.calls = waiting


def _shortened(result: Message, limit: int) -> Message:
    """Cut only the longest texts, so that each file stays beside its caption."""
    if len(result.content) <= limit:
        return result
    parts = result.parts if result.files else [result.content]
    lengths = sorted((len(part) for part in parts if isinstance(part, str)), reverse=True)
    room = max(0, limit - (len(lengths) - 1))  # A line break joins each to the next.
    while len(lengths) > 1 and lengths[-1] <= room // len(lengths):
        room -= lengths.pop()
    share = room // max(1, len(lengths))
    cut = (clip(p, share, whole_words=True) if isinstance(p, str) else p for p in parts)
    return Message.of("tool", cut, result.tool_call_id)


def _ran_or_approved(delegation: Delegation, answer: Answer | None) -> set[str]:
    resumption = answer and answer.resumption
    return ran_or_approved(delegation.run, resumption.answers if resumption else {})


def _digests(files: Sequence[File]) -> str:
    return "".join(file.digest for file in files) if files else ""


def executor_for(state: RunState) -> Executor:
    key_of = partial(_idempotency_key, state)
    hooks, options = state.agent._tool_hooks, state.options
    return Executor(
        state.scope, state.tools, key_of, options.deps, hooks, state.steps, options.can_suspend
    )


async def _run_call(
    state: RunState, executor: Executor, pending: dict[str, list[PendingCall]], call: ToolCall
) -> None:
    answer = state.answers.get(call.id)
    try:
        await executor.run(call, answer)
    except ToolError:
        pass  # It is on the call's step, for the model to read.
    except Waiting as waiting:
        if not state.options.can_suspend:
            reason = f"the tool {call.name!r} has to wait, and nobody could resume this run"
            raise Failure(ErrorType.CANNOT_SUSPEND, reason) from None
        key, goal = _idempotency_key(state, call), state.transcript.goal
        origin = digest(key, len(state.transcript), goal and goal.content + _digests(goal.files))
        wait = waiting.pending(call.id, key, answer.pending.id if answer else origin)
        state.delegations.pop(call.id, None)
        if waiting.saved is None:
            pending[call.id] = [wait]
        else:
            delegation = state.delegations[call.id] = Delegation(wait, waiting.saved)
            pending[call.id] = delegation.pending


async def _run_together(
    state: RunState, run: Callable[[ToolCall], Awaitable[None]], calls: Sequence[ToolCall]
) -> None:
    queue, failures, ended = iter(calls), list[BaseException](), asyncio.Event()
    working = min(len(calls), state.limits.max_parallel_tools or 1)

    async def work() -> None:
        nonlocal working
        try:
            while not failures and (call := next(queue, None)):
                await run(call)
        except BaseException as error:
            failures.append(error)
            if not isinstance(error, Failure) or error.error_type == ErrorType.RUNNER_CRASHED:
                ended.set()
        working -= 1
        if not working:
            ended.set()

    workers = [spawn(work()) for _ in range(working)]
    try:
        await ended.wait()
        if working:
            await asyncio.wait(workers, timeout=_GRACE_SECONDS)
            state.scope.span.abandon_children()
    finally:
        if working:
            await wind_down([worker for worker in workers if worker.cancel()])
    if failures:
        raise failures[0]


def _idempotency_key(state: RunState, call: ToolCall) -> str:
    """Return a key that a resumed or replayed run gives to the same call, and to no other."""
    if answer := state.answers.get(call.id):
        return answer.pending.idempotency_key
    return call_key(state.run_key(), state.scope.iterations, state.calls.index(call), call)
