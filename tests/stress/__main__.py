"""A seeded fault campaign against a loopback server: `python -m tests.stress [--short]`."""

import argparse
import gc
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from beam_agent import Agent
from beam_agent.storage import Store
from beam_agent.testing import ScriptedModel
from tests.support.remote import server_process

from .campaign import Round
from .provider import Provider

ROUNDS = 4
IDLE_THREADS_LEAVE_S = 6
BLOCKS_FOR_CACHES = 10_000  # In the full campaign, a twentieth of an object for each run.


def resources(folder):
    """A store's pool of threads grows to a fixed size and stays, so it is left out."""
    for name in ("history.db", "sessions.db"):
        Store(folder / name).close()
    time.sleep(IDLE_THREADS_LEAVE_S)
    gc.collect()
    return {
        "threads": sum("-store" not in thread.name for thread in threading.enumerate()),
        "descriptors": psutil.Process().num_fds(),
        "memory blocks": sys.getallocatedblocks(),
    }


def play(root, folder, seed, numbers, concurrency):
    started, played = time.monotonic(), Round(root, folder, seed, numbers, concurrency)
    tokens = played.play()
    print(
        f"{len(numbers):,} runs in {time.monotonic() - started:.0f} s, {played.peak:,} at once, "
        f"{tokens:,} tokens agreed; worst loop lag {played.lag_s:.2f} s, "
        f"latest timeout {played.lateness_s:.2f} s late\n  {dict(played.endings.most_common())}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="8,000 runs, 500 at once")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    runs, concurrency = (8_000, 500) if options.short else (200_000, 10_000)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536) if most > 0 else 65_536, most))

    with server_process(Provider(options.seed)) as root, tempfile.TemporaryDirectory() as name:
        folder, size = Path(name), runs // ROUNDS
        print("Warming up, to fill caches and open the stores")
        play(root, folder, options.seed, range(runs, runs + 1000), 200)
        Agent(ScriptedModel(["ok"])).run_sync("Start the background loop.")
        before = resources(folder)
        for start in range(0, runs, size):
            play(root, folder, options.seed, range(start, start + size), concurrency)
        after = resources(folder)
        print(f"Before: {before}\nAfter:  {after}")
        assert (
            after["threads"] <= before["threads"] and after["descriptors"] <= before["descriptors"]
        )
        assert after["memory blocks"] <= before["memory blocks"] + BLOCKS_FOR_CACHES
        from . import on_beam  # Late, since importing Beam sets up logging.

        print(f"On Beam: {on_beam.play(root, folder, range(runs // 20)):,} tokens agreed")
    print("The campaign passed.")


if __name__ == "__main__":
    main()
