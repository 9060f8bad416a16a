"""The campaign's end of a worker process: its orders, its progress and its log's reader."""

import ctypes
import json
import multiprocessing
import os
import select
import signal
import threading
import time

import psutil

from tests.support.checks import MARKER

from .service import serve


class Progress(ctypes.Structure):
    _fields_ = ("visits", ctypes.c_long), ("last_saved_turn_began", ctypes.c_double)


class Worker:
    def __init__(self, plan, role):
        context = multiprocessing.get_context("spawn")
        self.role, self._patience_s = role, plan.size.patience_s
        self._orders, theirs = context.Pipe()
        self.progress, self.log = context.RawValue(Progress), LogReader(context)
        arguments = plan, role, theirs, self.log.inlet, self.progress
        self.process = context.Process(target=serve, args=arguments)
        self.process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.is_alive():
            for child in psutil.Process(self.process.pid).children():
                child.kill()
            self.process.kill()
        self.process.join()
        self.log.close()

    def tell(self, *order):
        self._orders.send(order)

    def answer(self, to):
        self.wait_until(self._orders.poll, to)
        return self._orders.recv()

    def ask(self, *order):
        self.tell(*order)
        return self.answer(order[0])

    def wait_for_exit(self):
        self.process.join(self._patience_s)
        assert self.process.exitcode == 0, f"{self.role}: exit code {self.process.exitcode}"

    def wait_for_visits(self, count, when):
        goal = self.progress.visits + count
        while (seen := self.progress.visits) < goal:
            self.wait_until(lambda: self.progress.visits > seen, f"visits {when}")

    def wait_until(self, condition, what):
        deadline = time.monotonic() + self._patience_s
        while not condition():
            assert self.process.is_alive() or condition(), f"{self.role} died before {what}"
            if time.monotonic() > deadline:
                os.kill(self.process.pid, signal.SIGUSR1)  # It prints its threads' stacks.
                time.sleep(1)
                raise AssertionError(f"{self.role} hangs: waited in vain for {what}")
            time.sleep(0.02)


class LogReader:
    """Reads a real pipe, except while `reading` is clear."""

    def __init__(self, context):
        self._outlet, self.inlet = context.Pipe(duplex=False)
        self.lines, self.problems, self.reading = 0, [], threading.Event()
        self.reading.set()
        self._caught_up = threading.Event()
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def is_full(self):
        return not select.select([], [self.inlet], [], 0)[1]

    def catch_up(self):
        self._caught_up.clear()
        os.write(self.inlet.fileno(), b"\n")
        self._caught_up.wait(60)

    def close(self):
        self.reading.set()
        self.inlet.close()
        self._thread.join(10)

    def _read(self):
        with self._outlet, open(self._outlet.fileno(), "rb", closefd=False) as pipe:
            for line in pipe:
                self.reading.wait()
                if line == b"\n":
                    self._caught_up.set()
                    continue
                try:
                    assert MARKER not in str(json.loads(line))
                except (ValueError, AssertionError):
                    self.problems.append(f"a log line is torn or has the marker: {line}")
                self.lines += 1
