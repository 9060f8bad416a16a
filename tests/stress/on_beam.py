"""The same faults under a DoFn, whose metrics must agree with its runs and with the server."""

import json
from functools import partial

import apache_beam as beam
from apache_beam.metrics.metric import MetricsFilter

from beam_agent.beam import AgentDoFn
from tests.support.checks import MARKER

from . import agents
from .provider import take_books


def summary(goal, run):
    usage = run.usage
    return json.dumps([run.ok, usage.total_tokens or 0, usage.estimated_tokens or 0])


def play(root, folder, numbers):
    pipeline = beam.Pipeline("FnApiRunner")
    (
        pipeline
        | beam.Create([f"{MARKER} visit#{number}" for number in numbers])
        | beam.ParDo(AgentDoFn(partial(agents.build, f"{root}/v1", hasty=False)))
        | beam.MapTuple(summary)
        | beam.io.WriteToText(str(folder / "runs"), shard_name_template="")
    )
    found = pipeline.run().metrics().query(MetricsFilter().with_namespace("beam_agents.runtime"))
    counters = {each.key.metric.name: each.result for each in found["counters"]}
    sums = {each.key.metric.name: each.result.sum for each in found["distributions"]}
    runs = list(map(json.loads, (folder / "runs").read_text().splitlines()))
    succeeded, reported, estimated = map(sum, zip(*runs, strict=True))
    books = take_books(root)
    requests = [request for number in numbers for request in books.get(number, ())]
    assert counters["activations"] == succeeded
    assert succeeded + counters["agent_errors"] == len(runs) == len(numbers)
    assert sums["tokens"] + counters["failed_tokens"] == reported
    assert counters["estimated_tokens"] == estimated
    billed = sum(tokens for _, tokens in requests)
    assert reported <= billed <= reported + 2 * estimated, (reported, estimated, billed)
    return reported + estimated
