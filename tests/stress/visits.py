"""What one user does: a goal through some interface, and answers that repeat and go stale."""

import asyncio
import json
from contextlib import aclosing, suppress
from time import monotonic

from beam_agent import Rejected, Run, Session
from beam_agent.sessions import SessionStateError
from beam_agent.storage import StoreError
from tests.support.checks import MARKER, assert_valid_transcript

from .records import charge

ESTIMATES_MAY_MISS_BY = 100


def goal_of(visit):
    return f"{MARKER} visit#{visit.number}"


class User:
    def __init__(self, visit, agent, dice):
        self.visit, self.agent, self.dice = visit, agent, dice

    async def run(self):
        started, limits = monotonic(), self.agent.guardrails
        run = await self.agent.run(goal_of(self.visit))
        if run.error_type == "execution_timeout":
            allowed_s = (limits.max_execution_time_ms + limits.timeout_grace_ms) / 1000
            self.visit.late_s = monotonic() - started - allowed_s
        return await self._see_through(self._checked(run))

    async def stream(self):
        async with aclosing(self.agent.stream(goal_of(self.visit))) as items:
            run = [item async for item in items][-1]
        return await self._see_through(self._checked(run))

    async def converse(self):
        """Others use a stored session too, and may answer for this user or leave it suspended."""
        store, id = self.visit.session or (None, "alone")
        session = await Session.open(self.agent, id, store=store)
        await self._answer_session(session)
        self.visit.goal = "sent"
        try:
            run = self._checked(await session.run(goal_of(self.visit)))
        except SessionStateError:
            return "session was suspended"
        self.visit.goal = "returned"
        if self.dice.random() < 0.8:
            run = await self._answer_session(session) or run
        if store is None:
            assert charge(session.metrics) == self.visit.returned
        return ending_of(run)

    async def _see_through(self, run):
        stale = None
        while run.pending:
            run = Run.from_json(run.to_json())
            if stale:
                with suppress(ValueError):
                    await self.agent.resume(run, stale)
                    raise AssertionError("answers to an earlier wait were taken")
                self.visit.refused_answers += 1
            stale = self._answers(run.pending)
            run = self._checked(await self.agent.resume(run, stale))
        return ending_of(run)

    async def _answer_session(self, session):
        """Send each set of answers twice at once, as a double click does, and again later."""
        run = None
        while session.pending:
            answers = self._answers(session.pending)
            async with asyncio.TaskGroup() as group:
                clicks = [group.create_task(self._resume(session, answers)) for _ in range(2)]
            runs = [*(click.result() for click in clicks), await self._resume(session, answers)]
            taken = [each for each in runs if each and each.iterations]
            assert len(taken) <= 1, "the same answers were taken twice"
            if not taken:
                break
            run = taken[0]
        return run

    async def _resume(self, session, answers):
        try:
            return self._checked(await session.resume(answers))
        except ValueError as error:
            # A neighbour may have left the session waiting under a budget that this user lacks.
            expected = "isn't waiting" in str(error) or "pass it again as `budget`" in str(error)
            assert isinstance(error, SessionStateError) or expected, error
            self.visit.refused_answers += 1
        except StoreError as error:
            self.note_failed_store(error)

    def note_failed_store(self, error):
        assert MARKER not in repr(error), "the store's password is in an error"
        self.visit.store_errors.append(str(error))

    def _answers(self, pending):
        answers = {c.id: self.dice.choice([True, True, False, Rejected(MARKER)]) for c in pending}
        for call in pending:
            if answers[call.id] is True:
                shown = json.loads(call.arguments)
                self.visit.approved[call.id] = shown["text"], shown["cents"]
        return answers

    def _checked(self, run):
        limits = self.agent.guardrails
        self.visit.returned += charge(run.usage)
        assert [run.ok, run.error_type is not None, bool(run.pending)].count(True) == 1
        assert run.error_type != "startup_failed", run.error
        if run.error_type == "runner_crashed" and "the budget failed" in run.error:
            self.note_failed_store(run.error)
        elif run.error_type == "runner_crashed":
            assert "'crash' raised" in run.error, run.traceback
        assert run.iterations <= limits.max_iterations and run.tool_calls <= limits.max_tool_calls
        assert charge(run.usage) <= limits.max_total_tokens + ESTIMATES_MAY_MISS_BY
        results = [message.content for message in run.new_messages if message.role == "tool"]
        assert all(len(result) <= limits.max_tool_result_chars for result in results)
        if not run.pending:
            assert_valid_transcript(run.messages)
        return run


def ending_of(run):
    return str(run.error_type or ("suspended" if run.pending else "ok"))
