"""What has to be in place before a run's first step."""

from collections.abc import Callable
from contextvars import ContextVar

from ..events import ErrorType
from ..models.policies import Route
from ..models.prices import prices_of
from .state import Failure, RunState
from .tools import Toolbox

route_hook: ContextVar[Callable[[list[Route]], list[Route]] | None] = ContextVar(
    "beam_agent.route_hook", default=None
)
"""Stands between each run in this context and its models, as Beam's replay cache does."""


async def start_up(state: RunState) -> None:
    """Read credentials, list remote tools, and make sure that a cost limit can be held."""
    agent, ledger = state.agent, state.ledger
    try:
        state.routes = [route.for_run() for route in state.routes]
        if hook := route_hook.get():
            state.routes = hook(state.routes)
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
