"""Waiting out a shortage of descriptors in this process, or of connections at the server."""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic, sleep
from typing import TypeVar

_T = TypeVar("_T")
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
            if any(phrase in str(error) for phrase in _SERVER_IS_FULL):
                cause = "the server has too many connections"
            elif os.strerror(errno.EMFILE) in str(error) or _out_of_descriptors():
                cause = "this process has too many open files"
            elif restarts and any(phrase in str(error) for phrase in _SERVER_IS_DOWN):
                cause = "the server is down"
            elif _SQLITE_CANT_OPEN in str(error) and (doubts := doubts + 1) <= 3:
                continue  # A shortage may have passed before we looked.
            else:
                raise
        if monotonic() > deadline:
            raise TimeoutError(errno.ETIMEDOUT, cause)
        sleep(0.1)


def _out_of_descriptors() -> bool:
    """Try to open some, since SQLite's errors and a failed import's don't name this cause."""
    try:
        with ExitStack() as opened:
            for _ in range(4):  # For a database, its log, the log's index and their directory.
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return False
