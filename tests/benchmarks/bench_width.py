"""Each interface of `Agent`, on usual inputs and on ones ten times as large or more."""

import json
from typing import NamedTuple

from agno.agent import Agent as AgnoAgent
from agno.metrics import MessageMetrics
from agno.models.base import Model
from agno.models.message import Message as AgnoMessage
from agno.models.response import ModelResponse
from pydantic import BaseModel

from beam_agent import Agent, Guardrails, Message, Reply, ToolCall, Usage

from .harness import Row, cpu_each


class Shape(NamedTuple):
    turns: int = 1
    calls: int = 1
    tools: int = 1
    result: int = 8
    history: int = 0
    sync_tools: bool = False
    typed: bool = False
    interface: str = "run"

    def next_calls(self, messages):
        """The calls of the next turn. Reading only the last message keeps the model's cost flat."""
        last = messages[-1]
        turn = int(last.tool_call_id.partition("_")[0]) + 1 if last.role == "tool" else 0
        return [
            (f"{turn}_{n}", json.dumps({"n": n})) for n in range(self.calls * (turn < self.turns))
        ]

    def functions(self):
        text = "x" * self.result
        for index in range(self.tools):

            def blocking(n: int) -> str:
                """Look something up."""
                return text

            async def awaiting(n: int) -> str:
                """Look something up."""
                return text

            function = blocking if self.sync_tools else awaiting
            function.__name__ = f"tool{index}"
            yield function

    def earlier(self, message):
        roles = ("user", "assistant") * (self.history // 2)
        return [message(role=role, content="A line of talk. " * 10) for role in roles]


SHAPES = {
    "`run`, 1,000 tool turns": Shape(turns=1000),
    "`run`, 20 tools": Shape(tools=20),
    "`run`, 200 tools": Shape(tools=200),
    "`run`, a 1 MB result": Shape(result=2**20),
    "`run`, 8 calls in a turn": Shape(calls=8),
    "`run`, 100 calls in a turn": Shape(calls=100),
    "`run`, a sync tool, 1 turn": Shape(sync_tools=True),
    "`run`, a sync tool, 10 turns": Shape(turns=10, sync_tools=True),
    "`run`, 100 sync calls in a turn": Shape(calls=100, sync_tools=True),
    "`run`, 200 messages of history": Shape(history=200),
    "`run`, 2,000 messages of history": Shape(history=2000),
    "`run`, a typed answer": Shape(typed=True),
    "`run_sync`, 1 turn": Shape(sync_tools=True, interface="run_sync"),
    "`run_sync`, 10 turns": Shape(turns=10, sync_tools=True, interface="run_sync"),
    "`stream`, 1 turn": Shape(interface="stream"),
    "`stream`, 10 turns": Shape(turns=10, interface="stream"),
}
ANSWER = '{"done": true}'


class Done(BaseModel):
    done: bool


def build_ours(shape):
    class Scripted:
        name = "scripted"

        async def chat(self, request):
            calls = [
                ToolCall(id, "tool0", given) for id, given in shape.next_calls(request.messages)
            ]
            return Reply("" if calls else ANSWER, calls, Usage(10, 5))

    limits = Guardrails(max_iterations=9999, max_tool_calls=9999, max_context_messages=9999)
    typed = Done if shape.typed else None
    agent = Agent(Scripted(), tools=list(shape.functions()), guardrails=limits, output_type=typed)
    history = shape.earlier(Message)

    def check(run):
        assert run.ok and run.tool_calls == shape.turns * shape.calls

    async def run():
        check(await agent.run("go", history=history))

    async def stream():
        check([item async for item in agent.stream("go")][-1])

    return {"run": run, "stream": stream, "run_sync": lambda: check(agent.run_sync("go"))}[
        shape.interface
    ]


def build_agno(shape):
    class Scripted(Model):
        def invoke(self, messages, **kwargs):
            calls = [
                {"id": id, "type": "function", "function": {"name": "tool0", "arguments": given}}
                for id, given in shape.next_calls(messages)
            ]
            usage = MessageMetrics(input_tokens=10, output_tokens=5, total_tokens=15)
            content = None if calls else ANSWER
            return ModelResponse(
                role="assistant", content=content, tool_calls=calls, response_usage=usage
            )

        async def ainvoke(self, messages, **kwargs):
            return self.invoke(messages)

        async def ainvoke_stream(self, messages, **kwargs):
            yield self.invoke(messages)

        invoke_stream = _parse_provider_response = _parse_provider_response_delta = None

    typed = Done if shape.typed else None
    tools = list(shape.functions())
    agent = AgnoAgent(
        model=Scripted(id="scripted"), tools=tools, output_schema=typed, telemetry=False
    )
    goal = (
        [*shape.earlier(AgnoMessage), AgnoMessage(role="user", content="go")]
        if shape.history
        else "go"
    )

    def check(output):
        assert (
            output.content in (ANSWER, Done(done=True))
            and len(output.tools) == shape.turns * shape.calls
        )

    async def run():
        check(await agent.arun(goal))

    async def stream():
        check([item async for item in agent.arun(goal, stream=True, yield_run_output=True)][-1])

    return {"run": run, "stream": stream, "run_sync": lambda: check(agent.run(goal))}[
        shape.interface
    ]


async def rows():
    for work, shape in SHAPES.items():
        mine, agno = await cpu_each(build_ours(shape), build_agno(shape), rounds=5, seconds=0.1)
        yield Row(work, mine, "agno", agno, None if shape.sync_tools else 10)
