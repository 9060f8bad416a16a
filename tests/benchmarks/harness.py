"""Timing our work beside a peer's, in the same run."""

import inspect
import time
from typing import NamedTuple

from . import peers  # noqa: F401  Importing it turns off the peers' phone-home telemetry.


class Row(NamedTuple):
    """Costs, so less is better. `target` is the least that `theirs / ours` should be."""

    work: str
    ours: float
    peer: str | None = None
    theirs: float | None = None
    target: float | None = None
    unit: str = "s"


async def cpu_each(*works, rounds=7, seconds=0.15, clock=time.process_time):
    """Return the CPU seconds of one call of each work, sync or async, in its best round.

    The works take turns, so that a busy moment on the machine hits them all.
    """

    async def timed(work, calls):
        started = clock()
        for _ in range(calls):
            if inspect.iscoroutine(result := work()):
                await result
        return max(clock() - started, 1e-9) / calls

    for work in works:
        await timed(work, 2)
    calls = [max(1, int(seconds / await timed(work, 2))) for work in works]
    samples = [
        [await timed(*pair) for pair in zip(works, calls, strict=True)] for _ in range(rounds)
    ]
    return [min(column) for column in zip(*samples, strict=True)]
