"""Any script under any limits."""

import asyncio
import copy
import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from beam_agent import Agent, Guardrails, ModelError, Reply, Run, ToolCall, ToolError, Usage
from beam_agent.models import Retry
from beam_agent.testing import ScriptedModel, call, capture
from tests.support.checks import MARKER, assert_spans_pair, assert_valid_transcript


def echo(text: str) -> str:
    return text * 9


async def refuse() -> str:
    raise ToolError(MARKER)


async def crash() -> str:
    raise RuntimeError(MARKER)


calls = st.builds(
    ToolCall,
    st.sampled_from(["", "a", MARKER]),
    st.sampled_from(["echo"] * 8 + ["refuse", "refuse", "child", "crash", MARKER]),
    st.sampled_from([{"text": MARKER}, {"text": MARKER}, {"goal": MARKER}, "", MARKER]),
)
replies = st.builds(
    Reply,
    st.sampled_from([MARKER, ""]),
    st.lists(calls, max_size=4),
    st.none() | st.builds(Usage, st.integers(0, 50), st.integers(0, 50)),
    st.sampled_from([None] * 9 + ["stop", "length", MARKER]),
)
faults = st.sampled_from(["server_error", "context_overflow", MARKER]).map(
    lambda k: ModelError(k, MARKER)
)
small = st.integers(0, 12)
limits = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(("max_iterations", "max_tool_calls", "max_context_messages"), small),
        **dict.fromkeys(("max_parallel_tools", "max_repeats"), st.integers(0, 3)),
        **dict.fromkeys(("summary_char_limit", "max_tool_result_chars"), st.integers(0, 120)),
        **dict.fromkeys(("max_total_tokens", "max_context_tokens"), st.integers(0, 600)),
    },
).map(lambda chosen: Guardrails(**chosen))


@settings(max_examples=300)
@given(
    st.lists(replies | replies.map(copy.copy) | faults, min_size=1, max_size=8),
    limits,
    st.booleans(),
)
def test_a_run_keeps_its_invariants(script, limits, lenient):
    model = ScriptedModel(script, repeat=True, usage=None)
    child = Agent(ScriptedModel([call("echo", text=MARKER), MARKER], repeat=True), tools=[echo])
    agent = Agent(
        model,
        tools=[echo, refuse, crash, child.as_tool("child")],
        instructions=MARKER,
        guardrails=limits,
        policies=[Retry(initial_delay_s=0)],
        on_unknown_tool="retry" if lenient else "fail",
    )
    with capture() as seen:
        run = asyncio.run(agent.run(MARKER))

    assert run.ok == (run.error_type is None)
    assert run.error_type != "runner_crashed" or MARKER in run.error
    assert_valid_transcript(run.messages)
    assert_spans_pair(seen)
    assert MARKER not in repr(seen)
    assert pickle.loads(pickle.dumps(run)) == Run.from_json(run.to_json()) == run

    own = [event for event in seen if "parent_run_id" not in event.metadata]
    assert run.iterations <= limits.max_iterations
    assert (
        sum(e.name.endswith("tool.start") for e in own) == run.tool_calls <= limits.max_tool_calls
    )
    assert sum(e.name.endswith("rejected") for e in own) <= 1
    recorded = [e.measurements.get("input_tokens", 0) for e in seen.named("usage.recorded")]
    assert sum(recorded) == (run.usage.input_tokens or 0)
    if limits.max_total_tokens is not None:
        assert sum(filter(None, run.metrics["total_tokens"][:-1])) <= limits.max_total_tokens
    for request in model.requests:
        assert_valid_transcript(request.messages)
        assert len(request.messages) <= limits.max_context_messages
        results = [m.content for m in request.messages if m.role == "tool"]
        assert all(len(result) <= limits.max_tool_result_chars for result in results)
    summaries = [event.measurements["summary_chars"] for event in seen.named("compressed")]
    assert all(size <= limits.summary_char_limit for size in summaries)
