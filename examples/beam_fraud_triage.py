"""Fraud triage: batch a card's transactions, remember the customer, ask a person, freeze once.

    python examples/beam_fraud_triage.py [--model openai-responses:gpt-6-luna]

In production, `triage_pipeline` reads one topic and writes the answers back to it. Here a list
stands in for the topic, and the pipeline starts over from its top whenever it has grown. That is
the worst case, a restart that has lost all its state, and it shows what replay is for: the model
is asked once for each batch, and the card is frozen once.
"""

import argparse
import json
import pickle
import tempfile
import time
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.testing.test_stream import TestStream

from beam_agent import ToolContext, tool
from beam_agent.beam import (
    AgentConfig,
    Approval,
    Complete,
    Effector,
    RunAgent,
    RunEffector,
    Suspend,
)
from beam_agent.testing import FunctionModel

TRANSACTIONS = [
    *(("card-1", {"usd": usd, "city": "Leeds"}) for usd in (12, 30, 8)),
    *(("card-2", {"usd": usd, "city": "Porto"}) for usd in (45, 20)),
    *(("card-1", {"usd": usd, "city": "Lagos"}) for usd in (900, 950, 990)),
]


@tool(side_effect=True)
def freeze_card(card: str, context: ToolContext) -> str:
    """Freeze a card. A real bank's API would be given `context.idempotency_key`."""
    print(f"bank: froze {card}")
    return "frozen"


async def triage(ctx):
    if not ctx.resumed:
        cities = await ctx.longterm.load("cities", [])
        facts = json.dumps({"usual_cities": cities, "transactions": ctx.events})
        verdict = await ctx.call_model(f"Is this card stolen? Answer YES or NO.\n{facts}")
        if not verdict.text.strip().upper().startswith("YES"):
            ctx.longterm.save("cities", sorted({*cities, *(each["city"] for each in ctx.events)}))
            return Complete(f"{len(ctx.events)} transactions look normal")
        ctx.request_approval("freeze_card", card=ctx.key)
        return Suspend("approval")
    [answer] = ctx.answers.values()
    if ctx.snapshot == "freeze":
        return Complete(answer.value if answer.ok else f"not frozen: {answer.error}")
    if not answer.approved:
        return Complete("left open")
    ctx.act("freeze_card", card=ctx.key)
    return Suspend("freeze")


def triage_pipeline(topic, config):
    """Return the decisions, and what goes back on the topic."""
    out = topic | RunAgent(triage, config)
    results = out.intents | RunEffector(Effector([freeze_card], store=config.store))
    approvals = out.intents | beam.Filter(lambda i: i.kind == "approval") | beam.Map(analyst)
    return out.output, (results, approvals) | beam.Flatten()


def analyst(intent):
    """Stands in for the person who reads the request."""
    return intent.key, Approval(intent.intent_id, True, key=intent.key)


def stand_in_model(request):
    """Finds a card suspicious when it turns up in a new city."""
    facts = json.loads(request.messages[-1].content.partition("\n")[2])
    usual = facts["usual_cities"]
    verdict = "YES" if usual and facts["transactions"][0]["city"] not in usual else "NO"
    print(f"model: {verdict}")
    return verdict


def play(answers, config, outbox):
    """Run the pipeline over the whole topic, and return its decisions and its answers."""
    topic = TestStream().add_elements(TRANSACTIONS)
    topic.advance_processing_time(int(time.time()) + 600)  # Its clock starts in 1970.
    topic.add_elements([(answer.key, answer) for answer in answers])
    with beam.Pipeline("BundleBasedDirectRunner", PipelineOptions([], streaming=True)) as pipeline:
        decisions, replies = triage_pipeline(pipeline | topic, config)
        _ = decisions | "Decisions" >> beam.Map(append, outbox / "decisions")
        _ = replies | beam.Values() | "Answers" >> beam.Map(append, outbox / "answers")
    return drain(outbox / "decisions"), drain(outbox / "answers")


def append(record, path):
    with path.open("ab") as file:
        pickle.dump(record, file)


def drain(path):
    records = []
    with path.open("a+b") as file:
        file.seek(0)
        while file.peek(1):
            records.append(pickle.load(file))
    path.unlink()
    return records


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=FunctionModel(stand_in_model))
    model = parser.parse_args().model

    with tempfile.TemporaryDirectory() as folder:
        config = AgentConfig(
            model=model,
            tool_registry=[freeze_card],
            max_batch_size=3,
            max_wait_ms=2000,
            store=Path(folder, "triage.db"),
            job_id="triage-demo",
        )
        on_topic, answers = None, []
        while answers != on_topic:
            on_topic = answers
            decisions, answers = play(on_topic, config, Path(folder))
    for card, decision in sorted(decisions):
        print(f"{card}: {decision}")


if __name__ == "__main__":
    main()
