"""Beam metrics. They are tallied as values, since Beam drops updates from any other thread."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from apache_beam.metrics.metric import Metrics
from apache_beam.utils.histogram import LinearBucket

from ..usage import NOTHING, Usage

RUNTIME = "beam_agents.runtime"

_NAMESPACES = {"soft_cap_warnings": "beam_agents.memory"}
# The width and number of each histogram's buckets. Beam has only linear ones.
_BUCKETS = {"activation_ms": (10, 31_000), "overhead_ms": (0.1, 10_000)}


class Cost(NamedTuple):
    """What one run or activation took. `usage` is what was billed."""

    duration_ms: float = 0.0
    overhead_ms: float = 0.0
    llm_ms: Sequence[float] = ()
    tool_calls: int = 0
    iterations: int = 0
    usage: Usage = NOTHING
    guardrails: Sequence[str] = ()


@dataclass(slots=True)
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[str, float]] = field(default_factory=list)

    def count(self, name: str, amount: int = 1) -> None:
        if amount:
            self.counts[name] += amount

    def sample(self, name: str, value: float) -> None:
        self.samples.append((name, value))

    def committed(self, cost: Cost) -> None:
        self.count("activations")
        self.count("llm_calls", len(cost.llm_ms))
        self.count("tool_calls", cost.tool_calls)
        self.sample("activation_ms", cost.duration_ms)
        self.sample("overhead_ms", cost.overhead_ms)
        self.sample("iterations", cost.iterations)
        self.samples += [("llm_ms", each) for each in cost.llm_ms]
        self.samples += _tokens(cost.usage)

    def failed(self, cost: Cost) -> None:
        """The plain names count only what was committed, so a failure's spending has its own."""
        self.sample("activation_ms", cost.duration_ms)
        self.count("failed_llm_calls", len(cost.llm_ms))
        self.count("failed_tool_calls", cost.tool_calls)
        for name, amount in _tokens(cost.usage):
            self.count(f"failed_{name}", amount)
        for guardrail in cost.guardrails:
            self.count(f"guardrail_{guardrail}")

    def error(self, kind: str) -> None:
        self.count("agent_errors")
        self.count(f"error_{kind}")

    def publish(self) -> None:
        """Move the tally into Beam's metrics. Call it on the DoFn's thread."""
        for name, amount in self.counts.items():
            counter(_NAMESPACES.get(name, RUNTIME), name).inc(amount)
        for name, value in self.samples:
            _distribution(name).update(round(value))
            if name in _BUCKETS:
                width, buckets = _BUCKETS[name]
                # Beam logs a warning for each value past the last bucket.
                _histogram(name).update(min(value, width * (buckets - 1)))
        self.counts.clear()
        self.samples.clear()


def _tokens(usage: Usage) -> list[tuple[str, int]]:
    if usage is NOTHING or usage.input_tokens is None or usage.output_tokens is None:
        return []
    return [
        ("tokens", usage.input_tokens + usage.output_tokens),
        ("prompt_tokens", usage.input_tokens),
        ("completion_tokens", usage.output_tokens),
    ]


# These hold only names. The values go to whichever step the calling thread is running.
counter = functools.cache(Metrics.counter)
_distribution = functools.cache(functools.partial(Metrics.distribution, RUNTIME))


@functools.cache
def _histogram(name: str) -> Metrics.DelegatingHistogram:
    return Metrics.histogram(RUNTIME, name, LinearBucket(0, *_BUCKETS[name]))
