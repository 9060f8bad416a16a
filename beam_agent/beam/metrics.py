"""Beam metrics. They are tallied as values, since Beam drops updates from any other thread."""

import functools
from collections import Counter
from dataclasses import dataclass, field

from apache_beam.metrics.metric import Metrics
from apache_beam.utils.histogram import LinearBucket

RUNTIME = "beam_agents.runtime"

_NAMESPACES = {"soft_cap_warnings": "beam_agents.memory"}
# The width and number of each histogram's buckets. Beam has only linear ones.
_BUCKETS = {"activation_ms": (10, 31_000), "overhead_ms": (0.1, 10_000)}


@dataclass(slots=True)
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    samples: list[tuple[str, float]] = field(default_factory=list)

    def count(self, name: str, amount: int = 1) -> None:
        if amount:
            self.counts[name] += amount

    def sample(self, name: str, value: float) -> None:
        self.samples.append((name, value))

    def add(self, other: "Tally") -> None:
        self.counts += other.counts
        self.samples += other.samples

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


# These hold only names. The values go to whichever step the calling thread is running.
counter = functools.cache(Metrics.counter)
_distribution = functools.cache(functools.partial(Metrics.distribution, RUNTIME))


@functools.cache
def _histogram(name: str) -> Metrics.DelegatingHistogram:
    return Metrics.histogram(RUNTIME, name, LinearBucket(0, *_BUCKETS[name]))
