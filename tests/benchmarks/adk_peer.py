"""Beam's own agent handler on a 50 ms model. Prints its seconds for each element.

It is run as a script by `bench_beam.py`, in an environment that has google-adk.
"""

import asyncio
import logging
import sys
import time

import apache_beam as beam
from apache_beam.ml.inference.agent_development_kit import ADKAgentModelHandler
from apache_beam.ml.inference.base import RunInference
from apache_beam.options.pipeline_options import PipelineOptions
from google.adk.agents import Agent
from google.adk.models import BaseLlm, LlmResponse
from google.genai.types import Content, GenerateContentResponseUsageMetadata, Part


class Slow(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        await asyncio.sleep(0.05)
        usage = GenerateContentResponseUsageMetadata(
            prompt_token_count=10, candidates_token_count=5
        )
        yield LlmResponse(
            content=Content(role="model", parts=[Part(text="ok")]), usage_metadata=usage
        )


def check(result):
    assert result.inference == "ok"


def seconds_each(count):
    handler = ADKAgentModelHandler(
        lambda: Agent(name="bench", model=Slow(model="slow")),
        min_batch_size=256,
        max_batch_size=256,
    )
    started = time.perf_counter()
    with beam.Pipeline("FnApiRunner", PipelineOptions([])) as pipeline:
        goals = pipeline | beam.Create([count]) | beam.FlatMap(lambda n: map(str, range(n)))
        _ = goals | RunInference(handler) | beam.Map(check)
    return (time.perf_counter() - started) / count


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # It logs a line for every element.
    seconds_each(10)
    print(seconds_each(int(sys.argv[1])))
