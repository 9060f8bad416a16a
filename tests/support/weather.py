"""The one task that the small real model can do: it needs temperature 0 and two worked examples."""

from dataclasses import replace

from beam_agent import Agent, Message, ToolCall
from beam_agent.models import OpenAIChat

GOAL = "What is the weather in Paris?"
HISTORY = [
    message
    for city, sky, degrees in (("Rome", "rainy", 12), ("Oslo", "snowy", -3))
    for message in (
        Message("user", f"What is the weather in {city}?"),
        Message(
            "assistant", "", [ToolCall(f"call_{city}", "get_weather", f'{{"city": "{city}"}}')]
        ),
        Message("tool", f"{sky}, {degrees} C", tool_call_id=f"call_{city}"),
        Message("assistant", f"It is {sky} and {degrees} C in {city}."),
    )
]


def get_weather(city: str) -> str:
    """Get the weather in a city"""
    return "sunny, 21 C"


def weather_agent(url, kind=OpenAIChat, **options):
    options = {"settings": {"temperature": 0}, "max_output_tokens": 64, **options}
    return Agent(
        kind("smollm2", base_url=f"{url}/v1", **options),
        tools=[get_weather],
        required_tools=["get_weather"],
        verifier=lambda run: "21" in run.answer,
    )


async def by_example(request, proceed):
    """Show the worked examples where no history can be given."""
    instructions = [message for message in request.messages if message.role == "system"]
    messages = [*instructions, *HISTORY, *request.messages[len(instructions) :]]
    return await proceed(replace(request, messages=messages))
