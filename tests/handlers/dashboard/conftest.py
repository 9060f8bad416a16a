from contextlib import ExitStack, contextmanager

import pytest
from beam_agent.handlers import history
from beam_agent.handlers.dashboard.server import serve

from beam_agent import Agent, Guardrails, ModelError, Usage, telemetry
from beam_agent._runtime import bridge as _bridge
from beam_agent.models import Prices, Retry
from beam_agent.pipeline import Pipeline, Stage
from beam_agent.testing import ScriptedModel, call, capture
from tests.support.checks import add
from tests.support.stores import closing_store, postgres_schema, relay, sqlite_url, store_url  # noqa: F401

HOSTILE = "<img src=x onerror=alert(1)>&\"'[bold]"


@contextmanager
def serving(store, **options):
    """Serve from the background loop, since Playwright's sync API has a loop in this thread."""
    server = serve(store, **options)
    try:
        yield _bridge.run_sync(server.__aenter__)
    finally:
        _bridge.run_sync(lambda: server.__aexit__(None, None, None))


def model(*script, name="small"):
    return ScriptedModel(script, name=name, usage=Usage(100, 10), prices=Prices(10.0, 100.0))


def record_known_runs(template):
    """Every reply is 100 tokens in and 10 out, and costs $0.002."""
    # One real run's events, replayed as runs of 1 to 100 s, of which a thousandth is overhead.
    for n in range(1, 101):
        for name, measurements, metadata in template:
            times = {"duration": n * 10**9} if "duration" in measurements else {}
            if name.endswith("usage.recorded"):
                times = {"model_time": n * 999_000_000, "tool_time": 0}
            telemetry.execute(name, measurements | times, metadata | {"run_id": f"timed-{n:03}"})
    helper = Agent(model("done"), name="helper")
    script = ModelError("server_error"), call("helper", goal="x"), *[call("add", a=1, b=2)] * 3
    boss = Agent(
        model(*script, name="large"),
        name="boss",
        tools=[helper.as_tool(), add],
        guardrails=Guardrails(max_iterations=4, max_context_messages=6),
        policies=[Retry(initial_delay_s=0)],
    )
    boss.run_sync("go")
    with telemetry.attach(HOSTILE, "beam_agent.run.stop", lambda *_: 1 / 0):
        Agent(model("", name=HOSTILE), name=HOSTILE, policies=[Retry(1)]).run_sync("go")
    stages = [Stage("draft", Agent(model("text"), name="writer")), Stage(HOSTILE, lambda _: 1 / 0)]
    _bridge.run_sync(lambda: Pipeline("articles", stages).run("go"))


@pytest.fixture(scope="package", params=["sqlite", "postgresql"])
def known(request, tmp_path_factory):
    """A store with 104 runs and a pipeline."""
    with ExitStack() as stack:
        if request.param == "sqlite":
            url = str(tmp_path_factory.mktemp("history") / "history.db")
        else:
            url = stack.enter_context(postgres_schema(request.getfixturevalue("postgres_url")))
        stack.enter_context(closing_store(url))
        with capture() as template:
            Agent(model("hi"), name="timed").run_sync("go")
        with history.attach(url):
            record_known_runs(template)
        yield url


@pytest.fixture(scope="package")
def site(known):
    with serving(known) as url:
        yield url
