"""Gauges that keep their value.

The SDK's synchronous gauge forgets it at each collection, so a scrape between two events would
find nothing. An observable one doesn't, but takes callbacks only the first time it is made.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from opentelemetry.metrics import CallbackOptions, Meter, Observation


class Gauge:
    def __init__(self) -> None:
        self._latest: dict[tuple[Any, ...], Observation] = {}

    def set(self, value: float, attributes: Mapping[str, Any]) -> None:
        self._latest[tuple(attributes.items())] = Observation(value, attributes)

    def observe(self, _options: CallbackOptions) -> list[Observation]:
        return list(self._latest.values())


_made: WeakKeyDictionary[Meter, dict[tuple[str, str, str], Gauge]] = WeakKeyDictionary()


def create_gauge(meter: Meter, name: str, unit: str, description: str) -> Gauge:
    gauges, key = _made.setdefault(meter, {}), (name, unit, description)
    if key not in gauges:
        gauge = Gauge()
        meter.create_observable_gauge(name, [gauge.observe], unit, description)
        gauges[key] = gauge
    return gauges[key]
