"""Waiting out a shortage of descriptors in this process, or of connections at the server."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from threading import Condition
from time import monotonic, sleep
from typing import TypeVar

from sqlalchemy import Connection, Engine

_T = TypeVar("_T")
_RATIONED_S = 0.5
_SERVER_IS_FULL = ("too many clients", "too many connections", "connection slots")
_SQLITE_CANT_OPEN = "unable to open database file"
_SERVER_IS_DOWN = (
    "Connection refused",
    "database system is",
    "closed the connection",
    "No such file",
)


def outwait(timeout_s: float, step: Callable[[], _T], restarts: bool = False) -> _T:
    """Repeat `step` while it fails for such a shortage. Raise `TimeoutError` if that lasts.

    With `restarts`, wait for a server that is down too.
    """
    deadline, doubts = monotonic() + timeout_s, 0
    while True:
        try:
            return step()
        except Exception as error:
            if shortage := _shortage_behind(error):
                cause = shortage
            elif restarts and any(phrase in str(error) for phrase in _SERVER_IS_DOWN):
                cause = "the server is down"
            elif _SQLITE_CANT_OPEN in str(error) and (doubts := doubts + 1) <= 3:
                continue  # A shortage may have passed before we looked.
            else:
                raise
        if monotonic() > deadline:
            raise TimeoutError(errno.ETIMEDOUT, cause)
        sleep(0.1)


class Ration:
    """Shares out a process's open connections for a moment, once it has failed to open another.

    Otherwise a thread that has one would go straight on to its next job, and starve the rest.
    """

    def __init__(self) -> None:
        self._changed = Condition()
        self._waiting: list[float] = []
        self._in_use = self._allowed = 0  # Both count a connection that is still being opened.
        self._ends = -inf

    @contextmanager
    def connect(self, engine: Engine, rank: float) -> Iterator[Connection]:
        """Of the callers that have to wait, the one with the lowest `rank` goes first."""
        self._take_turn(rank)
        try:
            with self._open(engine) as connection:
                yield connection
        finally:
            with self._changed:
                self._in_use -= 1
                self._changed.notify_all()

    def _take_turn(self, rank: float) -> None:
        def is_turn() -> bool:
            return self._in_use < self._allowed and rank == min(self._waiting)

        with self._changed:
            if (left_s := self._ends - monotonic()) > 0:
                self._waiting.append(rank)
                try:
                    self._changed.wait_for(is_turn, left_s)
                finally:
                    self._waiting.remove(rank)
                    self._changed.notify_all()
            self._in_use += 1

    def _open(self, engine: Engine) -> Connection:
        try:
            return engine.connect()
        except Exception as error:
            if _shortage_behind(error):
                with self._changed:
                    # As many as the others have. With none, one caller at a time tries again.
                    self._allowed = max(self._in_use - 1, 1)
                    self._ends = monotonic() + _RATIONED_S
            raise


def _shortage_behind(error: Exception) -> str | None:
    if any(phrase in str(error) for phrase in _SERVER_IS_FULL):
        return "the server has too many connections"
    if os.strerror(errno.EMFILE) in str(error) or _out_of_descriptors():
        return "this process has too many open files"
    return None


def _out_of_descriptors() -> bool:
    """Try to open some, since SQLite's errors and a failed import's don't name this cause."""
    try:
        with ExitStack() as opened:
            for _ in range(4):  # For a database, its log, the log's index and their directory.
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return False
