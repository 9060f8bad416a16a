"""The agents under test, with tools that misbehave."""

import asyncio
import time

from beam_agent import Agent, Guardrails, ToolError, tool
from beam_agent.models import AnthropicMessages, OpenAIChat, OpenAIResponses, Prices, Retry
from tests.support.checks import MARKER


async def echo(text: str) -> str:
    return text * 50


def blocking_echo(text: str) -> str:
    return text


async def refuse(text: str) -> str:
    raise ToolError(text)


@tool(timeout_s=0.05)
async def hang(text: str) -> None:
    await asyncio.sleep(3600)


@tool(timeout_s=0.05)
def block(text: str) -> None:
    time.sleep(0.3)


def crash(text: str) -> None:
    raise RuntimeError(text)


def build(url, *, hasty, kind=OpenAIChat, stream=None):
    """A hasty agent's time runs out during a stall. A patient one's never does, even under load."""
    limits = Guardrails(
        max_iterations=4,
        max_tool_calls=5,
        max_total_tokens=170,
        max_context_messages=7,
        max_tool_result_chars=200,
        max_execution_time_ms=300 if hasty else 900_000,
        timeout_grace_ms=50,
    )
    idle_s = 0.2 if hasty else 900
    model = kind("m", base_url=url, stream=stream, prices=Prices(1, 2), idle_timeout_s=idle_s)
    return Agent(
        model,
        tools=[echo, blocking_echo, refuse, hang, block, crash],
        instructions=MARKER,
        name="hasty" if hasty else "patient",
        guardrails=limits,
        policies=[Retry(initial_delay_s=0.01)],
    )


def every_kind(url):
    return [
        build(url, hasty=hasty, kind=kind, stream=stream)
        for hasty in (True, False, False, False)
        for kind in (OpenAIChat, OpenAIResponses, AnthropicMessages)
        for stream in (None, True)
    ]
