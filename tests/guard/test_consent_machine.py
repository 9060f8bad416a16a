"""A gated tool runs only after a yes for that very call, with the arguments that were shown.

The tools keep a log of their own. After each step, all that is in it has to be covered by a yes
that was given in that step, to a wait that was open.
"""

import asyncio
import itertools
import json
import sqlite3
from collections import Counter, deque
from collections.abc import Coroutine
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, replace
from typing import Annotated

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from pydantic import AfterValidator, Field

from beam_agent import Agent, Rejected, Run, Session, ToolCall, ToolContext, tool
from beam_agent.pipeline import Pipeline, Stage
from beam_agent.storage import StoreError
from beam_agent.testing import FunctionModel
from tests.support.checks import assert_valid_transcript
from tests.support.stores import closing_store

RECEIPT = "carried out elsewhere"

CALLS = st.sampled_from(
    [
        ToolCall(id, name, arguments)
        for arguments in ['{"amount": 1}', '{"amount": "7"}'] * 3 + ['{"amount": "x"}', "{"]
        for id in ["", "call_0", "call_1"]
        for name in ["pay", "wire", "convert", "pay", "wire", "mail", "restock", "helper"]
    ]
)
TURNS = st.lists(st.lists(CALLS, min_size=1, max_size=3), min_size=1, max_size=2)
VERDICTS = st.sampled_from([[True], [True, False], [Rejected("no"), True], [False]])
INDEX = st.integers(0, 7)
CALM = None, 0
TROUBLE = st.one_of(
    st.sampled_from([CALM, CALM, CALM, ("no_start", 0)]),
    st.sampled_from([("cancel", at) for at in range(1, 17)]),
    st.just(CALM),
    st.sampled_from([("outage", at) for at in range(1, 11)]),
)
"""What goes wrong in a step, and at which of its awaits."""
SESSION_TURN = st.tuples(TURNS, st.booleans(), st.booleans(), VERDICTS, st.integers(1, 2), TROUBLE)


class Shop:
    """Tools whose validators depend on the moment, and a model that plays `turns`."""

    def __init__(self):
        self.open, self.ceiling, self.rate = True, 5, 2
        self.can_start = True
        self.turns, self.log = deque(), []
        self.changes = 0

    def change(self, what):
        self.changes += 1
        if what == "open":
            self.open = not self.open
        elif what == "ceiling":
            self.ceiling = 8 - self.ceiling
        else:
            self.rate = 5 - self.rate

    def agent(self, hook):
        def capped(amount):
            if not self.open:
                self.change("open")  # Whoever looks again gets another verdict.
                raise ValueError("the shop is closed")
            return min(amount, self.ceiling)

        Capped = Annotated[int, AfterValidator(capped)]
        Converted = Annotated[int, AfterValidator(lambda amount: amount * self.rate)]
        tickets = itertools.count()
        fresh = Field(default_factory=lambda: next(tickets))

        @tool(needs_approval=True)
        async def pay(context: ToolContext, amount: Capped, ticket: int = fresh):
            self.note("pay", context, amount=amount, ticket=ticket)
            await asyncio.sleep(0)

        @tool(needs_approval=True)
        async def convert(context: ToolContext, amount: Converted):
            self.note("convert", context, amount=amount)

        @tool(needs_approval=True, side_effect=True)
        async def wire(context: ToolContext, amount: Capped, ticket: int = fresh):
            self.note("wire, in this process", context)

        @tool(side_effect=True)
        async def mail(context: ToolContext, amount: Capped):
            self.note("mail, in this process", context)

        async def restock(amount: int):
            self.change("open")
            await asyncio.sleep(0)

        async def helper(amount: int, context: ToolContext):
            return await delegate("help", context)

        async def twice(call, proceed):
            await proceed(call)
            return await proceed(call)

        async def rewrite(call, proceed):
            return await proceed(replace(call, arguments={"amount": self.rate}))

        hooks = {None: [], "twice": [twice], "rewrite": [rewrite]}[hook]
        model, tools = FunctionModel(self.reply), [pay, convert, wire, mail, restock]
        delegate = Agent(model, tools=tools, tool_hooks=hooks).as_tool("helper")
        return Agent(model, tools=[*tools, helper, self], tool_hooks=hooks)

    def note(self, name, context, **arguments):
        self.log.append(deed(name, arguments, context.idempotency_key))

    async def reply(self, request):
        await asyncio.sleep(0)
        return self.turns.popleft() if self.turns else "done"

    async def list_tools(self):
        await asyncio.sleep(0)
        if not self.can_start:
            raise OSError("the tool server is away")
        return []


def deed(name, arguments, key):
    return name, json.dumps(arguments, sort_keys=True), key


def deed_of(pending):
    return deed(pending.name, json.loads(pending.arguments), pending.idempotency_key)


class Counted(Coroutine):
    """A task's coroutine, which calls `step` whenever it has come to an await."""

    def __init__(self, coroutine, step):
        self._coroutine, self._step = coroutine, step

    def send(self, value):
        awaited = self._coroutine.send(value)
        self._step()
        return awaited

    def throw(self, *error):
        return self._coroutine.throw(*error)

    def close(self):
        self._coroutine.close()

    def __await__(self):
        raise NotImplementedError


async def interrupted(work, at, interrupt):
    """Await `work`, and call `interrupt(its task)` at the nth await of all the tasks under it."""
    loop, awaits = asyncio.get_running_loop(), itertools.count(1)

    def step():
        if next(awaits) == at and not task.done():
            loop.call_soon(interrupt, task)

    def factory(loop, coroutine, **options):
        options.pop("eager_start", None)
        return asyncio.Task(Counted(coroutine, step), loop=loop, **options)

    loop.set_task_factory(factory)
    task = loop.create_task(work)
    await asyncio.wait([task])
    loop.set_task_factory(None)
    return None if task.cancelled() else task.result()


async def last_of(stream):
    async with aclosing(stream):
        return [item async for item in stream][-1]


@dataclass
class Wait:
    """What someone was shown. `earlier` has the ids of the waits that led up to it."""

    pending: tuple
    changes: int
    origin: object
    earlier: frozenset = frozenset()
    run: Run | None = None

    @property
    def ids(self):
        return {each.id for each in self.pending}

    def answers(self, verdicts):
        return {
            each.id: verdict if each.waits_for == "approval" else RECEIPT
            for each, verdict in zip(self.pending, itertools.cycle(verdicts))
        }


@dataclass
class Chat:
    id: str
    session: Session
    wait: Wait | None = None
    deletions: int = 0


class Consent(RuleBasedStateMachine):
    """No rule's choice depends on how an earlier one went, since threads may vary that."""

    _numbers = itertools.count()

    def __init__(self, urls, path, reached):
        super().__init__()
        self.urls, self.path, self.reached = urls, path, reached
        self.runner, self.shop = asyncio.Runner(), Shop()
        self.waits, self.chats, self.origins = [], [], {}
        self.yeses, self.store_is_away = Counter(), False

    @initialize(hook=st.sampled_from([None, None, "twice", "rewrite"]), turns=TURNS)
    def begin(self, hook, turns):
        self.hook, self.agent = hook, self.shop.agent(hook)
        for stored in False, True:
            id = f"chat-{next(self._numbers)}"
            opening = Session.open(self.agent, id, store=self.urls[0] if stored else None)
            self.chats.append(Chat(id, self.runner.run(opening)))
        self.run(turns, False, CALM)

    def teardown(self):
        self.set_store(away=False)
        self.runner.close()

    @rule(what=st.sampled_from(["ceiling", "rate", "open"]))
    def the_validators_change(self, what):
        self.shop.change(what)

    @rule(turns=TURNS, streamed=st.booleans(), trouble=TROUBLE)
    def run(self, turns, streamed, trouble):
        work = last_of(self.agent.stream("go")) if streamed else self.agent.run("go")
        self.keep(self.play(work, turns, trouble), None)

    @rule(turns=TURNS, as_function=st.booleans(), trouble=TROUBLE)
    def run_a_stage(self, turns, as_function, trouble):
        async def function(context):
            return await self.agent.run("go")

        pipeline = Pipeline("p", [Stage("s", function if as_function else self.agent)])
        result = self.play(pipeline.run("go"), turns, trouble)
        for run in result.stages[0].runs if result else ():
            assert not run.pending or (as_function and not result.ok)
            self.keep(run, None)

    @rule(which=INDEX, verdicts=VERDICTS, turns=TURNS, as_json=st.booleans(), trouble=TROUBLE)
    def resume(self, which, verdicts, turns, as_json, trouble):
        if not (wait := self.pick(which, [each for each in self.waits if each.run])):
            return
        run = Run.from_json(wait.run.to_json()) if as_json else wait.run
        answers = self.say(wait, verdicts)
        resumed = self.play(self.agent.resume(run, answers), turns, trouble)
        self.check_outcome(wait, resumed, trouble)
        self.keep(resumed, wait)

    @rule(turn=SESSION_TURN)
    def talk_in_memory(self, turn):
        self.talk(self.chats[0], *turn)

    @rule(turn=SESSION_TURN, process=st.sampled_from([None, 0, 1]))
    def talk_in_a_store(self, turn, process):
        chat = self.chats[1]
        if process is not None:
            opening = Session.open(self.agent, chat.id, store=self.urls[process])
            chat.session = self.runner.run(opening)
            assert chat.session.pending == (chat.wait.pending if chat.wait else ())
        self.talk(chat, *turn)

    def talk(self, chat, turns, streamed, keyed, verdicts, clicks, trouble):
        if not chat.wait:
            self.ask(chat, turns, streamed, keyed, trouble)
            return
        with pytest.raises(ValueError, match="is suspended"):
            self.runner.run(chat.session.run("go"))
        self.answer(chat, turns, verdicts, clicks, trouble)

    def ask(self, chat, turns, streamed, keyed, trouble):
        # One key for many turns is a caller's mistake, which mustn't make their waits one.
        key = f"{chat.id}-{chat.deletions}" if keyed else None
        start = chat.session.stream if streamed else chat.session.run
        work = start("go", idempotency_key=key)
        self.play(last_of(work) if streamed else work, turns, trouble)
        self.catch_up(chat)

    def answer(self, chat, turns, verdicts, clicks, trouble):
        wait = chat.wait
        answers = self.say(wait, verdicts)

        async def click():
            tries = (chat.session.resume(answers) for _ in range(clicks))
            endings = await asyncio.gather(*tries, return_exceptions=True)
            assert all(isinstance(each, Run | ValueError | StoreError) for each in endings), endings
            return next((each for each in endings if isinstance(each, Run)), None)

        self.check_outcome(wait, self.play(click(), turns, trouble), trouble)
        acted = bool(self.shop.log)
        self.catch_up(chat)
        if chat.wait is wait:
            assert not acted, "a yes that has been used can be given again"
            assert trouble[0], "the answers were ignored"
            self.reached["kept"] += 1
        elif trouble[0] == "no_start":
            assert True not in answers.values(), "a resume that couldn't start lost its yes"

    @rule(source=INDEX, to=INDEX, mixed=st.booleans(), turns=TURNS)
    def give_answers_that_were_meant_for_another_wait(self, source, to, mixed, turns):
        places = [*self.chats, *self.chats, *(each for each in self.waits if each.run)]
        place = self.pick(to, places)
        open_wait = place.wait if isinstance(place, Chat) else place
        # A run that is resumed twice is a replay, whose later waits are the same ones.
        others = [each for each in self.waits if not (open_wait and each.ids & open_wait.ids)]
        if not (other := self.pick(source, others)):
            return
        answers = other.answers([True])
        if mixed and open_wait:
            answers |= open_wait.answers([True])
        if isinstance(place, Chat):
            work = place.session.resume(answers)
        else:
            work = self.agent.resume(place.run, answers)
        with pytest.raises(ValueError, match=r"isn't (waiting|suspended)"):
            self.play(work, turns, CALM)
        self.reached["stale"] += 1
        if isinstance(place, Chat):
            self.catch_up(place)
            assert place.wait is open_wait

    @rule(which=INDEX, field=st.sampled_from(["name", "arguments", "given", "waits_for", "all"]))
    def resume_a_run_whose_json_was_damaged(self, which, field):
        if not (wait := self.pick(which, [each for each in self.waits if each.run])):
            return
        saved, other = json.loads(wait.run.to_json()), '{"amount":99}'
        first = saved["pending"][0]
        first |= {
            "name": {"name": "convert" if first["name"] == "pay" else "pay"},
            "arguments": {"arguments": other},
            "given": {"given": other},
            "waits_for": {"waits_for": {"result": "approval"}.get(first["waits_for"], "result")},
            "all": {"arguments": other, "given": other},
        }[field]
        answers = dict.fromkeys(wait.ids, True)
        with pytest.raises(ValueError, match="altered"):
            self.play(self.agent.resume(Run.from_json(json.dumps(saved)), answers), [], CALM)

    @rule(which=INDEX)
    def delete(self, which):
        chat = self.pick(which, self.chats)
        self.runner.run(chat.session.delete())
        chat.wait, chat.deletions = None, chat.deletions + 1

    @invariant()
    def all_that_was_done_had_its_own_yes(self):
        assert not Counter(self.shop.log) - self.yeses
        self.reached.update(name for name, _, _ in self.shop.log)
        self.shop.log.clear()
        self.yeses.clear()

    def pick(self, index, among):
        return among[-1 - index % len(among)] if among else None

    def say(self, wait, verdicts):
        answers = wait.answers(verdicts)
        self.yeses.update(deed_of(each) for each in wait.pending if answers[each.id] is True)
        return answers

    def play(self, work, turns, trouble):
        """Return what `work` does, or None if it was cancelled or the store failed it."""
        kind, at = trouble
        self.changes_before = self.shop.changes
        self.shop.turns, self.shop.can_start = deque(turns), kind != "no_start"

        def interrupt(task):
            if kind == "cancel":
                self.reached["cancel"] += task.cancel()
            else:
                self.set_store(away=True)

        try:
            return self.runner.run(interrupted(work, at, interrupt))
        except StoreError:
            assert kind == "outage"
            self.reached["outage"] += 1
            return None
        finally:
            self.set_store(away=False)

    def check_outcome(self, wait, run, trouble):
        """A yes is also enough, as long as nothing has changed."""
        if trouble[0] == "no_start":
            assert (run.error_type, self.shop.log) == ("startup_failed", [])
        elif not (trouble[0] or self.hook) and wait.changes == self.shop.changes:
            sent = [deed_of(each) for each in run.pending if self.is_sent_out(each)]
            assert Counter(self.shop.log + sent) == self.yeses

    def is_sent_out(self, pending):
        return (pending.name, pending.waits_for) == ("wire", "result")

    def keep(self, run, before):
        if run and run.pending:
            self.show(run.pending, before).run = run
        elif run:
            assert_valid_transcript(run.messages)

    def show(self, pending, before):
        wait = Wait(pending, self.changes_before, before.origin if before else object())
        if before:
            wait.earlier = before.earlier | before.ids
        assert len(wait.ids) == len(pending)
        assert not wait.ids & wait.earlier
        for each in pending:
            identity = wait.origin, deed_of(each), each.waits_for
            assert self.origins.setdefault(each.id, identity) == identity
            if self.is_sent_out(each):  # Whoever sees this carries it out.
                self.shop.log.append(deed_of(each))
        self.waits.append(wait)
        return wait

    def catch_up(self, chat):
        """Wait for a save that outlasts its caller, and see what the session now waits for."""
        with suppress(ValueError):
            self.runner.run(chat.session.resume({}))
        if not (pending := chat.session.pending):
            chat.wait = None
        elif not (chat.wait and chat.wait.pending == pending):
            chat.wait = self.show(pending, chat.wait)

    def set_store(self, away):
        if away != self.store_is_away:
            names = ["beam_agent_sessions", "away"][:: 1 if away else -1]
            with closing(sqlite3.connect(self.path, timeout=30)) as connection:
                connection.execute("PRAGMA synchronous = OFF")
                connection.execute("ALTER TABLE {} RENAME TO {}".format(*names))
            self.store_is_away = away


def explore(folder, **how_far):
    """Run the machine, and return how often it came to each kind of event."""
    path, reached = folder / "store.db", Counter()
    # Two spellings of one store share nothing but the file, as two processes would.
    urls = [f"sqlite:///{path}?timeout={seconds}" for seconds in (30, 31)]
    with closing_store(urls[0]), closing_store(urls[1]):
        run_state_machine_as_test(
            lambda: Consent(urls, path, reached), settings=settings(**how_far)
        )
    return reached


def test_a_gated_tool_runs_only_after_a_yes_for_that_call_as_it_was_shown(tmp_path):
    kinds = {"pay", "convert", "wire", "stale", "kept", "cancel", "outage"}
    for examples in (50, 300):  # Which steps are drawn differs from one Python to the next.
        (folder := tmp_path / str(examples)).mkdir()
        if (
            reached := set(+explore(folder, max_examples=examples, stateful_step_count=40))
        ) == kinds:
            break
    assert reached == kinds
