"""Programs whose output nobody reads: runs go on, forks work, and the process ends."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support.checks import python

FILL_THE_PIPE = """
import contextlib, logging, multiprocessing, os, threading, structlog
from beam_agent import Agent, telemetry
from beam_agent.handlers import alerts, logs
from beam_agent.handlers.toolkit import _worker
from beam_agent.testing import ScriptedModel
_worker.FLUSH_SECONDS = 0.1
_worker.Worker.close.__defaults__ = (0.1,)
os.set_blocking(1, False)
with contextlib.suppress(BlockingIOError):
    while True:
        os.write(1, b"." * 4096)
os.set_blocking(1, True)
"""
WORK = """
agent = Agent(ScriptedModel("hi", repeat=True))
telemetry.execute("beam_agent.long", {}, {"text": "x" * 100_000})
assert all(agent.run_sync("go").ok for _ in range(50))
child = multiprocessing.get_context("fork").Process(target=agent.run_sync, args=("go",))
child.start()
child.join()
assert child.exitcode == 0
"""
SETUPS = {
    "structlog": "logs.attach(buffer=10)",
    "standard": "logging.basicConfig(level='INFO'); logs.attach(logging.getLogger('shop'))",
    "a stuck logging handler": """
        class Stuck(logging.Handler):
            def emit(self, record):
                threading.Event().wait()
        logging.basicConfig(level="INFO", handlers=[Stuck()])
        structlog.configure(logger_factory=structlog.stdlib.LoggerFactory())
        logs.attach(buffer=10)
    """,
    "warnings": """
        telemetry.attach("broken", "*", lambda *_: 1 / 0)
        alerts.attach([alerts.Rule("all", "*", cooldown_s=0), alerts.Rule("bad", "*", keep=next)])
    """,
    "opentelemetry": """
        from beam_agent.handlers import otel
        os.environ.update(OTEL_BSP_MAX_QUEUE_SIZE="4", OTEL_BSP_MAX_EXPORT_BATCH_SIZE="2")
        os.environ.update(OTEL_TRACES_EXPORTER="console", OTEL_METRICS_EXPORTER="console")
        otel.attach_from_environment()
    """,
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_full_pipe_holds_up_no_run_no_fork_and_no_exit(setup, tmp_path):
    script = tmp_path / "program.py"  # Unlike `-c`, a script flushes its streams before `atexit`.
    script.write_text(FILL_THE_PIPE + textwrap.dedent(SETUPS[setup]) + WORK)
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, script], env=environment, **pipes) as program:
        try:
            assert program.wait(40) == 0
        finally:
            program.kill()


@pytest.mark.parametrize("output", ["pipe", "file"])
def test_forks_amid_writes_lose_and_repeat_no_line(output, tmp_path):
    program = """
        import json, multiprocessing, sys, warnings, structlog
        from beam_agent import telemetry
        from beam_agent.handlers import logs
        warnings.filterwarnings("ignore", ".*multi-threaded")
        if sys.argv[1] == "file":
            sys.stdout = open(sys.argv[2], "a")
        structlog.configure(processors=[lambda _, __, record: str(record["n"])])
        print("first")
        with logs.attach(events="app.*"):
            for round in range(5):
                for n in range(400):
                    telemetry.execute("app.line", {"n": round * 400 + n})
                fork = multiprocessing.get_context("fork")
                child = fork.Process(target=telemetry.execute, args=("app.line", {"n": -1}))
                child.start()
                child.join()
        sys.stdout.close()
    """
    done = python(program, output, tmp_path / "log")
    lines = (done.stdout or (tmp_path / "log").read_text()).split()
    assert (done.stderr, lines.count("-1")) == ("", 5)
    assert [line for line in lines if line != "-1"] == ["first", *map(str, range(2000))]
