import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_agent import Agent, Reply, SessionMetrics, Usage
from beam_agent.testing import ScriptedModel

counts = st.integers(0, 10**12)
details = st.fixed_dictionaries(
    {}, optional={"n": counts, "by": st.dictionaries(st.sampled_from("xy"), counts)}
)
metrics = st.builds(
    SessionMetrics,
    input_tokens=counts,
    output_tokens=counts,
    cached_tokens=counts,
    prompt_tokens_details=details,
    additional_metrics=details,
    time=st.integers(0, 999).map(float),
    time_to_first_token=st.sampled_from([None, 0.0, 0.5]),
    cost_nano_usd=st.none() | counts,
    complete=st.booleans(),
)


@given(metrics, metrics, metrics)
def test_addition_is_associative_and_has_a_zero(a, b, c):
    assert (a + b) + c == a + (b + c) == sum([a, b, c])
    assert a + SessionMetrics() == a == sum([a])


@given(metrics, metrics)
def test_a_sum_shares_nothing_with_its_operands(a, b):
    before = copy.deepcopy((a, b))
    for total in a + b, sum([a]):
        total.input_tokens += 1
        total.additional_metrics.setdefault("by", {})["x"] = -1
    assert (a, b) == before


def test_nested_details_add_up():
    a = SessionMetrics(additional_metrics={"by": {"x": 1}, "tier": "flex"})
    b = SessionMetrics(additional_metrics={"by": {"x": 2, "y": 5}, "tier": "fast"})
    assert (a + b).additional_metrics == {"by": {"x": 3, "y": 5}, "tier": "fast"}


def test_the_first_known_time_to_first_token_stays_even_if_zero():
    parts = [SessionMetrics(time_to_first_token=each) for each in (None, 0.0, 0.7)]
    assert sum(parts).time_to_first_token == 0.0


def test_a_cost_that_covers_only_some_tokens_is_incomplete():
    priced, unpriced = SessionMetrics(1, 1, cost_nano_usd=500), SessionMetrics(1, 1)
    assert (unpriced + unpriced).cost_usd is None and (unpriced + unpriced).complete
    assert (priced + unpriced).cost_usd == 5e-7 and not (priced + unpriced).complete


def test_only_metrics_can_be_added():
    with pytest.raises(TypeError):
        SessionMetrics() + 1
    with pytest.raises(TypeError):
        1 + SessionMetrics()


async def test_every_figure_of_a_reply_is_counted():
    reported = {"prompt_tokens_details": {"a": 1}, "completion_tokens_details": {"b": 2}, "c": 3}
    reply = Reply(
        "hi", usage=Usage(100, 50, 40, 30, 20, 7, 3, 9, reported), time_to_first_token=0.25
    )
    run = await Agent(ScriptedModel([reply])).run("go")
    got = SessionMetrics.of(run)
    assert {name: [getattr(got, name)] for name in run.metrics} == run.metrics
    assert (got.total_tokens, got.audio_tokens, got.time_to_first_token) == (150, 10, 0.25)
