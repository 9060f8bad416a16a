"""Metrics from any event, declared as in Elixir's Telemetry.Metrics and sent to OpenTelemetry.

A metric's name is its event's name and then the measurement's: `my_app.query.stop.duration`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from itertools import pairwise
from numbers import Integral, Real
from threading import Event
from typing import Any, Literal, TypedDict, Unpack

from beam_agent import telemetry

from .toolkit import (
    OVERFLOW,
    FaultLog,
    Fields,
    Keep,
    check_count,
    check_fields,
    check_number,
    compile_keep,
    label,
    needs_extra,
)

with needs_extra("otel"):
    from opentelemetry.metrics import Meter, MeterProvider, get_meter, get_meter_provider

    from ._instruments import Write, gauge, histogram

__all__ = ["Metric", "attach", "counter", "distribution", "last_value", "sum"]

_TIME = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
_SIZE = {"By": 1, "kBy": 10**3, "MBy": 10**6, "GBy": 10**9}
_SIZE |= {"KiBy": 2**10, "MiBy": 2**20, "GiBy": 2**30}
_TIME_BUCKETS_NS = [int(step * 10**power) for power in range(5, 12) for step in (1, 2.5, 5)]
_INSTRUMENT_NAME = re.compile(r"[A-Za-z][\w./-]{0,254}", re.ASCII)
_MAX_SERIES = 1000
_attached: "dict[tuple[object, ...], list[_Recorder]]" = {}
"""Recorders of one metric of one event, in the order they were attached."""


class Options(TypedDict, total=False):
    event: str
    measurement: str | Callable[[Fields, Fields], float | None]
    tags: Iterable[str]
    tag_values: Callable[[Fields], Mapping[str, Any]]
    keep: Keep
    unit: str | tuple[str, str]
    description: str
    max_tag_values: int


@dataclass(frozen=True)
class Metric:
    """A definition, as `counter`, `sum`, `last_value` and `distribution` return it."""

    kind: Literal["counter", "sum", "signed_sum", "last_value", "distribution"]
    name: str
    _: KW_ONLY
    event: str = ""
    measurement: str | Callable[[Fields, Fields], float | None] = ""
    tags: Iterable[str] = ()
    tag_values: Callable[[Fields], Mapping[str, Any]] | None = None
    keep: Keep = None
    unit: str | tuple[str, str] = ""
    description: str = ""
    max_tag_values: int = 100
    buckets: Sequence[float] | None = None

    def __post_init__(self) -> None:
        event, _, measurement = telemetry.check_name(self.name).rpartition(".")
        if not _INSTRUMENT_NAME.fullmatch(self.name):
            raise ValueError(f"{self.name!r} must start with a letter, and be ASCII words and dots")
        if not (self.event or event):
            raise ValueError(f"{self.name!r} names no event: use EVENT.MEASUREMENT, or give event=")
        object.__setattr__(self, "event", telemetry.check_name(self.event or event))
        object.__setattr__(self, "measurement", self.measurement or measurement)
        object.__setattr__(self, "tags", check_fields("tags", self.tags))
        if not (isinstance(self.measurement, str) or callable(self.measurement)):
            raise TypeError(f"measurement must be a name or a function, not {self.measurement!r}")
        if not (self.tag_values is None or callable(self.tag_values)):
            raise TypeError(f"tag_values must be a function, not {self.tag_values!r}")
        check_count("max_tag_values", self.max_tag_values, 1)
        compile_keep(self.keep)  # For its checks.
        if self.measurement == "duration" and self.kind != "counter":
            object.__setattr__(self, "unit", self.unit or "ns")
            if isinstance(self.unit, str) and self.unit not in _TIME:  # Durations come in ns.
                raise ValueError(f"a duration's unit is {', '.join(_TIME)}; not {self.unit!r}")
        _conversion(self.unit)
        if self.buckets is not None:
            for bound in self.buckets:
                check_number("each bucket", bound)
            if not self.buckets or any(low >= high for low, high in pairwise(self.buckets)):
                raise ValueError(f"buckets must be rising numbers, not {self.buckets!r}")


def counter(name: str, **options: Unpack[Options]) -> Metric:
    """Count the events, whatever their measurements."""
    return Metric("counter", name, **options)


def sum(name: str, *, signed: bool = False, **options: Unpack[Options]) -> Metric:
    """Add up a measurement. It may be negative only if the sum is `signed`."""
    return Metric("signed_sum" if signed else "sum", name, **options)


def last_value(name: str, **options: Unpack[Options]) -> Metric:
    """Report a measurement's newest value."""
    return Metric("last_value", name, **options)


def distribution(
    name: str, *, buckets: Iterable[float] | None = None, **options: Unpack[Options]
) -> Metric:
    """Keep a histogram of a measurement. `buckets` are upper bounds, in the reported unit."""
    return Metric(
        "distribution", name, buckets=None if buckets is None else tuple(buckets), **options
    )


def attach(
    metrics: Iterable[Metric], meter_provider: MeterProvider | None = None
) -> telemetry.Attachment:
    """Record the metrics through `meter_provider`, or else the global one.

    An event counts once towards a metric, however many handlers have it on that provider.
    """
    definitions = list(metrics) if isinstance(metrics, Iterable) else []
    if not definitions or not all(isinstance(metric, Metric) for metric in definitions):
        raise TypeError("attach takes a list of counter, sum, last_value and distribution metrics")
    names = [metric.name.lower() for metric in definitions]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two metrics are named {repeated!r}: rename one, and give it event=")
    meter = get_meter("beam_agent.metrics", meter_provider=meter_provider)
    recorders: dict[str, list[_Recorder]] = {}
    detached = Event()
    made = [_Recorder(metric, meter, meter_provider, detached) for metric in definitions]
    for recorder in made:
        recorders.setdefault(recorder.metric.event, []).append(recorder)
        recorder.twins.append(recorder)

    def record(event: str, measurements: Fields, metadata: Fields) -> None:
        for recorder in recorders[event]:
            try:
                recorder.record(measurements, metadata)
            except Exception as error:
                recorder.faults.report(error)

    def close() -> None:
        detached.set()
        for recorder in made:
            recorder.twins.remove(recorder)

    id = f"beam_agent.metrics-{telemetry.unique_id()}"
    return telemetry.attach_many(id, recorders, record, on_detach=close)


class _Recorder:
    def __init__(
        self, metric: Metric, meter: Meter, provider: MeterProvider | None, detached: Event
    ) -> None:
        self.faults = FaultLog(f"The metric {metric.name}")
        self.metric, self._provider = metric, provider
        self._keep = compile_keep(metric.keep)
        unit, self._numerator, self._denominator = _conversion(metric.unit)
        self._write = _instrument(metric, meter, unit, detached)
        source = metric.measurement if isinstance(metric.measurement, str) else None
        identity = metric.kind, metric.name.lower(), unit, metric.description, metric.event, source
        self.twins = _attached.setdefault(identity, [])
        self._signed = metric.kind in ("signed_sum", "last_value")
        self._values: dict[str, set[str]] = {tag: set() for tag in metric.tags}
        self._series: set[tuple[str, ...]] = set()

    def record(self, measurements: Fields, metadata: Fields) -> None:
        metric = self.metric
        if self._keep and not self._keep(metadata, measurements):
            return
        # Each handler writes a last value, so that it stays until the last of them has gone.
        if metric.kind != "last_value" and self._counted_already(measurements, metadata):
            return
        value: Any = 1
        if metric.kind != "counter":
            source = metric.measurement
            value = source(measurements, metadata) if callable(source) else measurements.get(source)
            if value is None:
                return
            if type(value) not in (int, float):
                value = _plain(value)
            check_number("the measurement", abs(value) if self._signed else value)
            if self._numerator != self._denominator:
                value = value * self._numerator / self._denominator
        self._write(value, self._tags(metadata))

    def _counted_already(self, measurements: Fields, metadata: Fields) -> bool:
        for twin in self.twins[:]:
            if twin is self:
                break
            # The global provider may have been set since either was attached.
            same = (twin._provider or get_meter_provider()) is (
                self._provider or get_meter_provider()
            )
            if same and (not twin._keep or twin._keep(metadata, measurements)):
                return True
        return False

    def _tags(self, metadata: Fields) -> dict[str, str]:
        metric, tags = self.metric, {}
        fields = metric.tag_values(metadata) if metric.tag_values else metadata
        for tag, known in self._values.items():
            value = label(fields.get(tag))
            tags[tag] = value if _admit(known, value, metric.max_tag_values) else OVERFLOW
        # Several tags, each within its cap, can still make too many combinations.
        if _admit(self._series, tuple(tags.values()), max(_MAX_SERIES, metric.max_tag_values + 1)):
            return tags
        return dict.fromkeys(tags, OVERFLOW)


def _plain(value: object) -> float:
    """Return a number from NumPy or a database as one that the exporters take."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise TypeError(f"the measurement must be a number, not {type(value).__name__}")
    return int(value) if isinstance(value, Integral) else float(value)


def _admit(known: set[Any], value: object, limit: int) -> bool:
    """Say whether `value` is among the first `limit` distinct ones."""
    if len(known) < limit:
        known.add(value)
    return value in known


def _instrument(metric: Metric, meter: Meter, unit: str, detached: Event) -> Write:
    identity = metric.name, unit, metric.description
    if metric.kind == "last_value":
        return gauge(meter, *identity, detached)
    if metric.kind == "signed_sum":
        return meter.create_up_down_counter(*identity).add
    if metric.kind != "distribution":
        return meter.create_counter(*identity).add
    buckets = metric.buckets
    if buckets is None and unit in _TIME:
        buckets = [bound / _TIME[unit] for bound in _TIME_BUCKETS_NS]
    return histogram(meter, *identity, buckets)


def _conversion(unit: str | tuple[str, str]) -> tuple[str, int, int]:
    """Return the reported unit, and the fraction that turns a measurement into it."""
    if isinstance(unit, str):
        return (unit, 1, _TIME.get(unit) or _SIZE.get(unit, 1))
    for scale in (_TIME, _SIZE):
        if isinstance(unit, tuple | list) and len(unit) == 2 and {*unit} <= scale.keys():
            return unit[1], scale[unit[0]], scale[unit[1]]
    choices = " or ".join(", ".join(scale) for scale in (_TIME, _SIZE))
    raise ValueError(f"unit must be a string, or a (from, to) pair of {choices}; not {unit!r}")
