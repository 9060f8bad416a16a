"""The state machine, joined to Beam's state and timers.

An activation starts and commits within one bundle, so the runner's own rollback is the only
recovery there is, and no other worker ever has to pick one up. For keys to overlap all the same,
each key's state and timer handles are kept until `finish_bundle`, and written there. The Python
SDK sends state to the runner after `finish_bundle` in any case.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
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


@dataclass(slots=True)
class _Open:
    """A key that this bundle has touched. `handles` are its state and its three timers."""

    lane: Lane
    handles: tuple[Any, Any, Any, Any]
    expiry: Watermark | None = None


class KeyedDoFn(beam.DoFn):
    """Takes `(key as text, (the job's id, whether it is an answer, the input pickled))`."""

    def __init__(
        self, behaviour: Callable[[], Behaviour], config: AgentConfig, bounded: bool
    ) -> None:
        self._make_behaviour = behaviour
        self._config = config
        self._bounded = bounded

    def setup(self) -> None:
        self._behaviour = self._make_behaviour()
        self._lanes = Lanes(self._behaviour, self._config)

    def start_bundle(self) -> None:
        self._lanes.cancel()
        self._lanes = Lanes(self._behaviour, self._config)
        self._open: dict[tuple[str, Any], _Open] = {}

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
        opened = self._find(key, window, cell, tick, ttl, end)
        if not opened.lane.state.place:
            opened.lane.state.place = digest(job_id, key, window.max_timestamp().micros)
        yield from self._offer(opened, input)

    @on_timer(_TICK)
    def on_tick(
        self,
        key: Any = _KEY,
        time: Any = _TIME,
        window: Any = _WINDOW,
        cell: Any = _CELL,
        tick: Any = _TICKS,
        ttl: Any = _TTLS,
        end: Any = _ENDS,
    ) -> Iterator[Any]:
        opened = self._find(key, window, cell, tick, ttl, end)
        yield from self._offer(opened, Tick(time.micros // 1000))

    @on_timer(_TTL)
    def on_ttl(
        self,
        key: Any = _KEY,
        time: Any = _TIME,
        window: Any = _WINDOW,
        cell: Any = _CELL,
        tick: Any = _TICKS,
        ttl: Any = _TTLS,
        end: Any = _ENDS,
    ) -> None:
        # Held back: when a stream ends, this fires just before the timer that flushes the buffer.
        self._find(key, window, cell, tick, ttl, end).expiry = Watermark(time.micros)

    @on_timer(_END)
    def on_end(
        self,
        key: Any = _KEY,
        window: Any = _WINDOW,
        cell: Any = _CELL,
        tick: Any = _TICKS,
        ttl: Any = _TTLS,
        end: Any = _ENDS,
    ) -> Iterator[Any]:
        opened = self._find(key, window, cell, tick, ttl, end)
        opened.expiry = None
        yield from self._offer(opened, EndOfInput())

    def finish_bundle(self) -> Iterator[Any]:
        for opened in self._open.values():
            yield from self._expire(opened)
        yield from _emit(self._lanes.finish())
        for opened in self._open.values():
            self._save(opened.lane, *opened.handles)
        waiting = (
            o.lane for o in self._open.values() if o.lane.state.buffer or o.lane.state.suspension
        )
        if self._bounded and (lane := next(waiting, None)):
            marker = WindowedValue((0, 0), lane.window.max_timestamp(), (lane.window,))
            yield beam.pvalue.TaggedOutput(HOLD, marker)
        self._open = {}

    def teardown(self) -> None:
        self._lanes.cancel()

    def _find(self, key: str, window: Any, cell: Any, tick: Any, ttl: Any, end: Any) -> _Open:
        handles = cell, tick, ttl, end
        opened = self._open.get((key, window))
        if opened is None:
            lane = Lane(key_from_text(key), window, KeyState.from_bytes(cell.read()))
            opened = self._open[key, window] = _Open(lane, handles)
        opened.handles = handles
        return opened

    def _offer(self, opened: _Open, input: Input) -> Iterator[Any]:
        yield from self._expire(opened)
        yield from _emit(self._lanes.offer(opened.lane, input))

    def _expire(self, opened: _Open) -> Iterator[Any]:
        expiry, opened.expiry = opened.expiry, None
        if expiry:
            yield from _emit(self._lanes.offer(opened.lane, expiry))

    def _save(self, lane: Lane, cell: Any, tick: Any, ttl: Any, end: Any) -> None:
        state, last_us = lane.state, lane.window.max_timestamp().micros
        if state.turn or state.buffer:
            cell.write(state.to_bytes())
        else:  # Never activated, as when only an orphan came, so there are no ids to protect.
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
