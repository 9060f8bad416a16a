"""Our side of the workload that `peers.py` describes."""

from beam_agent import Agent, Guardrails, Reply, ToolCall, Usage

from . import peers


class Counting:
    name = "scripted"

    def __init__(self, turns, park=None):
        self.turns, self.park = turns, park

    async def chat(self, request):
        if self.park:
            await self.park()
        last = request.messages[-1]
        total = int(last.content) if last.role == "tool" else 0
        usage = Usage(input_tokens=peers.TOKENS_IN, output_tokens=peers.TOKENS_OUT)
        if total == self.turns:
            return Reply(text=f"sum={total}", usage=usage)
        return Reply(tool_calls=[ToolCall(f"c{total}", "add", peers.arguments(total))], usage=usage)


def counting_agent(turns, park=None, **options):
    """The limits are on, with room for the whole history, which the peers also keep."""
    limits = Guardrails(
        max_iterations=turns + 1, max_tool_calls=turns, max_context_messages=max(200, 2 * turns + 2)
    )
    options = {"tools": [peers.add], "guardrails": limits, **options}
    return Agent(Counting(turns, park), instructions=peers.INSTRUCTIONS, name="bench", **options)


def build(turns, park=None):
    agent = counting_agent(turns, park)

    async def answer():
        return (await agent.run(peers.PROMPT)).answer

    return peers.verified(turns, answer)
