"""The state machine, joined to Beam's state and timers.

An activation starts and commits within one bundle, so the runner's own rollback is the only
recovery there is, and no other worker ever has to pick one up. For keys to overlap all the same,
each key's state and timer handles are kept until `finish_bundle`, and written there. The Python
SDK sends state to the runner after `finish_bundle` in any case.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.transforms.timeutil import TimeDomain
from apache_beam.transforms.userstate import ReadModifyWriteStateSpec, TimerSpec, on_timer
from apache_beam.utils.timestamp import Timestamp
from apache_beam.utils.windowed_value import WindowedValue

from ...guard.limits import digest
from ..pickling import loads
from .activation import Behaviour
from .config import AgentConfig
from .keys import key_from_text
from .lanes import Lane, Lanes, Moves
from .machine import next_tick_ms
from .records import answer_from_data
from .state import Answered, Arrival, EndOfInput, Input, KeyState, Tick, Watermark

TAGS = ("intents", "errors", "traces")
HOLD = "hold"
"""Gets an element from each bundle of bounded input that leaves work for the end."""

_STATE = ReadModifyWriteStateSpec("state", beam.coders.BytesCoder())
_TICK = TimerSpec("tick", TimeDomain.REAL_TIME)
_TTL = TimerSpec("ttl", TimeDomain.WATERMARK)
_END = TimerSpec("end", TimeDomain.WATERMARK)

_KEY: Any = beam.DoFn.KeyParam
_WINDOW: Any = beam.DoFn.WindowParam
_TIME: Any = beam.DoFn.TimestampParam
_CELL: Any = beam.DoFn.StateParam(_STATE)
_TICKS: Any = beam.DoFn.TimerParam(_TICK)
_TTLS: Any = beam.DoFn.TimerParam(_TTL)
_ENDS: Any = beam.DoFn.TimerParam(_END)


@dataclass(slots=True, eq=False)
class _OpenLane(Lane):
    """A key that this bundle has touched. `handles` are its state and its three timers."""

    handles: tuple[Any, ...] = ()
    expiry: Watermark | None = None


def _on_timer(spec: TimerSpec, method: Callable[[Any, _OpenLane, Timestamp], Any]) -> Any:
    """Make a timer's callback, which asks Beam for the key's handles and then calls `method`."""

    def callback(
        self: "KeyedDoFn",
        key: Any = _KEY,
        time: Any = _TIME,
        window: Any = _WINDOW,
        cell: Any = _CELL,
        tick: Any = _TICKS,
        ttl: Any = _TTLS,
        end: Any = _ENDS,
    ) -> Any:
        return method(self, self._lane(key, window, cell, tick, ttl, end), time)

    callback.__name__ = method.__name__  # Beam finds the callback again by its name.
    return on_timer(spec)(callback)


class KeyedDoFn(beam.DoFn):
    """Takes `(key as text, (the job's id, whether it is an answer, the input pickled))`."""

    def __init__(self, behaviour: Behaviour, config: AgentConfig, bounded: bool) -> None:
        self._behaviour = behaviour
        self._config = config
        self._bounded = bounded

    def setup(self) -> None:
        self._lanes = Lanes(self._behaviour, self._config)
        self._behaviour.setup()

    def start_bundle(self) -> None:
        self._lanes.cancel()
        self._lanes = Lanes(self._behaviour, self._config)
        self._open: dict[tuple[str, Any], _OpenLane] = {}

    def process(
        self,
        element: Any,
        time: Any = _TIME,
        window: Any = _WINDOW,
        cell: Any = _CELL,
        tick: Any = _TICKS,
        ttl: Any = _TTLS,
        end: Any = _ENDS,
    ) -> Iterator[Any]:
        key, (job_id, is_answer, payload) = element
        times = self._config.now_ms(), time.micros
        input: Input = Arrival(payload, *times)
        if is_answer:
            input = Answered(answer_from_data(loads(payload)), *times)
        lane = self._lane(key, window, cell, tick, ttl, end)
        if not lane.state.place:
            lane.state.place = digest(job_id, key, window.max_timestamp().micros)
        yield from self._offer(lane, input)

    @partial(_on_timer, _TICK)
    def on_tick(self, lane: _OpenLane, time: Timestamp) -> Iterator[Any]:
        yield from self._offer(lane, Tick(time.micros // 1000))

    @partial(_on_timer, _TTL)
    def on_ttl(self, lane: _OpenLane, time: Timestamp) -> None:
        # Applied later: when a stream ends this fires just before `on_end`, which cancels it.
        lane.expiry = Watermark(time.micros)

    @partial(_on_timer, _END)
    def on_end(self, lane: _OpenLane, time: Timestamp) -> Iterator[Any]:
        lane.expiry = None
        yield from self._offer(lane, EndOfInput())

    def finish_bundle(self) -> Iterator[Any]:
        for lane in self._open.values():
            yield from self._expire(lane)
        yield from _emit(self._lanes.finish())
        for lane in self._open.values():
            self._save(lane, *lane.handles)
        waiting = (o.window for o in self._open.values() if o.state.buffer or o.state.suspension)
        if self._bounded and (window := next(waiting, None)) is not None:
            marker = WindowedValue((0, 0), window.max_timestamp(), (window,))
            yield beam.pvalue.TaggedOutput(HOLD, marker)
        self._open = {}

    def teardown(self) -> None:
        self._lanes.cancel()

    def _lane(self, key: str, window: Any, cell: Any, *timers: Any) -> _OpenLane:
        lane = self._open.get((key, window))
        if lane is None:
            lane = _OpenLane(key_from_text(key), window, KeyState.from_bytes(cell.read()))
            self._open[key, window] = lane
        lane.handles = cell, *timers
        return lane

    def _offer(self, lane: _OpenLane, input: Input) -> Iterator[Any]:
        yield from self._expire(lane)
        yield from _emit(self._lanes.offer(lane, input))

    def _expire(self, lane: _OpenLane) -> Iterator[Any]:
        expiry, lane.expiry = lane.expiry, None
        if expiry:
            yield from _emit(self._lanes.offer(lane, expiry))

    def _save(self, lane: Lane, cell: Any, tick: Any, ttl: Any, end: Any) -> None:
        state, last_us = lane.state, lane.window.max_timestamp().micros
        if state.turn or state.buffer:
            cell.write(state.to_bytes())
        else:  # Never activated, as when only an orphan came, so no id can be repeated.
            cell.clear()
        tick_ms = next_tick_ms(self._config, state)
        _set(end, None if tick_ms is None else last_us)
        # Batch runners disagree on whether these two ever fire, and the end of input covers both.
        if not self._bounded:
            _set(tick, None if tick_ms is None else tick_ms * 1000)
            expires = state.expires_us
            _set(ttl, expires if expires is not None and expires < last_us else None)


def _set(timer: Any, micros: int | None) -> None:
    if micros is None:
        timer.clear()
    else:
        timer.set(Timestamp(micros=micros))


def _emit(moves: Moves) -> Iterator[Any]:
    for lane, effects in moves:
        effects.tally.publish()
        place = WindowedValue(None, Timestamp(micros=effects.timestamp_us), (lane.window,))
        yield from map(place.with_value, effects.outputs)
        for tag in TAGS:
            for record in getattr(effects, tag):
                yield beam.pvalue.TaggedOutput(tag, place.with_value(record))
