"""OpenTelemetry's histograms and gauges, each as a function of a value and its attributes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry.metrics import Meter, Observation

Write = Callable[[float, Mapping[str, Any]], None]
_gauges: WeakKeyDictionary[Meter, dict[tuple[str, str, str], Write]] = WeakKeyDictionary()


def histogram(
    meter: Meter, name: str, unit: str, about: str, buckets: Sequence[float] | None
) -> Write:
    made = meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=buckets)
    return made.record


def gauge(meter: Meter, name: str, unit: str, about: str) -> Write:
    """Return a gauge that keeps its value.

    The SDK's synchronous gauge forgets it at each collection, so a scrape between two events would
    find nothing. An observable one doesn't, but takes callbacks only the first time it is made.
    """
    latest: dict[tuple[Any, ...], Observation] = {}

    def write(value: float, attributes: Mapping[str, Any]) -> None:
        latest[tuple(attributes.items())] = Observation(value, attributes)

    made, key = _gauges.setdefault(meter, {}), (name, unit, about)
    if key not in made:
        meter.create_observable_gauge(name, [lambda _: list(latest.values())], unit, about)
        made[key] = write
    return made[key]
