import pytest
from pydantic import BaseModel

from beam_agent import Agent, Guardrails, Run
from beam_agent.testing import ScriptedModel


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
