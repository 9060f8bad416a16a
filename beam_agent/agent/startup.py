"""What has to be in place before a run's first step."""

from collections.abc import Callable
from contextvars import ContextVar

from ..events import ErrorType
from ..models.prices import prices_of
from ..tools.tool import Toolbox
from .state import Failure, RunState

start_hook: ContextVar[Callable[[RunState], None] | None] = ContextVar(
    "beam_agent.start_hook", default=None
)
"""Sees each run in this context start. Beam wraps its routes, to measure and replay the calls."""


async def start_up(state: RunState) -> None:
    """Read credentials, list remote tools, and make sure that a cost limit can be held."""
    agent, ledger = state.agent, state.ledger
    try:
        state.routes = [route.for_run() for route in state.routes]
        if hook := start_hook.get():
            hook(state)
        if agent._toolsets:
            listed = [tool for toolset in agent._toolsets for tool in await toolset.list_tools()]
            state.tools = Toolbox([*state.tools.values(), *listed])
            state.tools.require(agent.required_tools)
        if (ledger.capped or ledger.budgets) and ledger.limits_cost():
            for route in state.routes:
                if await prices_of(route.model) is None:
                    raise LookupError(
                        f"a cost limit needs a price for {route.name!r}; give the model `prices`"
                    )
    except Exception as error:
        raise Failure(ErrorType.STARTUP_FAILED, "the run could not start", error) from None
