"""`telemetry.execute` beside blinker and pyee. The handlers do nothing."""

import time
import timeit
from contextlib import ExitStack

import blinker
import pyee

from beam_agent import telemetry

from .harness import Row

EMITS = {
    "ours": "execute('app.hit', numbers, labels)",
    "blinker": "signal.send('app.hit', measurements=numbers, metadata=labels)",
    "pyee": "emitter.emit('app.hit', 'app.hit', numbers, labels)",
}


async def rows():
    for count, target in ((0, 2), (1, 2), (5, 1.5)):
        signal, emitter = blinker.Signal(), pyee.EventEmitter()
        names = {"numbers": {"count": 1}, "labels": {"cache": "users"}}
        names |= {"execute": telemetry.execute, "signal": signal, "emitter": emitter}
        with ExitStack() as attached:
            for id in range(count):

                def handler(event, measurements, metadata):
                    pass

                signal.connect(handler, weak=False)
                emitter.on("app.hit", handler)
                attached.enter_context(telemetry.attach(id, "app.hit", handler))
            timers = {
                k: timeit.Timer(v, timer=time.process_time, globals=names) for k, v in EMITS.items()
            }
            rounds = [{k: t.timeit(50_000) / 50_000 for k, t in timers.items()} for _ in range(9)]
        best = {name: min(each[name] for each in rounds) for name in EMITS}
        peer = min("blinker", "pyee", key=best.get)
        yield Row(f"`execute`, handlers: {count}", best["ours"], peer, best[peer], target)
