"""A function as a key's behaviour, and the context that it is given."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from apache_beam.coders.coders import FastPrimitivesCoder

from ... import _json
from ..._checks import check_label
from ..._text import describe
from ..._threads import invoke
from ...agent import reports
from ...agent.agent import Agent
from ...agent.calls import run_calls
from ...agent.run import Run, RunError
from ...agent.startup import start_up
from ...agent.state import Failure, RunState
from ...guard.limits import Guardrails
from ...guard.steps import ModelStep
from ...guard.turn import ask_model
from ...messages import Message, ToolCall, check_transcript
from ...models.protocol import Reply, Request
from ...tools.signature import explain
from ...tools.tool import Outcome, Tool, Toolbox, ToolError
from .activation import Activation, Complete, Suspend
from .config import AgentConfig, Compactor
from .memory import Packed, drop_oldest
from .records import Answer

if TYPE_CHECKING:
    from .longterm import LongTerm

ActivationFunction = Callable[["Context"], Awaitable[Complete | Suspend]]

_CODER = FastPrimitivesCoder()


class _Step(RunState):
    """One call of the loop's own machinery. Each has a state to itself, so calls may overlap."""

    value: Any = None

    def render(self, result: object) -> Outcome:
        self.value = result
        return super().render(result) if isinstance(result, ToolError) else ("", None)


class Context:
    """What an activation function works with. Nothing done here lasts unless it returns.

    `events` has one event, or a batch. When a suspension ends, the function gets the same events
    again, with `resumed` true, the `snapshot` that it left, and `answers` by intent id.
    """

    def __init__(self, activation: Activation, run: RunState) -> None:
        work = activation.work
        self.key: Any = activation.key
        self.seq: int = work.seq
        self.events: list[Any] = activation.events
        self.resumed: bool = work.snapshot is not None
        self.snapshot: Any = activation.snapshot
        self.answers: dict[str, Answer] = {answer.intent_id: answer for answer in work.answers}
        self._activation = activation
        self._run = run

    @property
    def memory(self) -> dict[str, Any]:
        """The key's working memory: a dict of anything that pickles."""
        return self._activation.memory

    @property
    def longterm(self) -> "LongTerm":
        return self._activation.longterm

    async def call_model(
        self, prompt: str | Iterable[Message], *, tools: Sequence[str] = ()
    ) -> Reply:
        """Return the model's reply, or raise `RunError`. `tools` are names to offer it."""
        messages = [Message("user", prompt)] if isinstance(prompt, str) else list(prompt)
        check_transcript(messages)
        with self._step(messages) as step:
            step.tools = Toolbox(map(self._tool, tools))
            await start_up(step)
            step.check_spending("before_step")
            step.iteration = self._run.iteration
            self._run.iteration += 1
            said = await ask_model(step)
            step.check_spending("before_step")
        done = next(
            s for s in reversed(step.trace) if isinstance(s, ModelStep) and s.message is said
        )
        return Reply(
            said.content, said.tool_calls, done.usage, done.finish_reason, said.provider_data
        )

    async def run_tool(self, name: str, /, **arguments: Any) -> Any:
        """Return what a read-only tool returns. Raise its `ToolError`, or `RunError` on a crash."""
        tool = self._tool(name)
        if tool.side_effect or tool.needs_approval:
            raise ValueError(f"the tool {name!r} isn't read-only; send it out with ctx.act")
        self._run.tool_calls += 1
        call = ToolCall(f"c{self._run.tool_calls:08x}", name, _json.dumps(arguments).decode())
        with self._step([]) as step:
            step.calls, step.key = [call], self._activation.scope
            await run_calls(step)
        if result := step.new_messages[0].content:  # Only a failure has text; see `_Step`.
            raise ToolError(result.removeprefix("Error: "))
        return step.value

    def act(self, name: str, /, **arguments: Any) -> str:
        """Ask for a side effect, on `.intents` once this activation commits. Return its id."""
        return self._intend("tool", name, arguments)

    def request_approval(self, name: str, /, **arguments: Any) -> str:
        """Ask someone whether `name` may be done, in the same way."""
        return self._intend("approval", name, arguments)

    def _intend(self, kind: Literal["tool", "approval"], name: str, arguments: object) -> str:
        text = _json.dumps(arguments).decode()
        if kind == "tool" and (tool := self._run.tools.get(name)):
            try:
                tool.signature.parse(text)
            except ValueError as error:
                raise ValueError(f"invalid arguments for {name!r}: {explain(error)}") from None
        return self._activation.intend(kind, check_label("a tool's name", name), text)

    def _tool(self, name: str) -> Tool:
        if name not in self._run.tools:
            raise LookupError(f"AgentConfig.tool_registry has no tool named {name!r}")
        return self._run.tools[name]

    @contextmanager
    def _step(self, messages: list[Message]) -> Iterator[_Step]:
        run, step = self._run, _Step(self._run.agent, messages)
        step.span, step.ledger, step.started = run.span, run.ledger, run.started
        step.trace, step.iteration = run.trace, run.iteration
        try:
            yield step
        except Failure as failure:
            step.close_calls(failure.error_type)
            raise RunError(step.to_run(failure)) from None
        except BaseException:
            step.interrupt()
            step.close_calls("cancelled")
            raise


class _NoModel:
    name = "none"

    def for_run(self) -> None:
        raise LookupError("call_model needs a model: set AgentConfig(model=...)")

    async def chat(self, request: Request) -> Reply:
        raise NotImplementedError


class Function:
    """To handlers, each call of the function is one run, with its model and tool spans inside."""

    def __init__(self, function: ActivationFunction, config: AgentConfig) -> None:
        self._function = function
        self._host = Agent(
            config.model or _NoModel(),
            tools=config.tool_registry,
            policies=config.policies,
            guardrails=Guardrails(max_execution_time_ms=config.activation_timeout_ms),
        )
        if self._host._toolsets:
            raise TypeError("tool_registry takes functions and tools; give a toolset to an Agent")

    async def __call__(self, activation: Activation) -> object:
        run = activation.state = RunState(self._host, [])
        if activation.token_cap is not None:
            run.limits = replace(run.limits, max_total_tokens=activation.token_cap)
        run.open()
        result = await run.span.guard(partial(self._function, Context(activation, run)), None)
        status: Any = "suspended" if isinstance(result, Suspend) else "finished"
        summary = Run(status, iterations=run.iteration, tool_calls=run.tool_calls)
        run.span.stop(reports.run_stop, summary)
        if isinstance(result, Complete):
            _check_output(result.value)
        return result

    def shrink(self, packed: Packed, before: Mapping[str, bytes], room: int) -> Packed:
        return drop_oldest(packed, before, room)

    async def compact(self, compactor: Compactor, memory: dict[str, Any]) -> Any:
        return await invoke(compactor, memory)


def _check_output(value: object) -> None:
    """Fail the activation, where Beam's coder would fail the whole bundle."""
    try:
        _CODER.decode(_CODER.encode(value))
    except Exception as error:
        raise TypeError(f"Beam can't encode the output: {describe(error)}") from None
