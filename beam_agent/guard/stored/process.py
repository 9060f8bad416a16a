"""A process has one writer for each store. This is what becomes of them at its exit and a fork."""

import time
from functools import partial
from threading import Lock
from weakref import WeakValueDictionary

from ..._runtime import notices
from ..._runtime.drains import on_drain
from ..._runtime.exits import at_exit, wait_for
from ..._runtime.forks import after_fork
from ...storage import Store
from ..amounts import ZERO
from .account import SEPARATOR
from .writer import Writer

_EXIT_SECONDS = 5.0
_log = notices.divert("beam_agent.budgets")
_writers: "WeakValueDictionary[Store, Writer]" = WeakValueDictionary()
_opening = Lock()


def writer_for(store: Store) -> Writer:
    with _opening:
        return _writers.setdefault(store, Writer(store))


def _store_the_rest() -> None:
    latest = time.monotonic() + _EXIT_SECONDS
    for writer in list(_writers.values()):
        seconds = min(latest - time.monotonic(), writer.store.patience_s())
        wait_for(partial(_owes_nothing, writer), seconds)
        for id, tokens, cost in _charges_of(writer):
            message = "The budget %s in %s is out of reach, and lacks %d tokens (%d nano-USD)"
            _log.error(message, id.replace(SEPARATOR, " "), writer.store, tokens, cost)


def _owes_nothing(writer: Writer) -> bool:
    """Unused holds count too, or they would pass for lost calls."""
    return not writer.owing


def _charges_of(writer: Writer) -> list[tuple[str, int, int]]:
    return [(id, *amount) for id, amount in writer.unsaved().items() if amount != ZERO]


at_exit(_store_the_rest)
on_drain(lambda: all(map(_owes_nothing, list(_writers.values()))))


@after_fork
def _leave_the_charges_to_the_parent() -> None:
    global _opening
    _opening = Lock()
    for writer in list(_writers.values()):
        writer.start_afresh()
