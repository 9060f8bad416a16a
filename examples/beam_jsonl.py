"""Put each line of a JSON Lines file through an agent, on Beam.

    python examples/beam_jsonl.py examples/questions.jsonl out --model openai-responses:gpt-6-luna

Each line is an object with a "question". The answers go to out/answers.jsonl, and whatever went
wrong to out/dead_letters.jsonl. Other options go to Beam.
"""

import argparse
import itertools
import json
import sys

import apache_beam as beam
from apache_beam.metrics.metric import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions

from beam_agent import Agent, Guardrails, telemetry
from beam_agent.beam import RunGoals


def question(line):
    """Whatever this raises makes the line a dead letter."""
    text = json.loads(line)["question"]
    if not isinstance(text, str) or not text.strip():
        raise ValueError('its "question" must be text')
    return text


def show_progress():
    """Runs once in each worker process, so each counts its own runs."""
    runs = itertools.count(1)

    def on_stop(event, measurements, metadata):
        print(f"\rruns ended: {next(runs)}", end="", file=sys.stderr, flush=True)

    telemetry.attach("progress", "beam_agent.run.stop", on_stop)


def answer(line, run):
    return json.dumps({**json.loads(line), "answer": run.answer})


def dead_letter(line, run):
    text = line.decode(errors="backslashreplace")
    return json.dumps({"line": text, "error_type": run.error_type, "error": run.error})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--model", default="openai-responses:gpt-6-luna")
    parser.add_argument("--runner", default="FnApiRunner")
    args, beam_flags = parser.parse_known_args()

    agent = Agent(
        args.model, instructions="Answer briefly.", guardrails=Guardrails(max_iterations=4)
    )
    with beam.Pipeline(args.runner, PipelineOptions(beam_flags)) as pipeline:
        runs = (
            pipeline
            # As bytes, so that a line in the wrong encoding is a dead letter and not a failed job.
            | beam.io.ReadFromText(args.input, coder=beam.coders.BytesCoder())
            | beam.Filter(bytes.strip)
            | RunGoals(agent, goal=question, setup=show_progress)
        )
        for name, pairs, render in (
            ("answers", runs.ok, answer),
            ("dead_letters", runs.dead_letters, dead_letter),
        ):
            write = beam.io.WriteToText(f"{args.output}/{name}.jsonl", shard_name_template="")
            _ = pairs | f"Render {name}" >> beam.MapTuple(render) | f"Write {name}" >> write
    found = pipeline.result.metrics().query(MetricsFilter().with_name("agent_errors"))
    print(f"\ndead letters: {sum(each.result for each in found['counters'])}", file=sys.stderr)


if __name__ == "__main__":
    main()
