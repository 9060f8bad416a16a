"""The same faults under a DoFn, whose metrics must agree with its runs and with the server."""

import json
from functools import partial

import apache_beam as beam
from apache_beam.metrics.metric import MetricsFilter

from beam_agent.beam import AgentDoFn
from tests.support.checks import MARKER

from . import agents
from .campaign import server_tokens


def play(root, folder, numbers):
    pipeline = beam.Pipeline("FnApiRunner")
    (
        pipeline
        | beam.Create([f"{MARKER} run#{number}" for number in numbers])
        | beam.ParDo(AgentDoFn(partial(agents.build, f"{root}/v1", hasty=False)))
        | beam.MapTuple(lambda goal, run: json.dumps([run.ok, run.usage.total_tokens or 0]))
        | beam.io.WriteToText(str(folder / "runs"), shard_name_template="")
    )
    found = pipeline.run().metrics().query(MetricsFilter().with_namespace("beam_agents.runtime"))
    counters = {each.key.metric.name: each.result for each in found["counters"]}
    sums = {each.key.metric.name: each.result.sum for each in found["distributions"]}
    runs = list(map(json.loads, (folder / "runs").read_text().splitlines()))
    tokens = sum(used for _, used in runs)
    assert counters["activations"] == sum(ok for ok, _ in runs)
    assert counters["activations"] + counters["agent_errors"] == len(runs) == len(numbers)
    assert sums["tokens"] + counters["failed_tokens"] == tokens == server_tokens(root).total()
    return tokens
