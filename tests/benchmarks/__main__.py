"""Run each `bench_*.py` in a process of its own: `python -m tests.benchmarks [NAME ...] [--write]`.

A benchmark module has `async def rows()`, which yields `harness.Row`s. With `--write`, the
figures replace those in docs/performance.md.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import report

ALL = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def main(arguments):
    results = {}
    for name in [each for each in arguments if each != "--write"] or ALL:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(report.measure, name).result()
        print(f"\n{name}\n\n{report.table(results[name])}", flush=True)
    if "--write" in arguments:
        report.write(results)


if __name__ == "__main__":
    main(sys.argv[1:])
