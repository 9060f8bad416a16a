"""A chain of stages that each add one, so that only the runner's own cost is left."""

from itertools import pairwise
from typing import TypedDict

from beam_agent.pipeline import Pipeline, Stage

from .harness import Row, cpu_each


def checked(stages, answer):
    async def run():
        assert await answer() == stages

    return run


def ours(stages, sync=False):
    async def step(context):
        return context.input + 1

    work = (lambda context: context.input + 1) if sync else step
    pipeline = Pipeline("bench", [Stage(f"s{n}", work) for n in range(stages)])

    async def answer():
        return (await pipeline.run(0)).output

    return checked(stages, answer)


def agno(stages, sync=False):
    from agno.workflow import Step, StepOutput, Workflow

    def plain(step_input):
        return StepOutput(content=int(step_input.previous_step_content or 0) + 1)

    async def step(step_input):
        return plain(step_input)

    steps = [Step(name=f"s{n}", executor=plain if sync else step) for n in range(stages)]
    workflow = Workflow(name="bench", steps=steps, telemetry=False)

    async def answer():
        return (await workflow.arun("0")).content

    return checked(stages, answer)


def langgraph(stages):
    from langgraph.graph import END, START, StateGraph

    class State(TypedDict):
        total: int

    async def step(state):
        return {"total": state["total"] + 1}

    graph, names = StateGraph(State), [f"s{n}" for n in range(stages)]
    for name in names:
        graph.add_node(name, step)
    for edge in pairwise([START, *names, END]):
        graph.add_edge(*edge)
    compiled = graph.compile()

    async def answer():
        return (await compiled.ainvoke({"total": 0}, {"recursion_limit": stages + 5}))["total"]

    return checked(stages, answer)


async def rows():
    short, workflow, graph, medium, long = await cpu_each(
        ours(20), agno(20), langgraph(20), ours(200), ours(2000)
    )
    yield Row("A pipeline of 20 async stages", short, "agno", workflow, 5)
    yield Row("A pipeline of 20 async stages", short, "LangGraph", graph)
    threaded, theirs = await cpu_each(ours(20, sync=True), agno(20, sync=True))
    yield Row("A pipeline of 20 sync stages", threaded, "agno", theirs)
    yield Row("One stage of 200", medium / 200, "ours, one of 20", short / 20)
    yield Row("One stage of 2,000", long / 2000, "ours, one of 20", short / 20)
