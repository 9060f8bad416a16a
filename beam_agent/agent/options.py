"""What can be set for one run."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..guard.limits import Guardrails
from ..messages import Message


class RunOptions(NamedTuple):
    """`deps` and `idempotency_key` are the caller's. The rest are for what embeds the runner."""

    deps: Any = None
    idempotency_key: str | None = None
    guardrails: Guardrails | None = None
    """Replaces the agent's."""
    can_suspend: bool = True
    earlier_messages: int = 0
    """How many messages of the conversation came before the history, and were folded away."""
    task: Message | None = None
    """A message of the history for compression to keep, in place of the goal."""
    on_start: Callable[[], Awaitable[None]] | None = None
    """Awaited once the run is able to start, before it calls a model or a tool."""
