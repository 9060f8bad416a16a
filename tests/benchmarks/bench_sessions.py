"""One turn of a stored conversation: a goal, an answer, and a durable save to SQLite."""

import statistics
import tempfile
import time
from pathlib import Path

from sqlalchemy import create_engine, event

from beam_agent import Agent, Session
from beam_agent.storage import Store

from . import ours, peers
from .harness import Row

HISTORY = 200
ANSWER = "sum=0"
SAMPLES = 60


def build_ours(path, reopen=False):
    agent = Agent(ours.Counting(0), instructions=peers.INSTRUCTIONS, name="bench")
    assert agent.guardrails.max_context_messages == HISTORY
    sessions = {}

    async def turn(id):
        if reopen or id not in sessions:
            sessions[id] = await Session.open(agent, id, store=str(path))
        return (await sessions[id].run(peers.PROMPT)).answer

    return turn, Store(path).close


def build_openai_agents(path):
    import agents
    from openai.types.responses import ResponseOutputMessage, ResponseOutputText

    class Scripted(agents.Model):
        async def get_response(self, *args, **kwargs):
            text = ResponseOutputText(type="output_text", text=ANSWER, annotations=[])
            item = ResponseOutputMessage(
                id="m", type="message", role="assistant", status="completed", content=[text]
            )
            return agents.ModelResponse(output=[item], usage=agents.Usage(), response_id=None)

        stream_response = None

    agent = agents.Agent(name="bench", instructions=peers.INSTRUCTIONS, model=Scripted())
    config = agents.RunConfig(tracing_disabled=True)
    settings = agents.SessionSettings(limit=HISTORY)
    sessions = {}

    async def turn(id):
        if id not in sessions:  # It chooses WAL, and leaves SQLite's default of FULL.
            sessions[id] = agents.SQLiteSession(id, path, session_settings=settings)
        run = await agents.Runner.run(agent, peers.PROMPT, session=sessions[id], run_config=config)
        return run.final_output

    return turn, lambda: [session.close() for session in sessions.values()]


def build_agno(path):
    from agno.agent import Agent
    from agno.db.sqlite import SqliteDb
    from agno.models.base import Model
    from agno.models.response import ModelResponse

    class Scripted(Model):
        async def ainvoke(self, *args, **kwargs):
            return ModelResponse(role="assistant", content=ANSWER)

        invoke = invoke_stream = ainvoke_stream = None
        _parse_provider_response = _parse_provider_response_delta = None

    engine = create_engine(f"sqlite:///{path}")
    event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA journal_mode=WAL"))
    agent = Agent(
        model=Scripted(id="scripted"),
        instructions=peers.INSTRUCTIONS,
        db=SqliteDb(db_engine=engine),
        add_history_to_context=True,
        num_history_runs=HISTORY // 2,
        telemetry=False,
    )

    async def turn(id):
        return (await agent.arun(peers.PROMPT, session_id=id)).content

    return turn, engine.dispose


async def cpu_of(turn, id):
    started = time.process_time()
    assert await turn(id) == ANSWER
    return time.process_time() - started


async def rows():
    with tempfile.TemporaryDirectory() as folder:
        built = {
            "ours": build_ours(Path(folder, "ours.db")),
            "reopened": build_ours(Path(folder, "reopened.db"), reopen=True),
            "openai-agents": build_openai_agents(Path(folder, "openai.db")),
            "agno": build_agno(Path(folder, "agno.db")),
        }
        early = {name: [] for name in built}
        for sample in range(SAMPLES):
            for name, (turn, _) in built.items():
                early[name].append([await cpu_of(turn, f"s{sample}") for _ in range(10)][-1])
        late = {name: [] for name in built}
        for turn, _ in built.values():
            for _ in range(950):
                await turn("long")
        for _ in range(10):  # Turns 951 to 1,050, so that two of our compressions are among them.
            for name, (turn, _) in built.items():
                late[name].append(statistics.mean([await cpu_of(turn, "long") for _ in range(10)]))
        for _, close in built.values():
            close()
    for which, samples, average in (
        ("10th", early, statistics.median),
        ("1,000th", late, statistics.mean),
    ):
        cost = {name: average(times) for name, times in samples.items()}
        peer = min("openai-agents", "agno", key=cost.get)
        yield Row(f"A stored session's {which} turn", cost["ours"], peer, cost[peer], 3)
        yield Row(f"Its {which} turn, opened anew", cost["reopened"], peer, cost[peer])
