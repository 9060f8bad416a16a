"""Charging one attempt to its run, the runs above it, and their shared budgets."""

import asyncio
from queue import SimpleQueue
from typing import Any

from .._runtime.bridge import Job
from ..agent.state import RunState
from ..models.policies import Route
from ..models.prices import Prices, known_prices, prices_of
from ..models.protocol import Request
from ..models.tokens import message_tokens
from ..usage import Usage
from .budget import Amount, Budget
from .limits import Breach
from .steps import ModelStep, WaitStep

_ASSUMED_OUTPUT_TOKENS = 4096
_PATIENCE_S = 0.05


class Bill:
    __slots__ = ("cost", "holds", "prices", "route", "state", "step", "tokens")
    step: ModelStep

    def __init__(self, state: RunState, route: Route) -> None:
        self.state = state
        self.route = route
        self.prices = known_prices(route.model) if route.priced else None
        self.holds: tuple[tuple[Budget, Any], ...] = ()
        self.tokens = self.cost = 0

    async def reserve(self) -> None:
        """Hold this attempt's likely size on each shared budget, or end the run."""
        state, model = self.state, self.route.model
        self.prices = await prices_of(model)
        output = getattr(model, "max_output_tokens", None) or _ASSUMED_OUTPUT_TOKENS
        amount = self._amount(Usage(state.prompt_tokens(), output))
        wait = WaitStep(state.iteration, "budget", state.elapsed_ms())
        for budget in state.ledger.budgets:
            hold = await budget.reserve(amount, state.ledger.deadline)
            if isinstance(hold, Breach):
                can_replay = getattr(model, "can_replay", None)
                if can_replay and await can_replay(Request(state.context, state.tools.specs)):
                    break
                raise state.reject(hold, "before_step")
            if hold is not None:
                self.holds += ((budget, hold),)
            state.check_time("before_step")
        wait.duration_ms = state.elapsed_ms() - wait.started_ms
        if wait.duration_ms >= 1:
            state.record(wait)

    def close(self, usage: Usage | None, received: int = 0) -> None:
        """Charge and record the attempt. What its usage leaves unknown, limits estimate.

        `received` is about how many tokens came before the attempt failed.
        """
        state, step = self.state, self.step
        state.on_interrupt = None
        if usage is not None:
            if usage.input_tokens is None or usage.output_tokens is None:
                if state.ledger.capped or state.ledger.budgets:
                    self.tokens, self.cost = self._amount(self._filled_in(usage, received))
            else:
                # The user's own prices come before a reported cost, and listed ones after it.
                unpriced = usage.cost_nano_usd is None or isinstance(self.prices, Prices)
                if self.prices is not None and unpriced:
                    usage = usage.costing(self.prices.cost(usage))
                self.tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0)
                self.cost = usage.cost_nano_usd or 0
            if usage.input_tokens and (state.limits.max_context_tokens or state.ledger.budgets):
                state.estimator().correct(state.context, usage.input_tokens)
            step.usage = usage
            state.ledger.charge(usage, self.tokens, self.cost)
            if step.replayed:  # The budgets were charged when the provider gave it.
                self.tokens = self.cost = 0
                for ledger in state.ledger.chain():
                    ledger.replayed += (usage,)
        state.record(step)

    def interrupt(self) -> None:
        """The run is ending with this attempt in flight, and the provider may still bill for it."""
        self.step.duration_ms = self.state.elapsed_ms() - self.step.started_ms
        self.close(Usage())
        if self.holds:  # A model that never returns must not keep the budget from other runs.
            Job(self._settle_late, SimpleQueue())

    async def _settle_late(self) -> None:
        await asyncio.sleep(_PATIENCE_S)
        await self.settle()

    async def settle(self) -> None:
        with self.state.ledger.lock:
            holds, self.holds = self.holds, ()
        for budget, hold in holds:
            await budget.account.settle(hold, Amount(self.tokens, self.cost))

    def _filled_in(self, usage: Usage, received: int) -> Usage:
        output = message_tokens(self.step.message) if self.step.message else received
        return Usage(
            usage.input_tokens or self.state.prompt_tokens(), usage.output_tokens or output
        )

    def _amount(self, usage: Usage) -> Amount:
        return Amount(usage.total_tokens or 0, self.prices.cost(usage) if self.prices else 0)
