"""The run that a request belongs to, and how that run notes requests that aren't model calls."""

from contextvars import Context, copy_context
from functools import lru_cache
from typing import NamedTuple

import httpx2

from .._runtime.notices import divert
from ..guard.inheritance import find_sponsor, inherited_budgets
from ..guard.spans import Abandoned, Span, current
from ..models.tab import current_tab
from ..usage import UNKNOWN
from .formats import Path
from .requests import may_cost, model_path
from .watch import Watch, watching

_log = divert("beam_agent.budgets")


class Place(NamedTuple):
    """Where a request is made: in which run of another library's, if any, and in which span."""

    watch: Watch | None
    span: Span | None

    @staticmethod
    def here(pinned: Watch | None) -> "Place":
        watch, span = watching.get(), Span.enclosing()
        if pinned and watch is None:
            watch, span = pinned, pinned.scope.span
        if watch and watch.scope.stopped and watch.scope.seconds_to_timeout() <= 0:
            # The code has caught every refusal until its time ran out. This is no `Exception`.
            raise Abandoned
        belongs = watch and (watch.closed or watch.scope.span is span)
        return Place(watch if belongs else None, span)

    @property
    def is_billed(self) -> bool:
        """Whether it is inside a model of the user's own, whose reply is what the run is billed."""
        tab = current_tab.get()
        return tab is not None and tab.owner is self.span and not tab.closed

    def guarded_path(self, request: httpx2.Request) -> Path | None:
        """Return None for a request that is to pass untouched."""
        path = model_path(request)
        if path is None or self.is_billed:
            return None
        limited = path.format.is_turn or (self.span and self.span.ledger.allowances)
        stopped = self.watch and self.watch.scope.stopped
        return path if limited or stopped or inherited_budgets() else None

    def note_other(self, request: httpx2.Request) -> None:
        """Mark the usage as incomplete if a request that passes untouched may cost something."""
        if not may_cost(request) or self.is_billed:
            return
        if (sponsor := find_sponsor(self.span)) and sponsor.limits_cost():
            _warn_of_unknown_cost(request.url.host)
        if self.span and self.watch:
            self.watch.scope.note_unmetered()
        elif self.span:
            self.span.ledger.note(UNKNOWN, replayed=False)

    def context(self) -> Context:
        """Copy the caller's context, and put back the run that a plain thread has lost."""
        context = copy_context()
        if self.watch:
            context.run(current.set, self.span)
            context.run(watching.set, self.watch)
        return context


@lru_cache(maxsize=256)  # Once for each host.
def _warn_of_unknown_cost(host: str) -> None:
    _log.warning(
        "a request to %s is of no kind that can be metered, so what it costs is unknown, "
        "and the limit on cost that it was made under leaves it out",
        host,
    )
