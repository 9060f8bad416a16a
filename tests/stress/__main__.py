"""A seeded campaign of real faults, on servers of its own: `python -m tests.stress [--short]`."""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from beam_agent.storage import Store
from tests.support.remote import server_process

from . import consent, conservation, postgres, silence, summary, turns
from .campaign import Round
from .plan import FULL, SHORT, Plan
from .provider import Provider, take_books
from .workers import Worker

BLOCKS_FOR_CACHES = 20_000  # In the full campaign, under a fifth of an object for each visit.
TURNS_TO_END_A_RUN = 8


def late_timeouts(round):
    """A run needs a few turns of the loop to end, and each may take as long as the worst did."""
    for report in round.reports:
        latest_s = max((visit.late_s or 0 for visit in report.visits), default=0)
        if latest_s > TURNS_TO_END_A_RUN * report.lag_s + 0.25:
            yield f"a timeout was {latest_s:.2f} s late, with a loop lag of {report.lag_s:.2f} s"


def audit(round):
    found = {
        "Workers": [f"{r.role}: {problem}" for r in round.reports for problem in r.problems],
        "Consent": [*consent.problems(round)],
        "Conservation": [*conservation.problems(round, take_books(round.plan.provider))],
        "Silence": [*silence.problems(round)],
        "Turns": [*turns.problems(round)],
        "Timeouts": [*late_timeouts(round)],
        "Coverage": [*summary.problems(round)],
    }
    for name, problems in found.items():
        if problems:
            print(f"{name} FAILED, {len(problems):,} times:", *problems[:3], sep="\n  ")
    return not any(found.values())


def play_rounds(plan, server):
    """The first round fills the caches, so growth is measured from its end."""
    passed = True
    with Worker(plan, "steady") as steady:
        for number in range(plan.size.rounds):
            round = Round(plan, number, steady, server)
            round.play()
            if measured := number in (0, plan.size.rounds - 1):
                steady.tell("resources")
            print(*summary.describe(round), sep="\n")
            passed &= audit(round)
            for store in plan.stores:  # Or the next round's outages would reach the audit.
                Store(store).close()
            if measured:
                after = steady.answer("resources")
                print(f"  The steady worker holds {after}")
            if number == 0:
                most = after | {"memory blocks": after["memory blocks"] + BLOCKS_FOR_CACHES}
        steady.tell()
        steady.wait_for_exit()
    if grown := [name for name in most if after[name] > most[name]]:
        print(f"Leaks FAILED: {grown}")
    return passed and not grown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="two small rounds, as in CI")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    size = SHORT if options.short else FULL
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))  # Leave no frozen server.
    if not (binaries := postgres.find_binaries()):
        if os.environ.get("CI"):
            sys.exit("CI needs PostgreSQL's binaries under /usr/lib/postgresql.")
        print("Skipping PostgreSQL's faults: it has no binaries under /usr/lib/postgresql.")

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root = stack.enter_context(server_process(Provider(options.seed)))
        server = binaries and stack.enter_context(postgres.own_server(binaries))
        store = f"sqlite:///{folder}/store.db?timeout={size.patience_s}"
        if server:
            store = f"{server.url}?timeout={size.store_timeout_s}"
        passed = play_rounds(Plan(options.seed, size, folder, root, store), server)
        from . import on_beam  # Late, since importing Beam sets up logging.

        print(f"On Beam: {on_beam.play(root, folder, range(size.runs_on_beam)):,} tokens agreed")
    if not passed:
        sys.exit("The campaign failed.")
    print("The campaign passed.")


if __name__ == "__main__":
    main()
