import json
import runpy

import pytest
from aiohttp.test_utils import TestClient, TestServer

from tests.support.checks import ROOT, python
from tests.support.server import fails


@pytest.fixture(autouse=True)
def _provider(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)


async def test_the_service_counts_outcomes(server, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    server.script = [fails(401)]
    async with TestClient(
        TestServer(runpy.run_path(ROOT / "examples/service.py")["app"])
    ) as client:
        answers = [await (await client.post("/ask", data="21 + 21?")).json() for _ in range(2)]
        outcomes = await (await client.get("/outcomes")).json()
    assert answers == [{"error": "execution_failed"}, {"answer": "The answer is 42."}]
    assert outcomes == {"execution_failed": 1, "ok": 1}


def test_logs_are_forwarded_as_json_with_their_context():
    done = python("import log_forwarding", cwd=ROOT / "examples")
    last = json.loads(done.stdout.splitlines()[-1])
    assert (last["event"], last["outcome"], last["request_id"]) == (
        "beam_agent.run.stop",
        "ok",
        "r-1",
    )
