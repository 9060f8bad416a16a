"""No stored turn is saved twice, or lost unless an outage is reported to have lost it."""

import asyncio
from collections import Counter, defaultdict

from beam_agent import Agent, Session
from beam_agent.testing import ScriptedModel
from tests.support.checks import assert_valid_transcript

from .records import charge
from .visits import goal_of


def problems(round):
    by_session = defaultdict(list)
    lost_untold = 0
    for visit in round.visits:
        if visit.store_errors and not (
            _needs_the_store(round, visit) and round.met_an_outage(visit)
        ):
            yield f"the store failed outside any outage: {visit}, with faults at {round.windows}"
        if visit.session:
            by_session[visit.session].append(visit)
    for session, visits in zip(asyncio.run(_open(by_session)), by_session.values(), strict=True):
        goals = Counter(message.content for message in session.messages if message.role == "user")
        certain = [visit for visit in visits if not _save_may_have_failed(round, visit)]
        for visit in visits:
            began = visit.goal in ("begun", "returned")
            owed = visit.goal == "returned" or (began and visit in certain)
            if not owed <= goals[goal_of(visit)] <= began:
                yield f"a goal was saved {goals[goal_of(visit)]} times: {visit}"
            lost_untold += began and not goals[goal_of(visit)] and not visit.store_errors
        least, most = (sum(visit.charged for visit in some) for some in (certain, visits))
        if not least <= charge(session.metrics) <= most:
            yield f"{session} has {charge(session.metrics)} tokens, not {least} to {most}: {visits}"
        try:
            assert_valid_transcript(session.context if not session.pending else [])
        except (AssertionError, ValueError):
            if certain == visits:  # Otherwise a resume may be unsaved, until the next turn.
                yield f"{session} has calls and results that don't pair"
    if lost_untold > (logged := round.count("turns logged as unsaved")):
        yield f"{lost_untold} turns were lost with no error to their callers, and {logged} logged"


def _needs_the_store(round, visit):
    return "stored" in (visit.budget or "") or round.plan.store in (visit.session or ())


def _save_may_have_failed(round, visit):
    """A cancelled visit has no caller left to tell, so its loss is only logged."""
    at_risk = visit.session[0] == round.plan.store and round.met_an_outage(visit)
    return visit.store_errors or (visit.ending == "cancelled" and at_risk)


async def _open(sessions):
    agent = Agent(ScriptedModel(["unused"]))
    return [await Session.open(agent, id, store=store) for store, id in sessions]
