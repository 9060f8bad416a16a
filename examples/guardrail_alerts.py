"""Fifty runs get stuck in a loop, and the team hears of it once.

python examples/guardrail_alerts.py [WEBHOOK_URL]
"""

import sys

from beam_agent.handlers import alerts

from beam_agent import Agent, Guardrails
from beam_agent.testing import ScriptedModel, call


def order_status(order: int) -> str:
    """Look up an order."""
    return "pending"


stuck = Agent(
    ScriptedModel([call("order_status", order=7)], repeat=True),
    name="support",
    tools=[order_status],
    guardrails=Guardrails(max_repeats=2),
)
rules = [
    alerts.Rule("limits", "beam_agent.guardrail.rejected", threshold=3, group_by=["guardrail"]),
    alerts.Rule("failures", "beam_agent.run.stop", keep={"outcome": "error"}, share=0.05),
]

with alerts.attach(rules, sink=[print, *map(alerts.webhook, sys.argv[1:])]):
    for _ in range(50):
        stuck.run_sync("Where is order 7?")
