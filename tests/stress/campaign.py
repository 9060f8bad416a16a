"""One round: two workers serve visits from one store, while each fault befalls them in turn."""

import random
import signal
import time
from contextlib import contextmanager

from .plan import NUMBERS_EACH
from .records import Report
from .workers import Worker

ROLES = "steady", "terminated", "forked"
OUTAGES = "PostgreSQL frozen", "PostgreSQL stopped", "PostgreSQL crashed"


class Round:
    """The steady worker lasts the whole campaign. The other is new each round, as in a deploy."""

    def __init__(self, plan, number, steady, postgres):
        self.plan, self.number, self.steady, self.postgres = plan, number, steady, postgres
        self.windows = {}

    def play(self):
        size, steady, started = self.plan.size, self.steady, time.monotonic()
        visits_before, lines_before = steady.progress.visits, steady.log.lines
        faults = [self._stall_the_log_and_fork, self._hoard]
        faults += [self._freeze, self._stop] if self.postgres else []
        dice = random.Random(f"{self.plan.seed} round {self.number}")
        dice.shuffle(faults)
        faults.insert(dice.randrange(len(faults) // 2, len(faults) + 1), self._terminate)
        with Worker(self.plan, "terminated") as self._other:
            self._serving = [steady, self._other]
            steady.tell("play", self.number, self._first("steady"), size.concurrency)
            self._other.tell("play", self.number, self._first("terminated"), size.concurrency // 4)
            for fault in faults:
                self._wait_for_health()
                fault()
            self._wait_for_health()
            steady.wait_for_visits(visits_before + size.visits - steady.progress.visits, "at last")
            steady.ask("finish")
        self.reports = [Report.take(self.plan.folder, role) for role in ROLES]
        self.visits = [visit for report in self.reports for visit in report.visits]
        steady.log.catch_up()
        self.log_lines = steady.log.lines - lines_before + self._other.log.lines
        self.log_problems = steady.log.problems + self._other.log.problems
        self.seconds = time.monotonic() - started

    def count(self, name):
        return sum(report.counts[name] for report in self.reports)

    def met_an_outage(self, visit):
        """Say whether one may have hit the visit, or a save that it left behind."""
        slack_s = self.plan.size.store_timeout_s
        return any(
            visit.began < end + slack_s and start < visit.ended + slack_s
            for name, (start, end) in self.windows.items()
            if name in OUTAGES or (name == "no descriptors" and end - start > slack_s)
        )

    def _first(self, role):
        return (self.number * len(ROLES) + ROLES.index(role)) * NUMBERS_EACH

    def _wait_for_health(self):
        now = time.monotonic()
        for worker in self._serving:
            worker.wait_until(
                lambda progress=worker.progress: progress.last_saved_turn_began > now,
                f"a saved turn after {[*self.windows]}",
            )

    @contextmanager
    def _during(self, name):
        start = time.monotonic()
        yield
        self.windows[name] = start, time.monotonic()

    def _stall_the_log_and_fork(self):
        log = self.steady.log
        with self._during("log stalled"):
            log.reading.clear()
            self.steady.wait_until(log.is_full, "the log's pipe to fill")
            # A visit makes about a dozen records, so these overflow the buffer.
            self.steady.wait_for_visits(self.plan.size.log_buffer // 6, "with the log's pipe full")
            with self._during("fork"):
                self.steady.ask("fork", self._first("forked"))
                self.steady.wait_for_visits(100, "after a fork")
            log.reading.set()

    def _hoard(self):
        with self._during("no descriptors"):
            self.steady.ask("hoard")

    def _freeze(self):
        with self._during("PostgreSQL frozen"), self.postgres.frozen():
            time.sleep(self.plan.size.store_timeout_s + 1)

    def _stop(self):
        crash = self.number >= 2
        with self._during("PostgreSQL crashed" if crash else "PostgreSQL stopped"):
            self.postgres.stop(signal.SIGQUIT if crash else signal.SIGINT)
            time.sleep(1)
            self.postgres.start()

    def _terminate(self):
        with self._during("SIGTERM"):
            self._serving.remove(self._other)
            self._other.process.terminate()
            self._other.wait_for_exit()
