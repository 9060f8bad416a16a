"""A worker process, which serves rounds under a descriptor limit and does as it is told."""

import asyncio
import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil

from beam_agent import Agent
from beam_agent.sessions.stored import journal_of
from beam_agent.storage import Store
from beam_agent.testing import ScriptedModel

from .observers import Observers
from .plan import NUMBERS_EACH
from .records import Report, Visit, current_visit
from .traffic import Traffic

GRACE_S = 0.2
HOARD_S = 1.0
CHILD_VISITS, CHILD_CONCURRENCY = 150, 15
IDLE_THREADS_LEAVE_S = 6


def serve(plan, role, orders, log_pipe, progress):
    faulthandler.register(signal.SIGUSR1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (plan.size.descriptors,) * 2)
    with open(log_pipe.fileno(), "w", closefd=False) as log:
        service = Service(plan, role, orders, log, progress)
        signal.signal(signal.SIGTERM, service.note_sigterm)
        while not service.terminated and (order := orders.recv()):
            orders.send(getattr(service, order[0])(*order[1:]))


class Service:
    def __init__(self, plan, role, orders, log, progress):
        self.plan, self.role, self.orders = plan, role, orders
        self.log, self.progress = log, progress
        self.terminated = False
        self._hoard, self._children = [], []

    def note_sigterm(self, *_):
        self.terminated = True

    def play(self, round, first, concurrency):
        report = Report(self.role)
        self._traffic = Traffic(self.plan, round, report, self._count, self._tick)
        with Observers(self.plan, self.log, report) as self._observers:
            asyncio.run(self._traffic.play(range(first, first + NUMBERS_EACH), concurrency))
        while self._children:
            (child := self._children.pop()).join()
            if child.exitcode:
                report.problems.append(f"a forked child exited with {child.exitcode}")
            child.close()
        report.save(self.plan.folder)
        del self._traffic, self._observers

    def resources(self):
        """A store's pool of threads grows to a fixed size and stays, so it is left out."""
        Agent(ScriptedModel(["ok"])).run_sync("Start the background loop.")
        journal_of.cache_clear()
        for store in self.plan.stores:
            Store(store).close()
        time.sleep(IDLE_THREADS_LEAVE_S)
        gc.collect()
        return {
            "threads": sum("-store" not in thread.name for thread in threading.enumerate()),
            "descriptors": psutil.Process().num_fds(),
            "memory blocks": sys.getallocatedblocks(),
        }

    def finish(self):
        self._traffic.finish()

    def hoard(self):
        """Take every descriptor that is or comes free for a while, as a leak elsewhere would."""
        loop = asyncio.get_running_loop()
        until = loop.time() + HOARD_S

        def take():
            with suppress(OSError):
                while True:
                    self._hoard.append(os.dup(2))
            if loop.time() < until:
                loop.call_later(0.01, take)
                return
            while self._hoard:
                os.close(self._hoard.pop())
            self.orders.send(None)

        take()

    def fork(self, first):
        """Fork from inside the busy loop, with every handler attached and every store open."""
        child = multiprocessing.get_context("fork").Process(target=self._as_child, args=[first])
        child.start()
        self._children.append(child)
        self.orders.send(None)

    def _as_child(self, first):
        signal.alarm(2 * self.plan.size.patience_s)  # Nobody else would end a child that hung.
        report = Report("forked")
        self._observers.write_to(report)
        traffic = Traffic(self.plan, self._traffic.round, report)
        asyncio.run(traffic.play(range(first, first + CHILD_VISITS), CHILD_CONCURRENCY))
        current_visit.set(Visit(first + CHILD_VISITS, None, disturbed=False))
        if self._traffic.agents["ample, in memory"][-1].run_sync("Go.").usage.total_tokens:
            report.problems.append("a forked child spent its parent's budget")
        self._observers.__exit__()
        report.save(self.plan.folder)

    def _count(self, visit):
        self.progress.visits += 1
        stored = visit.session and visit.session[0] == self.plan.store
        if stored and visit.goal == "returned":
            self.progress.last_saved_turn_began = max(
                visit.began, self.progress.last_saved_turn_began
            )

    def _tick(self):
        if self.terminated and self._traffic.open:
            self._traffic.finish()
            asyncio.get_running_loop().call_later(GRACE_S, self._traffic.cancel)
        if not self._hoard:
            try:
                os.close(os.open(os.devnull, os.O_RDONLY))
            except OSError as error:
                self._traffic.report.problems.append(f"the application's own open failed: {error}")
        if self.orders.poll():
            name, *arguments = self.orders.recv()
            getattr(self, name)(*arguments)
