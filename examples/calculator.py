"""An agent for the command line: `beam-agent run "2 + 2?" --agent examples/calculator.py:agent`."""

from beam_agent import Agent


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


agent = Agent("openai-responses:gpt-6-luna", tools=[add], required_tools=["add"], name="calculator")
