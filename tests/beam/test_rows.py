import datetime as dt
import enum
import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NotRequired

import apache_beam as beam
import pyarrow.parquet as pq
import pytest
from apache_beam.typehints import schemas
from pydantic import BaseModel, Field, computed_field, create_model
from typing_extensions import TypedDict

from beam_agent import Agent, Usage
from beam_agent.beam import RunGoals, ToRows
from beam_agent.interop import ForeignAgent
from beam_agent.models import Prices
from beam_agent.testing import FunctionModel

from .support import metrics, pipeline, run

FIGURES = {"input_tokens": 10, "output_tokens": 5, "cost_usd": 0.01, "replayed": False}


class Team(enum.Enum):
    BILLING = "billing"


@dataclass
class Item:
    name: str
    price: Decimal


class Place(TypedDict):
    city: str
    zip: NotRequired[int]


class Ticket(BaseModel):
    team: Team
    level: Literal[1, 2]
    mood: Literal["calm", None]
    sender: str = Field(alias="from")
    score: int | float
    items: list[Item]
    place: Place | None
    due: dt.date
    seen: dt.datetime | None
    counts: dict[str, int]
    groups: dict[str, list[Item]]
    span: tuple[int, int]
    tags: set[str]

    @computed_field
    def total(self) -> Decimal:
        return sum((item.price for item in self.items), Decimal(0))


PEN = {"name": "pen", "price": "0.10"}
FULL = {
    "team": "billing",
    "level": 2,
    "mood": "calm",
    "from": "é",
    "score": 1,
    "items": [PEN],
    "place": {"city": "Oslo"},
    "due": "2030-01-02",
    "seen": "2030-01-02T03:04:05+01:00",
    "counts": {"a": 1},
    "groups": {"g": [PEN]},
    "span": [1, 2],
    "tags": ["t"],
}
BARE = FULL | {"mood": None, "items": [], "place": None, "seen": None, "counts": {}, "groups": {}}


class Tree(BaseModel):
    children: list["Tree"]


class Open(BaseModel, extra="allow"):
    name: str


class Refund(BaseModel):
    kind: Literal["refund"]
    amount: float


class Escalate(BaseModel):
    kind: Literal["escalate"]
    team: Team


REFUND, ESCALATE = {"kind": "refund", "amount": 1.5}, {"kind": "escalate", "team": "billing"}
ACTIONS = [REFUND | {"team": None}, ESCALATE | {"amount": None}]


def runs_of(built, elements, output_type, goal=str):
    prices = Prices(input=1000, output=0)
    model = FunctionModel(lambda r: r.messages[-1].content, usage=Usage(10, 5), prices=prices)
    agent = Agent(model, output_type=output_type)
    return built | beam.Create(elements) | RunGoals(agent, goal=goal)


def parquet(tmp_path, elements, output_type, goal=str, runner="fn_api", **options):
    built = pipeline(runner)
    rows = runs_of(built, elements, output_type, goal).ok | ToRows(output_type, **options)
    _ = rows | beam.Reshuffle() | beam.io.WriteToParquet(str(tmp_path / "rows" / "part"))
    run(built)
    return pq.read_table(tmp_path / "rows").to_pylist(maps_as_pydicts="strict")


def test_every_kind_of_field_reaches_parquet(tmp_path):
    elements = [{"id": 1, "reply": FULL}, {"id": "2", "reply": BARE}]
    rows = parquet(tmp_path, elements, Ticket, lambda e: json.dumps(e["reply"]), keep={"id": str})
    expected = [
        {"id": "1", **FULL, "place": {"city": "Oslo", "zip": None}, "total": "0.10", **FIGURES},
        {"id": "2", **BARE, "total": "0", **FIGURES},
    ]
    for each in expected:
        each["sender"] = each.pop("from")
    assert sorted(rows, key=lambda row: row["id"]) == expected


def test_a_run_without_a_model_call_is_not_replayed(tmp_path):
    built = pipeline("fn_api")
    runs = built | beam.Create(["a"]) | RunGoals(ForeignAgent(lambda goal: goal))
    _ = runs.ok | ToRows() | beam.io.WriteToParquet(str(tmp_path / "rows" / "part"))
    run(built)
    assert pq.read_table(tmp_path / "rows")["replayed"].to_pylist() == [False]


def test_the_schema_has_only_portable_types():
    """BigQuery's writer hands the schema to Java, which knows none of Python's own types."""
    rows = runs_of(pipeline("fn_api"), ["a"], Ticket).ok | ToRows(Ticket)
    schema = schemas.schema_from_element_type(rows.element_type)
    assert "logical_type" not in str(schema)
    assert [field.name for field in schema.fields if field.type.nullable] == [
        *["mood", "place", "seen"],
        *["input_tokens", "output_tokens", "cost_usd"],
    ]
    assert isinstance(beam.coders.registry.get_coder(rows.element_type), beam.coders.RowCoder)


@pytest.mark.parametrize(
    ("output_type", "reply", "columns"),
    [
        (None, "hi", {"answer": "hi"}),
        (str, "hi", {"answer": "hi"}),
        (Team, "billing", {"output": "billing"}),
        (list[Item], json.dumps([PEN]), {"output": [PEN]}),
        (Item | None, "null", {"output": None}),
    ],
)
def test_an_output_without_fields_is_one_column(tmp_path, output_type, reply, columns):
    assert parquet(tmp_path, [reply], output_type) == [columns | FIGURES]


@pytest.mark.parametrize(
    ("kind", "values", "cells"),
    [
        (float | Literal["unknown"] | None, [1.5, "unknown", None], ["1.5", "unknown", None]),
        (Refund | Escalate | None, [REFUND, ESCALATE, None], [*ACTIONS, None]),
        (list[Refund | Escalate], [[REFUND, ESCALATE]], [ACTIONS]),
        (str | list[str], ["é", ["é"]], ['"é"', '["é"]']),
        (tuple[str, int], [["a", 1]], [["a", "1"]]),
        (dict[str, Any], [{"a": [1], "b": None}], [{"a": "[1]", "b": None}]),
        (Tree, [{"children": [{"children": []}]}], [{"children": ['{"children": []}']}]),
        (Open, [{"name": "a", "more": 1}], ['{"name": "a", "more": 1}']),
    ],
)
def test_a_field_of_several_shapes_reaches_parquet(tmp_path, kind, values, cells):
    elements, output_type = list(enumerate(values)), create_model("M", a=kind)
    keep = {"at": (int, lambda pair: pair[0])}
    rows = parquet(tmp_path, elements, output_type, lambda e: json.dumps({"a": e[1]}), keep=keep)
    assert [row["a"] for row in sorted(rows, key=lambda row: row["at"])] == cells


def test_the_classes_of_a_union_share_the_rows_columns(tmp_path):
    rows = parquet(tmp_path, [REFUND, ESCALATE], Refund | Escalate, json.dumps)
    assert sorted(rows, key=lambda row: row["kind"]) == [each | FIGURES for each in ACTIONS[::-1]]


def test_an_elements_own_answer_is_kept_beside_the_runs(tmp_path):
    [row] = parquet(tmp_path, [{"answer": "gold"}], None, lambda _: "ours", keep={"answer": str})
    assert (row["answer"], row["run_answer"]) == ("gold", "ours")


def test_our_columns_give_way_to_the_outputs(tmp_path):
    quote = create_model("Quote", Cost_USD=int)
    [row] = parquet(tmp_path, ['{"Cost_USD": 7}'], quote, keep={"size": (int, len)})
    assert (row["size"], row["Cost_USD"], row["run_cost_usd"]) == (15, 7, 0.01)


def test_names_are_enough_for_elements_with_a_schema(tmp_path):
    elements = [beam.Row(id=7, text="hi")]
    [row] = parquet(tmp_path, elements, None, lambda row: row.text, keep="id")
    assert row == {"id": 7, "answer": "hi", **FIGURES}
    with pytest.raises(TypeError, match="no schema"):
        parquet(tmp_path, [{"id": 7}], None, keep=["id"])
    with pytest.raises(ValueError, match="no field 'key'"):
        parquet(tmp_path, elements, None, keep=["key"])


@pytest.mark.parametrize(
    ("output_type", "keep", "complaint"),
    [
        (TypedDict("M", {"first name": str}), {}, "'first name'"),
        (Item, {"Name": str}, "two columns"),
        (beam.DoFn, {}, "JSON schema"),
    ],
)
def test_what_no_column_can_hold_is_refused_at_construction(output_type, keep, complaint):
    with pytest.raises(TypeError, match=complaint):
        ToRows(output_type, keep=keep)


@pytest.mark.parametrize(
    ("agents", "reply", "rows", "complaint"),
    [
        (None, "hi", Item, "expected Item, and the agent gave str"),
        (int, "7", Item, "expected Item, and the agent gave int"),
        (Item, json.dumps(PEN), create_model("M", a=(int | None, None)), "expected M, and .* Item"),
        (create_model("N", a=int), '{"a": 1}', Ticket, "expected Ticket, and the agent gave N"),
    ],
)
def test_another_type_than_the_agents_is_an_error_and_no_null(agents, reply, rows, complaint):
    built = pipeline("fn_api")
    _ = runs_of(built, [reply], agents).ok | ToRows(rows)
    with pytest.raises(Exception, match=complaint):
        run(built)


def test_an_integer_that_a_float_would_round_is_a_dead_letter(sink):
    kind = create_model("Order", number=int | float)
    replies = [json.dumps({"number": number}) for number in (2**53, 2**53 + 1, 1e300)]
    built = pipeline("fn_api")
    rows = runs_of(built, replies, kind).ok | ToRows(kind)
    _ = rows | "Rows kept" >> beam.Map(lambda row: sink.add(row.number))
    assert metrics(run(built))[0]["unfit_rows"] == 1
    assert sorted(sink.take()) == [2**53, 1e300]


def test_what_makes_no_row_is_a_dead_letter_that_is_counted_and_logged(sink, caplog):
    def order(number):
        return json.dumps({"number": number})

    kind = create_model("Order", number=int)
    elements = [{"id": "big", "text": order(10**21)}, {"text": order(1)}]
    elements += [{"id": "cut", "text": order(2)}, {"id": "good", "text": order(3)}]
    note = str, lambda element: "\ud83d" if element["id"] == "cut" else ""
    built = pipeline("fn_api")
    runs = runs_of(built, elements, kind, lambda element: element["text"])
    rows = runs.ok | ToRows(kind, keep={"id": str, "note": note})
    _ = rows | "Rows kept" >> beam.Map(lambda row: sink.add(row.id))
    letters = rows.dead_letters | beam.Reshuffle()
    _ = letters | beam.MapTuple(lambda e, run: sink.add((e.get("id"), run.error), "dead"))
    assert metrics(run(built))[0]["unfit_rows"] == 3
    assert sink.take() == ["good"]
    errors = dict(sink.take("dead"))
    assert "Order.number is too large" in errors["big"]
    assert "'id' can't be kept: it is missing" in errors[None]
    assert "cut" in errors
    assert "ToRows put 3 in its `dead_letters`" in caplog.text


def test_a_kept_field_that_no_element_has_stops_the_job():
    built = pipeline("fn_api")
    _ = runs_of(built, [{"id": n} for n in range(20)], None).ok | ToRows(keep={"idd": int})
    with pytest.raises(Exception, match=r"20 failed alike.*'idd'"):
        run(built)
