import dataclasses
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_agent import Message, ToolCall, Usage

counts = st.none() | st.integers(1, 1000)
usages = st.builds(Usage, counts, counts, counts, cost_nano_usd=counts)


@given(usages, usages, usages)
def test_addition_is_associative_and_never_makes_unknown_zero(a, b, c):
    whole = sum([a, b, c])
    assert whole == a + (b + c)
    known = [each.input_tokens for each in (a, b, c) if each.input_tokens]
    assert whole.input_tokens == (sum(known) or None)
    assert not whole.complete or (a.complete and b.complete and c.complete)


def test_details_add_through_their_nesting_and_change_neither_side():
    left = Usage(1, 1, details={"in": {"text": 2}, "tier": "a"})
    right = Usage(1, 1, details={"in": {"text": 3, "image": 1}, "tier": "b"})
    assert (left + right).details == {"in": {"text": 5, "image": 1}, "tier": "b"}
    assert left.details == {"in": {"text": 2}, "tier": "a"}


@pytest.mark.parametrize("count", [-1, 1.5, "3", True])
def test_a_count_that_could_defeat_a_limit_is_refused(count):
    with pytest.raises(ValueError, match="usage count"):
        Usage(input_tokens=count)


@pytest.mark.parametrize("made", [Usage(1, 2), Message("user", "é"), ToolCall("1", "add")])
def test_values_are_frozen_and_behave_as_dataclasses(made):
    name = dataclasses.fields(made)[0].name
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(made, name, None)
    assert {made} == {dataclasses.replace(made), pickle.loads(pickle.dumps(made))}
    subclass = type("Mine", (type(made),), {})
    assert type(subclass(*dataclasses.astuple(made))) is subclass
