"""The one place where a tool is run: inside its hooks, past the gate, under its timeout."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from time import monotonic_ns
from typing import TYPE_CHECKING, Any

from .. import events
from .._runtime.threads import ThreadCall, name_of
from .._text import format_traceback
from ..events import ErrorType
from ..guard import reports
from ..guard.failures import Rejected, blame
from ..guard.hooks import Hook, chain
from ..guard.limits import MS
from ..guard.replies import arguments_text
from ..guard.scope import Scope
from ..guard.spans import Expired, Span, current
from ..guard.steps import ToolStep
from ..messages import Message, ToolCall
from ..usage import NANO
from .context import ToolContext
from .errors import MAY_HAVE_RUN, WITHHELD, CallError
from .gate import Answer, Suspendable, Suspended, Waiting, admit, hold
from .results import materialized, picklable, render, render_result
from .tool import Tool, Toolbox, ToolError
from .tries import Tries

if TYPE_CHECKING:
    from .._runtime.processes import ProcessCall


class Executor:
    """Runs calls in a scope. `key_of(call)` gives a call's idempotency key.

    With `steps`, results are for a model to read: each call that starts gets a step there, under
    its id, and the step gets the result as text. Unless it `can_suspend`, a `Suspendable` is
    called as any other function is.
    """

    def __init__(
        self,
        scope: Scope,
        tools: Toolbox,
        key_of: Callable[[ToolCall], str],
        deps: Any = None,
        hooks: Sequence[Hook] = (),
        steps: dict[str, ToolStep] | None = None,
        can_suspend: bool = False,
    ) -> None:
        self._scope, self._tools, self._key_of = scope, tools, key_of
        self._deps, self._hooks, self._can_suspend = deps, hooks, can_suspend
        self._steps = {} if steps is None else steps
        self._render = materialized if steps is None else render_result

    async def run(self, call: ToolCall, answer: Answer | None = None) -> Any:
        """Return the call's result. Raise `ToolError`, `Waiting`, or `Failure` for a crash."""
        if answer is None or answer.approves:
            self._scope.check_time("before_tool")
        try:
            if self._hooks and call.name in self._tools:
                result = await self._through_hooks(call, answer)
            else:
                arguments = await self._admit(call, call, answer)
                result = await self._perform(call, call, answer, arguments, self._render)
        except Waiting:
            if call.id in self._steps:  # A sub-agent has begun, or a hook ran the tool once.
                self.finish(call, CallError("the call has to wait.", "suspended"))
                step = self._steps.pop(call.id)
                if self._scope.listener:
                    self._scope.listener.on_step(step)
            raise
        except ToolError as error:
            self.finish(call, error)
            raise
        except BaseException as error:
            culprit = f"the tool {call.name!r}{' or a hook' if self._hooks else ''}"
            raised = blame(error, ErrorType.RUNNER_CRASHED, f"{culprit} raised")
            if raised is not error and self._scope.span.live:
                self.finish(call, CallError("the tool crashed.", "exception"))
            raise raised from None
        self.finish(call, result)
        return result

    def finish(self, call: ToolCall, result: object) -> None:
        """Finish a call's step. One that was answered from outside took no time here."""
        self._scope.span.check_live()
        if step := self._steps.get(call.id):
            step.duration_ms = self._scope.elapsed_ms() - step.started_ms
        else:
            step = self._begin(call, self._scope.elapsed_ms())
        if isinstance(result, ToolError):
            step.result, step.error_type = render(f"Error: {result}"), _error_type(result)
            step.cause = format_traceback(result.__cause__) if result.__cause__ else None
        elif isinstance(result, Message):
            step.result, step.error_type = result.content, None
            step.files, step.layout = tuple(result.files), tuple(result.layout)
        else:
            step.result, step.error_type = result if isinstance(result, str) else "", None

    def _begin(self, call: ToolCall, started_ms: float) -> ToolStep:
        scope = self._scope
        step = self._steps[call.id] = ToolStep(scope.iterations, call, started_ms)
        scope.trace.append(step)
        scope.tool_calls += 1
        return step

    async def _through_hooks(self, asked: ToolCall, answer: Answer | None) -> Any:
        tries, over = Tries(answer), False

        def review(hook: Hook, result: object, proceeded: bool) -> Any:
            if isinstance(result, Rejected):
                tried = any(each.name == asked.name for each in tries.made)
                raise CallError.refused(result, tried)
            return _unless_error(result)

        async def proceed(call: ToolCall) -> Any:
            if over:
                raise RuntimeError("a tool hook can't proceed after it has returned")
            with tries.make(call.name) as this:
                if this.answer and not this.answer.approves:  # The tool has run elsewhere.
                    tries.begin(this)
                    return _unless_error(this.answer.value)
                self._scope.check_time("before_tool")
                call = ToolCall(asked.id, call.name, arguments_text(call.arguments))
                arguments = await self._admit(asked, call, this.answer)
                tries.begin(this)
                return await self._perform(asked, call, this.answer, arguments, materialized)

        wanted = any(hook.wants_context for hook in self._hooks)  # Its key takes time to make.
        context = self._context(self._tools[asked.name], asked) if wanted else None
        hooked = chain(self._hooks, proceed, context, review, self._scope.callbacks)
        try:
            return self._render(await hooked(asked))
        except ToolError as error:
            if tries.made:
                raise
            _end(self._open_span(self._tools[asked.name]), error)
            if answer and not answer.approves:  # Say that it ran, or the model may repeat it.
                raise CallError(WITHHELD) from error
            raise
        finally:
            over = True
            if tries.waiting and self._scope.span.live:  # Even if a hook caught it.
                raise tries.waiting

    async def _admit(
        self, asked: ToolCall, call: ToolCall, yes: Answer | None
    ) -> Mapping[str, Any]:
        """Return the arguments of a call that may run, or raise.

        `asked` is the call as the model made it, and `call` as the hooks have left it.
        """
        tool = self._tools.get(call.name)
        try:
            return await self._at_the_gate(tool, asked, call, yes)
        except Exception as error:
            _end(self._start(tool, call), error)
            raise

    async def _perform(
        self,
        asked: ToolCall,
        call: ToolCall,
        yes: Answer | None,
        arguments: Mapping[str, Any],
        convert: Callable[[Any], Any],
    ) -> Any:
        """`convert` makes the result ready for its reader. A `worker` is a thread or a process."""
        tool = self._tools[call.name]
        function, worker = (tool.function, None) if tool.is_async else self._off_the_loop(tool)
        if tool.process and convert is materialized:
            convert = picklable
        span, outer = None, current.get()
        try:
            if worker is not None:
                await worker.queue()  # Before the span, so that it is no part of the timeout.
                self._scope.check_time("before_tool")
            span = self._start(tool, call)
            if self._scope.listener:
                self._scope.listener.on_tool_start(call)
            if self._can_suspend and isinstance(function, Suspendable):
                function = partial(function.go_on, yes and yes.resumption)
                convert = partial(_unless_suspended, convert)
            if name := tool.signature.context_parameter:
                arguments = {**arguments, name: self._context(tool, asked)}
            if tool.timeout_s is None:
                current.set(span)
                result = await _invoke(function, arguments, worker, convert)
            else:
                work = partial(_invoke, function, arguments, worker, convert)
                result = await _within(span, tool.timeout_s, work)
        except BaseException as error:
            if span is not None:
                _end(span, error)
            raise
        finally:
            current.set(outer)  # Not `reset`, which fails if the collector closes this coroutine.
            if worker is not None:
                worker.leave()
        span.stop(reports.tool_stop, None)
        if type(result) is Suspended:
            raise Waiting(call, str(call.arguments), "result", result.saved)
        return result

    def _off_the_loop(self, tool: Tool) -> "tuple[Callable[..., Any], ThreadCall | ProcessCall]":
        if not tool.process:
            return tool.function, ThreadCall(f"{tool.name!r} ({name_of(tool.function)})")
        from .._runtime.processes import ProcessCall

        limited = bool(self._scope.ledger.allowances)
        return tool.portable, ProcessCall(tool.portable, limited, self._scope.note_unmetered)

    def _start(self, tool: Tool | None, call: ToolCall) -> Span:
        span = self._open_span(tool)
        if call.id not in self._steps:
            self._begin(call, (span.started - self._scope.started) / MS)
        return span

    async def _at_the_gate(
        self, tool: Tool | None, asked: ToolCall, call: ToolCall, yes: Answer | None
    ) -> Mapping[str, Any]:
        if tool is None:
            names = ", ".join(self._tools)
            raise CallError(f"no such tool. The tools are: {names}.", "unknown_tool")
        if yes and yes.resumption:
            return {}
        try:
            if yes or (rule := tool.approval_rule) is None:
                return admit(tool, call, yes.pending if yes else None)
            arguments = tool.signature.parse(call.arguments)
        except ValueError as error:
            problem = f"invalid arguments: {tool.signature.explain(error)}"
        else:
            with self._scope.callbacks.inside():
                gated = await rule.applies(arguments, self._context(tool, asked))
            self._scope.check_time("before_tool")
            return hold(tool, call, arguments, gated)
        raise CallError(problem, "invalid_arguments")

    def _open_span(self, tool: Tool | None) -> Span:
        scope = self._scope
        metadata = {"iteration": scope.iterations, "tool": tool and tool.name}
        open_span = Span if tool is None or tool.timeout_s is None else Span.isolated
        return open_span(events.TOOL, scope.span, scope.ledger, metadata)

    def _context(self, tool: Tool, call: ToolCall) -> ToolContext[Any]:
        deadline = self._scope.ledger.deadline
        if tool.timeout_s is not None:
            deadline = min(deadline, monotonic_ns() + tool.timeout_s * NANO)
        return ToolContext(self._deps, self._key_of(call), deadline)


def _end(span: Span, error: BaseException) -> None:
    if isinstance(error, ToolError):
        span.stop(reports.tool_stop, _error_type(error))
    else:
        span.fail(error)


async def _within(span: Span, seconds: float, work: Callable[[], Awaitable[Any]]) -> Any:
    async def caught() -> Any:
        try:
            return await work()
        except ToolError as error:
            return error  # As a value, or the span would take it for a crash.

    try:
        return _unless_error(await span.guard(caught, seconds))
    except Expired:
        span.before_end = lambda: {"time_limit": round(seconds * NANO)}
        told = f"the tool timed out after {seconds:g} s. {MAY_HAVE_RUN}"
        raise CallError(told, "timeout") from None


async def _invoke(
    function: Callable[..., Any],
    arguments: Mapping[str, Any],
    worker: "ThreadCall | ProcessCall | None",
    convert: Callable[[Any], Any],
) -> Any:
    if worker is None:
        return convert(_unless_error(await function(**arguments)))
    result = await worker.run(partial(_blocking, partial(function, **arguments), convert))
    return convert(_unless_error(await result)) if inspect.isawaitable(result) else result


def _blocking(function: Callable[[], Any], convert: Callable[[Any], Any]) -> Any:
    """Converting is part of the call, since a lazy result does its work only when it is read."""
    result = function()
    return result if inspect.isawaitable(result) else convert(_unless_error(result))


def _unless_suspended(convert: Callable[[Any], Any], result: object) -> Any:
    return result if type(result) is Suspended else convert(result)


def _unless_error(result: object) -> Any:
    if isinstance(result, ToolError):
        raise result
    return result


def _error_type(error: ToolError) -> str:
    return error.error_type if isinstance(error, CallError) else "tool_error"
