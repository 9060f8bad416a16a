import json
import re
import subprocess
import sys

import pytest

from tests.support.checks import ROOT, python
from tests.support.otel import Receiver
from tests.support.server import fails, says

EXAMPLES = ROOT / "examples"
RULES = EXAMPLES / "prometheus_rules.yml"


@pytest.fixture(autouse=True)
def _provider(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)


def example(name, *arguments):
    command = [sys.executable, "-W", "error", EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_service_exposes_every_metric_that_the_rules_use(server):
    server.script = [fails(401)]
    program = """
        import asyncio, socket, aiohttp, uvicorn
        from beam_agent import Agent, Guardrails
        from beam_agent.handlers import poller
        from prometheus_service import app

        async def main():
            port = socket.create_server(("127.0.0.1", 0))
            service = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
            serving = asyncio.create_task(service.serve([port]))
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port.getsockname()[1]}") as http:
                for _ in range(2):
                    await (await http.post("/ask", data="21 + 21?")).read()
                await Agent("openai:m", guardrails=Guardrails(max_iterations=0)).run("")
                with poller.attach(period_s=0.01):
                    while "lag" not in (page := await (await http.get("/metrics")).text()):
                        pass
            print(page)
            service.should_exit = True
            await serving

        asyncio.run(main())
    """
    done = python(program, cwd=EXAMPLES)
    assert done.returncode == 0, done.stderr
    page = done.stdout
    assert re.search(r'^beam_agent_runs_total{.*outcome="ok".*} 1.0$', page, re.MULTILINE)
    assert re.search(r'^service_ask_stop_duration_seconds_count{.*status="502"', page, re.MULTILINE)
    used = set(re.findall(r"\b(?:beam_agent|gen_ai)_\w+", RULES.read_text()))
    assert len(used) > 6
    assert used <= set(re.findall(r"\w+", page))


def test_promtool_accepts_the_rules_and_they_fire_only_on_trouble(promtool):
    cases = ROOT / "tests/handlers/prometheus_rules_test.yml"
    for arguments in (["check", "rules", RULES], ["test", "rules", cases]):
        done = subprocess.run([*promtool, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_guardrail_alerts_reach_the_terminal_and_a_webhook():
    with Receiver() as slack:
        lines = example("guardrail_alerts.py", slack.url)
    assert lines == [
        "[firing] limits (guardrail=max_repeats): 3 in 60 s",
        "[firing] failures: 20 in 60 s",
        "[suppressed] limits (guardrail=max_repeats): 50 in 60 s; 47 suppressed",
        "[suppressed] failures: 50 in 60 s; 30 suppressed",
    ]
    assert [json.loads(body)["text"] for *_, body in slack.posts] == lines


@pytest.mark.parametrize(
    ("review", "revise", "article"),
    [("Too dry.", "30 3 NaturalCompletion", "Second."), ("APPROVED", "0 0 Skipped", "First.")],
)
def test_the_article_pipeline_prints_time_and_tokens_by_stage(server, review, revise, article):
    server.script = [says("First."), says(review, tokens=(20, 2)), says("Second.", tokens=(30, 3))]
    _, *rows, _, last = example("article_pipeline.py", "Queues")
    table = {name: " ".join(rest) for name, _, *rest in map(str.split, rows)}
    assert (table["review"], table["revise"], last) == ("20 2 NaturalCompletion", revise, article)
