"""Timing our work beside a peer's, in the same run."""

import inspect
import statistics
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
    """Return the CPU seconds of one call of each work, sync or async, in its median round.

    The works take turns, so that a busy moment on the machine hits them all. The collector runs
    as usual: the best round would be one that it happened to spare.
    """

    async def timed(work, calls):
        started = clock()
        for _ in range(calls):
            if inspect.iscoroutine(result := work()):
                await result
        return max(clock() - started, 1e-9) / calls

    async def calls_in_a_round(work):
        await timed(work, 1)  # A first call imports and connects.
        once = await timed(work, 1)
        return 1 if once > seconds / 2 else max(1, int(seconds / await timed(work, 2)))

    calls = [await calls_in_a_round(work) for work in works]
    samples = [
        [await timed(*pair) for pair in zip(works, calls, strict=True)] for _ in range(rounds)
    ]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


async def cpu_after(*preparations, rounds=5, repeats=1):
    """Like `cpu_each`, for long works that `await prepare()` has to make anew each time.

    A round is the mean of `repeats`. If a full collection falls in about every other work, a median
    of single works would count it always or never.
    """

    async def timed(prepare):
        work = await prepare()
        started = time.process_time()
        await work()
        return time.process_time() - started

    async def mean(prepare):
        return statistics.mean([await timed(prepare) for _ in range(repeats)])

    for prepare in preparations:
        await timed(prepare)  # A first call imports and connects.
    samples = [[await mean(prepare) for prepare in preparations] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]
