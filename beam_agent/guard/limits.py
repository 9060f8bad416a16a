"""The limits on a run, and the checks that hold it to them."""

import json
from dataclasses import dataclass, fields
from hashlib import blake2b
from typing import NamedTuple

from .._checks import check_count, check_number
from ..events import GUARDRAILS
from ..messages import ToolCall

MS = 1_000_000


@dataclass(frozen=True, kw_only=True, slots=True)
class Guardrails:
    """Limits on one run. Zero is a valid limit; those that default to None are off.

    A negative limit raises `ValueError`, and one of the wrong type `TypeError`.
    """

    max_iterations: int = 25
    """Model turns."""
    max_tool_calls: int = 100
    """Tool calls. If one call of a turn is over the limit, none of them runs."""
    max_execution_time_ms: int = 300_000
    """Milliseconds after which no model call or tool call starts."""
    timeout_grace_ms: int = 1_000
    """Further milliseconds after which the run returns, whatever is still running."""
    max_context_messages: int = 200
    """Messages sent to the model, the instructions included. More are compressed."""
    summary_char_limit: int = 4_000
    """Characters in the summary that compression writes."""
    max_tool_result_chars: int = 50_000
    """Characters of a tool's result that the model sees. It gets a longer one's head and tail."""
    max_parallel_tools: int = 16
    """Tool calls that run at once."""
    max_output_retries: int = 2
    """How often an invalid typed answer goes back to the model."""
    max_repairs: int = 0
    """How often an answer that failed verification goes back to the model."""
    max_context_tokens: int | None = None
    """Estimated tokens sent to the model in one request. More are compressed."""
    max_total_tokens: int | None = None
    """Input and output tokens of the run and its children."""
    max_cost_usd: float | None = None
    """US dollars for the run and its children. It needs a price for each model."""
    max_repeats: int | None = None
    """How often a tool call may recur with the same arguments and the same result."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                check = check_number if field.name == "max_cost_usd" else check_count
                check(field.name, value)


class Breach(NamedTuple):
    """A limit that has been reached, in the unit that `events.GUARDRAILS` gives it.

    `tokens_over` is how much shorter a refused call's prompt would have to be, if that could help.
    A call that `never_fits` would be refused even if nothing had been spent.
    """

    guardrail: str
    observed: int
    limit: int
    budget: str | None = None
    budget_key: str | None = None
    tokens_over: int | None = None
    never_fits: bool = False

    def __str__(self) -> str:
        unit = GUARDRAILS[self.guardrail].unit
        amounts = f"{self.observed} against a limit of {self.limit}"
        cause = self.guardrail + (f" of the budget {self.budget!r}" if self.budget else "")
        return f"{cause} stopped the run: {amounts}" + f" ({unit})" * (unit != "count")


def before_turn(limits: Guardrails, iterations: int, repeats: int) -> Breach | None:
    if iterations >= limits.max_iterations:
        return Breach("max_iterations", iterations, limits.max_iterations)
    if repeats and limits.max_repeats is not None and repeats >= limits.max_repeats:
        return Breach("max_repeats", repeats, limits.max_repeats)
    return None


def before_call(limits: Guardrails, admitted: int) -> Breach | None:
    limit = limits.max_tool_calls if limits.max_parallel_tools else 0
    return Breach("max_tool_calls", admitted, limit) if admitted >= limit else None


def fingerprint(call: ToolCall, result: str) -> str:
    """Return the same text for the same call and result, however the arguments were laid out."""
    try:
        arguments = json.dumps(json.loads(str(call.arguments)), sort_keys=True)
    except (ValueError, RecursionError):
        arguments = str(call.arguments)
    return digest(call.name, arguments, result)


def call_key(run_key: str, iteration: int, index: int, call: ToolCall) -> str:
    """Return the idempotency key of a turn's call at `index`."""
    return digest(run_key, iteration, index, fingerprint(call, ""))


def digest(*parts: object) -> str:
    return blake2b(json.dumps(parts).encode(), digest_size=16).hexdigest()
