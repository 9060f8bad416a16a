"""What a run or a stage may spend, and has spent. Nested work answers to every ledger above it."""

import math
from collections.abc import Iterator
from threading import RLock
from typing import TYPE_CHECKING, Any

from ..telemetry import unique_id
from ..usage import Usage, total
from .limits import Breach, overspent

if TYPE_CHECKING:
    from .budget import Budget


class Ledger:
    """`tokens` and `cost` (in nano-USD) include estimates for unknown usage; `usages` doesn't.

    `deadline` is on the `monotonic_ns` clock.
    """

    __slots__ = (
        "_agent",
        "_ids",
        "budgets",
        "capped",
        "cost",
        "deadline",
        "lock",
        "max_cost",
        "max_tokens",
        "parent",
        "replayed",
        "runs_inside",
        "tokens",
        "usages",
    )

    def __init__(
        self,
        parent: "Ledger | None",
        agent: str | None = None,
        deadline: float = math.inf,
        max_tokens: int | None = None,
        max_cost: int | None = None,
        budget: "Budget | None" = None,
    ) -> None:
        self.parent = parent
        self.lock = RLock()
        self.runs_inside: set[Ledger] = set()
        self.deadline = deadline
        self.max_tokens = max_tokens
        self.max_cost = max_cost
        self.capped = max_tokens is not None or max_cost is not None
        self.budgets: tuple[Budget, ...] = ()
        self.tokens = self.cost = 0
        self.usages: list[Usage] = []
        self.replayed: tuple[Usage, ...] = ()
        self._agent = agent
        self._ids: dict[str, Any] | None = None
        if parent is not None:
            self.deadline = min(deadline, parent.deadline)
            self.capped |= parent.capped
            self.budgets = parent.budgets
        if budget is not None:
            self.budgets = budget.among(self.budgets)

    def ids(self) -> dict[str, Any]:
        """Return the metadata that all of this work's events carry."""
        if self._ids is None:
            parent = self.parent and self.parent.ids()["run_id"]
            self._ids = {"run_id": unique_id(), "parent_run_id": parent, "agent": self._agent}
        return self._ids

    def chain(self) -> Iterator["Ledger"]:
        ledger: Ledger | None = self
        while ledger is not None:
            yield ledger
            ledger = ledger.parent

    def charge(self, usage: Usage, tokens: int, cost: int) -> None:
        self.usages.append(usage)
        self.tokens += tokens
        self.cost += cost
        if self.parent is not None:
            self.parent.charge(usage, tokens, cost)

    def usage(self) -> Usage:
        """Return the total so far. What a run that is still going on will use is unknown."""
        return total([*self.usages, Usage()] if self.runs_inside else self.usages)

    def billed(self) -> Usage:
        """Return the total less the replies that were replayed, which events must not repeat."""
        usages = self.usages.copy()
        for usage in self.replayed:
            usages.remove(usage)
        return total(usages)

    def breach(self) -> Breach | None:
        """Return the first limit on spending, from here upwards, that has been reached."""
        found = (overspent(x.tokens, x.cost, x.max_tokens, x.max_cost) for x in self.chain())
        return next(filter(None, found), None)

    def limits_cost(self) -> bool:
        return any(ledger.max_cost is not None for ledger in self.chain()) or any(
            budget.max_cost_usd is not None for budget in self.budgets
        )
