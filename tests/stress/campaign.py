"""One round of concurrent runs under faults, and the checks on it."""

import asyncio
import json
import random
import time
import urllib.request
from collections import Counter
from contextlib import aclosing, suppress

from beam_agent import Session, telemetry
from tests.support.checks import MARKER, assert_valid_transcript

from . import agents
from .observers import Observers, current_run

LARGEST_REPLY = 80


def server_tokens(root):
    with urllib.request.urlopen(f"{root}/ledger", b"{}", timeout=60) as response:
        return Counter({int(run): tokens for run, tokens in json.load(response).items()})


def check_limits(run, limits):
    assert run.ok != (run.error_type is not None)
    assert run.error_type != "runner_crashed" or "'crash' raised" in run.error, run.traceback
    assert run.iterations <= limits.max_iterations and run.tool_calls <= limits.max_tool_calls
    assert (run.usage.total_tokens or 0) < limits.max_total_tokens + LARGEST_REPLY
    results = [message.content for message in run.new_messages if message.role == "tool"]
    assert all(len(result) <= limits.max_tool_result_chars for result in results)
    assert_valid_transcript(run.messages)


class Round:
    def __init__(self, root, folder, seed, numbers, concurrency):
        self.root, self.folder, self.seed = root, folder, seed
        self.numbers, self.concurrency = numbers, concurrency
        self.agents = agents.every_kind(f"{root}/v1")
        self.endings = Counter()
        self.returned = {}
        self.undisturbed = []
        self.sessions = {}
        self.in_flight = self.peak = 0
        self.lag_s = self.lateness_s = 0.0

    def play(self):
        with Observers(self.folder / "history.db") as seen:
            asyncio.run(self._all_runs())
        sent, recorded = server_tokens(self.root), seen.tokens_by_run
        assert not seen.problems, seen.problems[:3]
        assert self.endings.total() == len(self.numbers)
        assert not seen.open_spans and seen.counts["spans begun"] == seen.counts["spans"]
        assert all(recorded[number] == tokens for number, tokens in self.returned.items())
        assert all(recorded[number] == tokens for number, tokens in self.sessions.items())
        # A run that gave up on a reply never learned what the server had counted for it.
        assert all(recorded[number] == sent[number] for number in self.undisturbed)
        assert all(tokens <= sent[number] for number, tokens in recorded.items())
        for place in ("on spans", "in OpenTelemetry metrics", "in defined metrics"):
            assert seen.counts[f"tokens {place}"] == recorded.total(), place
        # A run needs a few turns of the loop to end, and each may take as long as the worst did.
        assert self.lateness_s <= 5 * self.lag_s + 0.1, (self.lateness_s, self.lag_s)
        return recorded.total()

    async def _all_runs(self):
        queue = iter(self.numbers)

        async def work():
            for number in queue:
                await self._one_run(number)

        async with asyncio.TaskGroup() as group:
            watcher = group.create_task(self._watch())
            await asyncio.gather(*(work() for _ in range(self.concurrency)))
            watcher.cancel()
        await asyncio.sleep(0.1)
        assert asyncio.all_tasks() == {asyncio.current_task()}, asyncio.all_tasks()

    async def _watch(self):
        """Measure the loop's lag, and keep attaching a handler that raises."""
        while True:
            with telemetry.attach("saboteur", "beam_agent.tool.*", lambda e, m, d: 1 / 0):
                started = time.monotonic()
                await asyncio.sleep(0.05)
                self.lag_s = max(self.lag_s, time.monotonic() - started - 0.05)

    async def _one_run(self, number):
        dice = random.Random(f"{self.seed} {number}")
        agent = dice.choice(self.agents)
        interface = dice.choices(["run", "stream", "session", "stored"], [80, 15, 4, 1])[0]
        current_run.set(number)
        task = asyncio.ensure_future(self._through(interface, agent, number))
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        if dice.random() < 0.1:
            for _ in range(dice.randrange(1, 30)):
                await asyncio.sleep(0)
            task.cancel()
        run = None
        with suppress(asyncio.CancelledError):
            run = await task
        self.in_flight -= 1
        if run is None:
            self.endings["cancelled"] += 1
            return
        limits = agent.guardrails
        check_limits(run, limits)
        allowed_ms = limits.max_execution_time_ms + limits.timeout_grace_ms
        self.lateness_s = max(self.lateness_s, (run.duration_ms - allowed_ms) / 1000)
        self.endings[str(run.error_type or "ok")] += 1
        self.returned[number] = run.usage.total_tokens or 0
        if agent.name == "patient":
            self.undisturbed.append(number)

    async def _through(self, interface, agent, number):
        goal = f"{MARKER} run#{number}"
        if interface == "run":
            return await agent.run(goal)
        if interface == "stream":
            async with aclosing(agent.stream(goal)) as items:
                return [item async for item in items][-1]
        store = self.folder / "sessions.db" if interface == "stored" else None
        session = await Session.open(agent, str(number), store=store)
        run = await session.run(goal)
        self.sessions[number] = session.metrics.total_tokens or 0
        return run
