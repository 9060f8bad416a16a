"""Work for the process's exit, in a forked child of multiprocessing too, which skips `atexit`."""

import atexit
from collections.abc import Callable
from contextlib import ExitStack
from math import inf
from multiprocessing import parent_process
from multiprocessing.util import Finalize, register_after_fork
from time import monotonic, sleep

_hooks: dict[Callable[[], object], None] = {}
_stops: list[Callable[[], object]] = []
_closers: list[Callable[[], object]] = []


def at_exit(hook: Callable[[], object]) -> None:
    """Call `hook` at exit. The latest hook runs first, and a hook may be called twice."""
    _hooks[hook] = None


def not_at_exit(hook: Callable[[], object]) -> None:
    """Undo `at_exit(hook)`."""
    _hooks.pop(hook, None)


def before_exit_hooks(stop: Callable[[], object]) -> None:
    """Have `stop` end work that is under way, so that the hooks can save what it leaves."""
    _stops.append(stop)


def after_exit_hooks(close: Callable[[], object]) -> None:
    """Have `close` release something that any of the hooks may still use."""
    _closers.append(close)


def wait_for(is_done: Callable[[], bool], seconds: float = inf) -> None:
    """Block a hook until other threads are done, or for at most `seconds`."""
    deadline = monotonic() + seconds
    while not is_done() and monotonic() < deadline:
        sleep(0.005)


@atexit.register
def _wind_up() -> None:
    for stop in _stops:
        stop()
    _run_hooks()


def _run_hooks() -> None:
    with ExitStack() as stack:
        for hook in (*_closers, *_hooks):
            stack.callback(hook)


def _finalize(run: Callable[[], None]) -> None:
    """A child of multiprocessing runs the hooks but stops no work: its other threads may go on."""
    Finalize(None, run, exitpriority=0)


register_after_fork(_run_hooks, _finalize)
if parent_process() is not None:  # First imported in the child.
    _finalize(_run_hooks)
