"""What the provider may bill is charged once: to the run, its ancestors and their budgets."""

import asyncio
from collections import Counter

from sqlalchemy import text

from beam_agent.storage import Store

from .plan import TIGHT

ESTIMATES_WITHIN = 4
TIGHT_MAY_BE_PASSED_BY = 200  # Prompts are estimated.
EXPORTS = "on spans", "in OpenTelemetry metrics", "in defined metrics"


def problems(round, books):
    for visit in round.visits:
        requests = books.get(visit.number, [])
        if not agree(visit, requests):
            yield f"the provider's books have {requests} for {visit}"
        returned_all = visit.ending not in ("cancelled", "raised") and not visit.store_errors
        if visit.recorded != visit.charged or (returned_all and visit.returned != visit.charged):
            yield f"the runs' totals aren't those of their attempts: {visit}"
    for report in round.reports:
        for name, spent in report.spent.items():
            yield from _check_budget(name, spent, report.visits)
        reported = sum(tokens for visit in report.visits for tokens, _ in visit.attempts)
        # A forked child's counters start from its parent's totals.
        for place in EXPORTS[:1] if report.role == "forked" else EXPORTS:
            if (exported := report.counts[f"tokens {place}"]) != reported:
                yield f"{report.role} has {exported} tokens {place}, and was charged {reported}"
    for name, budget in round.plan.stored_budgets(round.number).items():
        yield from _check_budget(name, asyncio.run(budget.spent_tokens()), round.visits)
    if held := Store(round.plan.store).read_sync(lambda db: _holds(db, round.number)):
        yield f"no call is in flight, but budgets still hold {held}"


def _holds(connection, round):
    query = "SELECT budget, tokens FROM beam_agent_budget_holds WHERE budget LIKE :round"
    return connection.execute(text(query), {"round": f"%-{round}"}).all()


def agree(visit, requests):
    """Pair attempts with requests: by their tokens where reported, and the rest by number."""
    exact = Counter(tokens for tokens, estimated in visit.attempts if tokens and not estimated)
    estimates = sorted(sum(attempt) for attempt in visit.attempts if attempt[1])
    billed = Counter(tokens for kind, tokens in requests if kind != "free")
    if exact - billed:
        return False
    unreported = sorted((billed - exact).elements())
    if len(estimates) < len(unreported) or sum(estimates) * ESTIMATES_WITHIN < sum(unreported):
        return False
    if visit.disturbed:  # It couldn't know whether a request arrived, or would have been refused.
        return True
    whole = Counter(tokens for kind, tokens in requests if kind == "whole")
    fair = sum(estimates) <= ESTIMATES_WITHIN * sum(unreported)
    paired = len(visit.attempts) == len(requests) and len(estimates) == len(unreported)
    return fair and paired and not whole - exact


def _check_budget(name, spent, visits):
    if spent != (charged := sum(visit.charged for visit in visits if visit.budget == name)):
        yield f"the budget '{name}' has spent {spent}, and its runs {charged}"
    if name.startswith("tight") and spent > TIGHT + TIGHT_MAY_BE_PASSED_BY:
        yield f"the budget '{name}' has spent {spent} of {TIGHT}"
