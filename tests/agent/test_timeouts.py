import asyncio
import gc
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from beam_agent import Agent, Guardrails, telemetry, tool
from beam_agent.testing import FunctionModel, ScriptedModel, call
from tests.support.checks import ROOT, assert_spans_pair, assert_valid_transcript, python

BRIEF = Guardrails(max_execution_time_ms=100, timeout_grace_ms=20)


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


async def stubborn(*_) -> str:
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(60)
    await asyncio.sleep(0.05)
    return "late"


def caller(function, **options):
    model = ScriptedModel([call("t"), "done"], repeat=True)
    return Agent(model, tools=[tool(function, name="t")], **options)


async def stubborn_tool() -> str:
    return await stubborn()


@pytest.mark.parametrize("culprit", ["sync tool", "async tool", "model", "verifier", "compressor"])
async def test_the_hard_timeout_holds_and_abandoned_work_goes_quiet(culprit, release, seen, caplog):
    def block(*_):
        return release.wait(60)

    tight = Guardrails(max_execution_time_ms=100, timeout_grace_ms=20, max_context_messages=0)
    agent = {
        "sync tool": caller(lambda: block(), guardrails=BRIEF),
        "async tool": caller(stubborn_tool, guardrails=BRIEF),
        "model": Agent(FunctionModel(stubborn), guardrails=BRIEF),
        "verifier": Agent(ScriptedModel(["hi"]), verifier=block, guardrails=BRIEF),
        "compressor": Agent(ScriptedModel(["hi"]), compressor=block, guardrails=tight),
    }[culprit]
    run = await agent.run("go")
    assert run.error_type == "execution_timeout" and 119 <= run.duration_ms < 3000
    assert_valid_transcript(run.messages)
    assert_spans_pair(seen)
    assert all(event.metadata["kind"] == "exit" for event in seen.named("exception"))
    events, snapshot = len(seen), run.to_json()
    release.set()
    await asyncio.sleep(0.15)
    gc.collect()
    assert (len(seen), run.to_json(), caplog.text) == (events, snapshot, "")


async def test_an_interrupted_model_call_makes_the_usage_incomplete():
    replies = iter([call("t")])
    model = FunctionModel(lambda request: next(replies, None) or asyncio.sleep(60))
    run = await Agent(model, tools=[tool(lambda: 1, name="t")], guardrails=BRIEF).run("go")
    assert (run.trace[-1].error_type, run.usage.complete) == ("interrupted", False)


async def test_a_blocked_tool_stalls_no_other_run(release):
    blocked = asyncio.ensure_future(caller(lambda: release.wait(60)).run("go"))
    assert (await caller(lambda: 1).run("go")).ok
    assert not blocked.done()
    release.set()
    assert (await blocked).ok


async def test_cancellation_propagates_past_a_tool_that_swallows_it(seen):
    agent = caller(stubborn_tool)
    task = asyncio.ensure_future(agent.run("go"))
    while not seen.named("tool.start"):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.sleep(0.1)
    assert len(agent.model.requests) == 1
    assert [name.removeprefix("beam_agent.") for name in seen.names[-3:]] == [
        "tool.exception",
        "usage.recorded",
        "run.exception",
    ]
    assert set(seen[-1].metadata) == {"run_id", "telemetry_span_context", "error_type", "kind"}


@pytest.mark.parametrize("turns", range(14))
async def test_cancellation_at_any_await_closes_every_span_and_task(turns, seen):
    async def pause() -> None:
        await asyncio.sleep(0)

    model = ScriptedModel([[call("pause"), call("timed")]], repeat=True)
    agent = Agent(model, tools=[pause, tool(pause, name="timed", timeout_s=9)])
    before = asyncio.all_tasks()
    task = asyncio.ensure_future(agent.run("go"))
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_spans_pair(seen)
    await asyncio.sleep(0.02)
    assert asyncio.all_tasks() == before


def test_abandoned_threads_are_capped_starve_nothing_and_let_the_process_exit():
    done = python("""
        import asyncio, threading
        from beam_agent import Agent, Guardrails, tool
        from beam_agent.testing import FunctionModel, call

        def agent(function, calls=1, **options):
            reply = lambda request: "done" if request.messages[1:] else [call("t")] * calls
            limits = Guardrails(max_parallel_tools=100)
            tools = [tool(function, name="t", **options)]
            return Agent(FunctionModel(reply), tools=tools, guardrails=limits)

        async def main():
            stuck = agent(lambda: threading.Event().wait(), calls=100, timeout_s=0.02)
            await stuck.run("go")
            print((await agent(lambda: 1).run("go")).ok)
            while (await stuck.run("go")).ok:
                pass
            print((await agent(lambda: 1).run("go")).error)

        asyncio.run(main())
    """)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("True\n") and "1000 abandoned threads" in done.stdout


def test_run_sync_returns_and_exits_although_a_task_never_accepts_cancellation():
    done = python("""
        import asyncio
        from beam_agent import Agent, Guardrails
        from beam_agent.testing import FunctionModel

        async def immortal(request):
            while True:
                try:
                    await asyncio.sleep(60)
                except asyncio.CancelledError:
                    pass

        limits = Guardrails(max_execution_time_ms=50, timeout_grace_ms=0)
        print(Agent(FunctionModel(immortal), guardrails=limits).run_sync("go").error_type)
    """)
    assert (done.stdout, done.stderr) == ("execution_timeout\n", "")


@pytest.mark.parametrize("start", ["agent.run_sync('go')", "asyncio.run(agent.run('go'))"])
def test_ctrl_c_closes_the_spans_and_ends_the_process(start):
    program = f"""if True:
        import asyncio, signal, time
        from beam_agent import Agent, telemetry, tool
        from beam_agent.testing import ScriptedModel, call
        signal.signal(signal.SIGINT, signal.default_int_handler)
        telemetry.attach("print", "*", lambda event, m, d: print(event, flush=True))
        agent = Agent(ScriptedModel([call("t")]), tools=[tool(lambda: time.sleep(60), name="t")])
        {start}
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as process:
        while "tool.start" not in process.stdout.readline():
            assert process.poll() is None
        time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=20)
    assert out.split()[::2] == ["beam_agent.tool.exception", "beam_agent.run.exception"]
    assert "KeyboardInterrupt" in err


async def test_a_lazy_result_is_read_off_the_loop(release):
    run = await caller(lambda: (release.wait(60) for _ in "ab"), guardrails=BRIEF).run("go")
    assert run.error_type == "execution_timeout"


async def test_a_handler_can_start_a_run_about_a_timeout():
    triage, tasks = Agent(ScriptedModel(["noted"])), []

    def on_stop(event, measurements, metadata):
        if "error_type" in metadata:
            tasks.append(asyncio.ensure_future(triage.run("why?")))

    telemetry.attach("triage", "beam_agent.run.stop", on_stop)
    await Agent(ScriptedModel(["late"], delay_s=60), guardrails=BRIEF).run("go")
    assert (await tasks[0]).ok
