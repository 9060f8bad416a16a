"""The demo's runs: real tools and real limits, on a scripted model or a real one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..agent.agent import Agent
from ..guard.limits import Guardrails
from ..models import Model, Prices, Request
from ..testing import FunctionModel, Scripted, call
from ..tools.tool import ToolError
from ..usage import Usage

_STOCK = {"bolts": 120, "nuts": 75, "washers": 310, "screws": 42, "rivets": 9}


def count_stock(item: str) -> int:
    """Return how many of an item are in the warehouse."""
    if item not in _STOCK:
        raise ToolError(f"we stock only {', '.join(_STOCK)}")
    return _STOCK[item]


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def order_status(order: int) -> str:
    """Return the status of an order."""
    return f"order {order} is still being packed"


class Scene(NamedTuple):
    title: str
    goal: str
    script: Callable[[Request], Scripted]
    settings: dict[str, Any]
    breaks_a_handler: bool = False

    def agent(self, model: Model | None) -> Agent:
        scripted = FunctionModel(self.script, "scripted", Usage(120, 24), Prices(0.25, 2.0))
        return Agent(model or scripted, **self.settings)


def _add_up(request: Request) -> Scripted:
    results = [int(message.content) for message in request.messages if message.role == "tool"]
    if not results:
        return [call("count_stock", item="bolts"), call("count_stock", item="nuts")]
    if len(results) == 2:
        return call("add", a=results[0], b=results[1])
    return f"There are {results[-1]} bolts and nuts."


def _count_each(request: Request) -> Scripted:
    seen = "".join(f"{message.content}{message.tool_calls}" for message in request.messages)
    left = [item for item in _STOCK if f'"{item}"' not in seen]
    return call("count_stock", item=left[0]) if left else "Rivets are lowest, at 9."


_VERIFIED = Scene(
    "A verified run",
    "How many bolts and nuts do we have in all? Use the tools.",
    _add_up,
    {
        "name": "stock",
        "tools": [count_stock, add],
        "required_tools": ["count_stock"],
        "verifier": lambda run: str(_STOCK["bolts"] + _STOCK["nuts"]) in run.answer,
    },
)
SCENES = (
    _VERIFIED,
    Scene(
        "A long run is compressed",
        f"Count {', '.join(_STOCK)}, one call at a time. Which is lowest?",
        _count_each,
        {"name": "audit", "tools": [count_stock], "guardrails": Guardrails(max_context_messages=8)},
    ),
    Scene(
        "A guardrail stops a loop",
        "Keep checking order 7 until it has shipped.",
        lambda _: call("order_status", order=7),
        {"name": "tracker", "tools": [order_status], "guardrails": Guardrails(max_iterations=3)},
    ),
    Scene(
        "An answer that skipped its tool fails verification",
        "Without using a tool, guess how many screws we have.",
        lambda _: "I counted them: there are 500 screws.",
        {"name": "guesser", "tools": [count_stock], "required_tools": ["count_stock"]},
    ),
    _VERIFIED._replace(
        title="A broken handler is detached; the run goes on", breaks_a_handler=True
    ),
)
