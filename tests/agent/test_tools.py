import asyncio
import datetime
import enum
import functools
import pickle
import threading
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from beam_agent import Agent, Guardrails, ToolCall, ToolContext, ToolError, tool
from beam_agent.testing import ScriptedModel, call
from tests.support.checks import MARKER, add, assert_spans_pair, assert_valid_transcript, python


class Address(BaseModel):
    city: str
    since: datetime.date


class Speed(enum.Enum):
    SLOW = "slow"


@tool(timeout_s=5)
def double(n: int) -> int:
    return 2 * n


class Till:
    def __init__(self, cash):
        self.cash = cash

    @tool
    async def count(self) -> int:
        """Count the cash."""
        return self.cash


async def use(tools, *calls, deps=None, **options):
    """Return the run, and what the model got back for the calls."""
    run = await Agent(ScriptedModel([list(calls), "done"]), tools=tools, **options).run(
        "go", deps=deps
    )
    assert_valid_transcript(run.messages)
    return run, [message.content for message in run.messages if message.role == "tool"]


async def spec_of(function):
    model = ScriptedModel(["ok"])
    await Agent(model, tools=[function]).run("go")
    return model.requests[0].tools[0]


async def test_the_schema_comes_from_hints_and_the_docstring():
    def ship(json: str, size: Literal["s", "m"] = "s", n: "int" = Field(1, gt=0)) -> str:
        """Ship a parcel.

        It leaves today.

        Args:
            json: The label.
        """

    spec = await spec_of(ship)
    assert (spec.name, spec.description) == ("ship", "Ship a parcel.\n\nIt leaves today.")
    assert spec.parameters == {
        "type": "object",
        "additionalProperties": False,
        "required": ["json"],
        "properties": {
            "json": {"type": "string", "description": "The label."},
            "size": {"type": "string", "enum": ["s", "m"], "default": "s"},
            "n": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
        },
    }


async def test_arguments_arrive_typed_and_results_leave_as_json():
    def move(to: Address, speed: Speed, boxes: int = Field(3)) -> dict:
        return {"to": to, "year": to.since.year, "speed": speed.name, "boxes": boxes}

    _, results = await use(
        [move], call("move", to={"city": "Köln", "since": "2020-01-02"}, speed="slow")
    )
    assert results == [
        '{"to":{"city":"Köln","since":"2020-01-02"},"year":2020,"speed":"SLOW","boxes":3}'
    ]


@pytest.mark.parametrize("arguments", ["", "null", None, {}, " "])
async def test_no_arguments_may_be_spelled_in_many_ways(arguments):
    run, results = await use([Till(5).count], ToolCall("1", "count", arguments))
    assert (results, run.messages[1].tool_calls[0].arguments) == (["5"], "{}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('{"a": 1}', "b: Field required"),
        ('{"a": 1, "b": 2, "c": 3}', "c: Extra"),
        ('{"a": ', "Invalid JSON"),
        ("[1, 2]", "object"),
        ("[" * 100_000, "recursion"),
    ],
    ids=range(5),
)
async def test_invalid_arguments_go_back_to_the_model(arguments, cause, seen):
    run, (result,) = await use([add], ToolCall("1", "add", arguments))
    assert run.ok and cause in result
    assert seen.named("tool.stop")[0].metadata["error_type"] == "invalid_arguments"


async def test_a_tool_error_goes_back_to_the_model():
    def pay() -> str:
        raise ToolError("the card has expired")

    run, results = await use([pay], call("pay"))
    assert (run.ok, results) == (True, ["Error: the card has expired"])


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error",
    [ValueError(MARKER), SystemExit(1), asyncio.CancelledError(), StopIteration(), Unprintable()],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("options", [{}, {"timeout_s": 5}])
@pytest.mark.parametrize("is_async", [False, True])
async def test_any_other_exception_crashes_the_run(error, options, is_async, seen):
    def blocking() -> str:
        raise error

    async def awaiting() -> str:
        raise error

    run, (result,) = await use(
        [tool(awaiting if is_async else blocking, name="t", **options)], call("t")
    )
    assert (run.error_type, run.iterations, result) == (
        "runner_crashed",
        1,
        "Error: the tool crashed.",
    )
    assert len(seen.named("tool.exception")) == 1
    assert_spans_pair(seen)


async def test_a_result_with_no_json_form_is_a_crash_that_says_so():
    run, _ = await use([tool(lambda: object(), name="t")], call("t"))
    assert run.error_type == "runner_crashed" and "serialize" in run.error


async def test_an_unknown_tool_can_go_back_to_the_model_unnamed_in_events(seen):
    run, results = await use([add], call(MARKER), call("add", a=1, b=2), on_unknown_tool="retry")
    assert (run.ok, results) == (True, ["Error: no such tool. The tools are: add.", "3"])
    assert MARKER not in repr(seen)


def test_a_parameter_without_a_schema_is_named():
    def locked(n: int, lock: threading.Thread): ...

    def spread(*numbers: int): ...

    def vague(n: "Missing"): ...  # noqa: F821

    for function, cause in ((locked, "for 'lock'$"), (spread, "'numbers'"), (vague, "Missing")):
        with pytest.raises(TypeError, match=cause):
            Agent(ScriptedModel([]), tools=[function])


async def test_a_model_cannot_override_what_a_partial_bound():
    bound = functools.partial(add, b=100)
    assert list((await spec_of(bound)).parameters["properties"]) == ["a"]
    _, results = await use([bound], call("add", a=1), call("add", a=1, b=0))
    assert results[0] == "101" and "Extra" in results[1]


async def test_calls_run_side_by_side_up_to_the_cap_and_answer_in_order():
    running = peak = 0

    async def wait(n: int) -> int:
        nonlocal running, peak
        peak = max(peak, running := running + 1)
        await asyncio.sleep(0.001 * (n % 5))
        running -= 1
        return n

    _, results = await use([wait], *(call("wait", n=n) for n in range(60)))
    assert (results, peak) == (list(map(str, range(60))), 16)


async def test_sync_tools_run_side_by_side_too():
    together = threading.Barrier(3)
    _, results = await use([tool(lambda: together.wait(5) >= 0, name="meet")], *[call("meet")] * 3)
    assert results == ["true"] * 3


async def test_when_one_call_crashes_each_has_one_outcome_and_no_task_lives_on(seen):
    async def fine() -> str:
        await asyncio.sleep(0.01)
        return "fine"

    async def broken() -> str:
        raise KeyError

    async def slow() -> str:
        await asyncio.sleep(60)

    before = asyncio.all_tasks()
    calls = call("fine"), call("broken"), call("slow"), call("fine")
    run, results = await use(
        [fine, broken, slow], *calls, guardrails=Guardrails(max_parallel_tools=3)
    )
    assert run.error_type == "runner_crashed"
    assert results[:2] == ["fine", "Error: the tool crashed."]
    assert all("the run ended" in result for result in results[2:])
    assert asyncio.all_tasks() == before
    assert_spans_pair(seen)


async def test_a_call_that_anothers_crash_cut_short_may_have_taken_effect():
    async def transfer() -> str:
        await asyncio.sleep(60)

    async def broken() -> str:
        raise KeyError

    _, results = await use([transfer, broken], call("transfer"), call("broken"), call("transfer"))
    assert ["may have taken effect" in result for result in results] == [True, False, False]


@pytest.mark.parametrize("size", [2_000_000, 1001, 1000])
async def test_a_long_result_is_cut_for_the_model_and_whole_in_the_trace(size):
    text = f"<{'x' * (size - 2)}>"
    limits = Guardrails(max_tool_result_chars=1000)
    run, (result,) = await use([tool(lambda: text, name="t")], call("t"), guardrails=limits)
    assert (len(result), result[0], result[-1], "cut from" in result) == (
        1000,
        "<",
        ">",
        size > 1000,
    )
    assert run.trace[1].result == text


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tools_own_timeout_goes_back_to_the_model(is_async, seen):
    release = threading.Event()

    async def awaiting() -> None:
        await asyncio.sleep(60)

    slow = tool(awaiting if is_async else lambda: release.wait(60), name="slow", timeout_s=0.02)
    run, results = await use([slow], call("slow"))
    release.set()
    assert run.ok
    assert results == ["Error: the tool timed out after 0.02 s. It may have taken effect."]
    assert seen.named("tool.stop")[0].metadata["error_type"] == "timeout"


async def test_a_tool_can_ask_for_its_context():
    def whoami(context: ToolContext[str], n: int) -> list:
        return [context.deps, 9 < context.time_left_s <= 10]

    assert list((await spec_of(whoami)).parameters["properties"]) == ["n"]
    _, results = await use([tool(whoami, timeout_s=10)], call("whoami", n=1), deps="ada")
    assert results == ['["ada",true]']


async def test_idempotency_keys_repeat_only_for_the_same_call_of_the_same_request():
    def key(context: ToolContext, n: int) -> str:
        return context.idempotency_key

    async def keys(n, **options):
        model = ScriptedModel([[call("key", n=n)] * 2, call("key", n=n), "done"])
        run = await Agent(model, tools=[key]).run("go", **options)
        return {message.content for message in run.messages if message.role == "tool"}

    first = await keys(1, idempotency_key="order-7")
    assert len(first) == 3 and first == await keys(1, idempotency_key="order-7")
    assert not first & await keys(2, idempotency_key="order-7")
    assert not await keys(1) & await keys(1)


def test_a_used_agent_with_decorated_tools_works_in_a_fresh_process():
    model = ScriptedModel([[call("double", n=4), call("count")], "done"], repeat=True)
    agent = Agent(model, tools=[double, Till(5).count])
    assert agent.run_sync("go").ok and double(2) == 4
    program = """
        import pickle, sys
        run = pickle.loads(bytes.fromhex(sys.argv[1])).run_sync("go")
        print([message.content for message in run.messages[2:]])
    """
    done = python(program, pickle.dumps(agent).hex())
    assert done.stdout == "['8', '5', 'done']\n", done.stderr
