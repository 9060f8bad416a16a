"""The one agent loop, and the guard around it."""

from functools import partial

from ..events import ErrorType
from ..guard.spans import Expired
from ..guard.turn import ask_model
from ..messages import Message
from . import reports
from .calls import admit_calls, run_calls
from .context import fit_context
from .resume import take_answers
from .run import Run
from .startup import start_up
from .state import Failure, RunState
from .verification import verify


async def _loop(state: RunState) -> None:
    if state.answers:
        take_answers(state)
    await start_up(state)
    while True:
        if state.calls:
            await run_calls(state)
            if state.pending:
                return None
        state.check_limits("before_step")
        await fit_context(state)
        reply = await ask_model(state)
        if reply.tool_calls:
            admit_calls(state)
            continue
        typed = state.agent._output
        state.output, problem = typed.parse(reply.content) if typed else (None, None)
        if problem is None or state.output_retries >= state.limits.max_output_retries:
            return await verify(state, reply.content, problem)
        state.output_retries += 1
        state.add(Message("user", f"That answer is not valid: {problem}\nAnswer again."))


async def execute(state: RunState) -> Run:
    """Run the loop in a task of its own, and return a classified `Run` whatever it does."""
    seconds = state.open()
    try:
        failure = await state.span.guard(partial(_classified, state), seconds)
    except Expired:
        limits = state.limits
        allowed = f"{limits.max_execution_time_ms} ms and {limits.timeout_grace_ms} ms of grace"
        failure = Failure(ErrorType.EXECUTION_TIMEOUT, f"the run was still busy after {allowed}")
    if failure is not None:
        state.interrupt()
        state.close_calls(failure.error_type)
    run = state.to_run(failure)
    state.span.stop(reports.run_stop, run)
    return run


async def _classified(state: RunState) -> Failure | None:
    try:
        await _loop(state)
    except BaseException as error:
        state.check_wanted()
        failure = Failure.caused_by(error, ErrorType.RUNNER_CRASHED, "the run crashed")
        if not isinstance(failure, Failure):
            raise
        if failure is not error:  # Nothing foresaw it, so a span may still be open.
            state.span.abandon_children()
        return failure.with_traceback(None)
    return None
