import dataclasses
import json
import random
import time
import uuid
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

import pytest
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    computed_field,
    field_validator,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

from beam_agent import Agent, Guardrails, Run
from beam_agent.testing import FunctionModel, ScriptedModel


class City(BaseModel):
    name: str
    people: int


@pytest.mark.parametrize(
    ("hint", "answer", "output"),
    [
        (City, '{"name": "Oslo", "people": 7}', City(name="Oslo", people=7)),
        (list[int], "```json\n[1, 2]\n```\n", [1, 2]),
        (bool, "false", False),
        (str, "plain text", "plain text"),
    ],
)
async def test_the_answer_is_validated_into_output(hint, answer, output):
    agent = Agent(
        ScriptedModel([answer]), output_type=hint, verifier=lambda run: run.output == output
    )
    run = await agent.run("go")
    assert (run.ok, run.output) == (True, output)


async def test_an_invalid_answer_goes_back_with_its_cause():
    model = ScriptedModel(['{"name": "Oslo"}', '{"name": "Oslo", "people": 7}'])
    run = await Agent(model, output_type=City).run("go")
    assert '"people"' in model.requests[0].messages[0].content
    assert "people: Field required" in model.requests[1].messages[-1].content
    assert Run.from_json(run.to_json()).output == {"name": "Oslo", "people": 7}


@pytest.mark.parametrize("retries", [0, 2])
async def test_it_goes_back_a_bounded_number_of_times(retries):
    limits = Guardrails(max_output_retries=retries)
    run = await Agent(ScriptedModel(["no"], repeat=True), output_type=City, guardrails=limits).run(
        "go"
    )
    assert (run.error_type, run.iterations, run.output) == (
        "verification_failed",
        retries + 1,
        None,
    )


class Findings(BaseModel):
    fraud: bool = False
    reasons: list[str] = []


@dataclasses.dataclass
class Flags:
    fraud: bool = False


class Marks(TypedDict):
    fraud: NotRequired[bool]


class Nothing(BaseModel):
    pass


class Open(BaseModel, extra="allow"):
    fraud: bool = False
    inner: Findings | None = None


class Lenient(BaseModel, extra="ignore"):
    fraud: bool = False


@with_config(ConfigDict(extra="ignore"))
class LenientMarks(TypedDict):
    fraud: bool


class OwnInit(BaseModel):
    fraud: bool = False

    def __init__(self, **values):
        super().__init__(**values)


class Wrapped(Findings):
    @model_validator(mode="wrap")
    @classmethod
    def pass_through(cls, value, handler):
        return handler(value)


class Aliased(BaseModel):
    fraud: bool = Field(False, alias="isFraud")
    score: int = Field(0, validation_alias=AliasChoices("points", AliasPath("scores", 0)))


class Case(BaseModel):
    findings: list[Findings] = []
    flags: dict[int, Flags] = {}
    marks: Marks = {}
    city: City | Nothing | None = None
    note: str = ""


class OpenCase(Case):
    more: Open | None = None
    aliased: Aliased | None = None


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Legacy(BaseModel):
    city: str | None = None

    @model_validator(mode="before")
    @classmethod
    def upgrade(cls, given):
        return {**given, "city": given.get("city") or given.get("town"), "src": "llm"}


class Stamped(Legacy):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class Picky(BaseModel, frozen=True):
    fraud: bool = False

    @model_validator(mode="before")
    @classmethod
    def pick(cls, given):
        return {"fraud": given.get("fraud", False)}


class Square(BaseModel):
    side: int

    @computed_field
    def area(self) -> int:
        return self.side**2


class Pair(NamedTuple):
    flags: Flags


class Mixed(BaseModel):
    more: Open | None = None
    items: list[City | Findings | Nothing] = []
    unique: frozenset[Picky] = frozenset()
    pair: Pair | None = None
    text: Json[Flags] | None = None

    @field_validator("items")
    @classmethod
    def reorder(cls, items):
        return items[::-1]


OSLO, OSLO_JSON = City(name="Oslo", people=7), '{"name": "Oslo", "people": 7}'


async def answered(hint, answer):
    """Return the run of a model that has one attempt."""
    limits = Guardrails(max_output_retries=0)
    return await Agent(ScriptedModel([answer]), output_type=hint, guardrails=limits).run("go")


DRESSES = [
    "```json\r\n%s\r\n```",
    "```json %s```",
    "````JSON5 \n%s\n````",
    "~~~\n%s\n~~~",
    "```json\n%s",
    "`%s`",
    "\ufeff%s",
    "<answer>%s</answer>",
    "Final answer: %s",
    "Here's what I found [1]:\n```json\n%s\n```\nSee [the docs](x) and {more}.",
    "Here it is: %s.",
    '{"properties": %s}',
    '{"type": "object", "properties": %s}',
    '```\n{"result": {"data": %s}}\n```',
]


@pytest.mark.parametrize("dress", [*DRESSES, '{"City": %s}', '{"city": %s}'])
@pytest.mark.parametrize("text", [OSLO_JSON, json.dumps(OSLO_JSON)], ids=["plain", "encoded"])
async def test_the_value_is_found_however_it_is_dressed(dress, text):
    assert (await answered(City, dress % text)).output == OSLO


@pytest.mark.parametrize(
    ("hint", "answer", "output"),
    [
        (int, "```\n4\n```", 4),
        (int, "I added them.\n```json\n4\n```\nDone.", 4),
        (int, "The answer is **4**.", 4),
        (int, '{"answer": 4}', 4),
        (bool, "```true\n```", True),
        (Literal["yes", "no"], "no", "no"),
        (Literal["output", "json"], "output", "output"),
        (list[int], "The primes are: [2, 3].", [2, 3]),
        (list[int], "There are none:\n```json\n[]\n```", []),
        (list[City], f'{{"cities": [{OSLO_JSON}]}}', [OSLO]),
        (dict[str, int], '{"result": {"a": 1}}', {"a": 1}),
        (dict[str, Any], '{"result": {"a": 1}}', {"result": {"a": 1}}),
        (City, f"{OSLO_JSON} So: {OSLO_JSON.replace(' ', '')}", OSLO),
        (Cat, 'Sure: {"name": "} ``` \\" ["}', Cat(name='} ``` " [')),
        (City | Nothing, '{"Nothing": {}}', Nothing()),
        (Findings, '{"reasons": "[\\"[1]\\"]"}', Findings(reasons=["[1]"])),
        (Open, '{"fraud": true, "why": 1}', Open(fraud=True, why=1)),
        (Open, '{"data": 1}', Open(data=1)),
        (Open, '{"properties": {"fraud": true}}', Open(fraud=True)),
        (Lenient, '{"fraud": true, "why": 1}', Lenient(fraud=True)),
        (Lenient, '{"Lenient": {"fraud": true}}', Lenient(fraud=True)),
        (LenientMarks, '{"fraud": true, "why": 1}', {"fraud": True}),
        (Legacy, '{"city": "Oslo"}', Legacy(city="Oslo")),
        (list[Legacy], '[{"town": "Oslo"}]', [Legacy(city="Oslo")]),
        (Picky, '{"properties": {"fraud": true}}', Picky(fraud=True)),
        (Square, '{"side": 2, "area": 4}', Square(side=2)),
        (
            Mixed,
            f'{{"items": [{OSLO_JSON}, {{"fraud": true}}]}}',
            Mixed(items=[OSLO, Findings(fraud=True)]),
        ),
        (Literal["C", "C*"], "Answer: C", "C"),
        (Aliased, '{"isFraud": true, "scores": [3]}', Aliased(isFraud=True, points=3)),
        (OpenCase, '{"aliased": {"scores": [3]}}', OpenCase(aliased=Aliased(points=3))),
    ],
)
async def test_what_the_model_meant_is_the_output(hint, answer, output):
    run = await answered(hint, answer)
    assert (run.error, run.output) == (None, output)


@pytest.mark.parametrize(
    ("hint", "answer", "reason"),
    [
        *((each, '{"fruad": true}', "fruad") for each in (Findings, Flags, Marks, OwnInit)),
        (Findings, '{"properties": {"fruad": true}}', "fruad"),
        (Findings, '{"verdict": {"fraud": true}}', "verdict"),
        (Findings, '{"fraud": true, "fraud": false}', "twice"),
        (Findings, '{"fraud": true} or {"fraud": false}', "more than one"),
        (Findings, 'Like {"fraud": false}. Mine: {"fraud": tru}', "more than one"),
        (Findings, "I can't fill in {} here.", "Invalid JSON"),
        (Findings, '{"cases": [{"fraud": false}, {"fra', "Invalid JSON"),
        (Findings, '{"reasons": []}, "fraud": true}', "Invalid JSON"),
        *((each, '{"twon": "Oslo"}', "twon") for each in (Legacy, Stamped, Picky)),
        (Picky | None, "I don't know.", "Invalid JSON"),
        (Mixed, json.dumps({"text": '{"fruad": true}'}), "text.fruad"),
        (Mixed, '{"unique": [{"properties": {"fraud": true}}]}', "unique.0.properties"),
        (Mixed, '{"items": [{"name": "Oslo", "people": "many"}]}', "items.0.name"),
        (Mixed, '{"pair": [{"fruad": true}]}', "pair.0.fruad"),
        (City | Nothing, "Oslo has 7 people.\n{}", "Invalid JSON"),
        (Findings, "fraud: true\n\n{ }", "Invalid JSON"),
        (Findings, 'It is not {"fraud": false}, I think.', "in doubt"),
        (Findings, 'I cannot tell. An example:\n{"fraud": false}', "in doubt"),
        (Findings, '{"fraud": false}\n\nCorrection: it is fraud.', "in doubt"),
        (Literal["C", "C*"], "Answer: C*", "in doubt"),
        (Wrapped, '{"fruad": true}', "fruad"),
        (Aliased, '{"fraud": true}', "fraud"),
        (Open, '{"inner": {"fruad": true}}', "inner.fruad"),
        (City | Nothing, '{"name": "Oslo"}', "people: Field required"),
        (City | Nothing, '{"City": {}}', "fields of City"),
        (Cat | Dog, '{"Dog": {"name": "Rex"}}', "fields of Dog"),
        (bool, '{"not_fraud": true}', "boolean"),
        (int, "It can't be 4.", "Invalid JSON"),
        (list[int], "As [1] says, nobody knows.", "Invalid JSON"),
        (list[int], "Not [1, 2] but [3].", "more than one"),
        (City | str, "I can't say.", "Invalid JSON"),
    ],
)
async def test_an_answer_is_refused_rather_than_guessed_at(hint, answer, reason):
    run = await answered(hint, answer)
    assert run.output is None and reason in run.error


@pytest.mark.parametrize("hint", [Findings, Flags, Marks, Open, dict[str, Any]])
async def test_the_schema_is_no_answer(hint):
    def echo(request):
        return request.messages[0].content.splitlines()[-1]

    assert "schema itself" in (await Agent(FunctionModel(echo), output_type=hint).run("go")).error


async def test_a_legacy_key_is_taken_beside_a_default_that_varies():
    assert (await answered(Stamped, '{"town": "Oslo"}')).output.city == "Oslo"


async def test_a_fields_note_reaches_the_model():
    class Noted(BaseModel):
        size: Annotated[int, "In centimetres."]

    model = ScriptedModel(['{"size": 1}'])
    await Agent(model, output_type=Noted).run("go")
    assert "In centimetres." in model.requests[0].messages[0].content


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from objects_in(each)


@pytest.mark.parametrize("hint", [Case, OpenCase])
async def test_an_output_is_all_that_the_model_wrote_or_nothing(hint):
    chance = random.Random(0)
    for _ in range(200):
        value = {
            "findings": [{"fraud": True, "reasons": ["a"]}],
            "flags": {"1": {"fraud": True}},
            "marks": {"fraud": True},
            "city": json.loads(OSLO_JSON),
            "note": "".join(chance.choices('[]{}"\\`:, 1\n', k=8)),
        }
        meant = hint.model_validate(value)
        part = chance.choice(list(objects_in(value)))
        key, slip = chance.choice(list(part)), chance.choice(["none", "rename", "nest", "encode"])
        if slip == "rename":
            part[key + "x"] = part.pop(key)
        elif slip == "nest":
            part["properties"] = {key: part.pop(key)}
        elif slip == "encode" and not isinstance(part[key], str):
            part[key] = json.dumps(part[key])
        run = await answered(hint, chance.choice(DRESSES[:-2]) % json.dumps(value))
        assert run.output == meant or (not run.ok and (slip != "none")), value


@pytest.mark.parametrize(
    "unit", ["{", "[]", '{"a":', "`", "```\n", "``` ", '"', '["\\', " ", "\n", "</a", "{a", "*"]
)
async def test_hostile_text_takes_linear_time(unit):
    started = time.process_time()
    for start in ("x", "```\nx", "{x"):
        assert not (await answered(City, start + unit * 50_000 + "x")).ok
    assert time.process_time() - started < 3
