"""PostgreSQL connections that give up on a frozen server, but not on a busy one.

Nothing on a socket tells a long statement from a server that will never answer, and TCP stays
alive for both. So a connection that has heard nothing for a while asks, on a second connection,
whether the server is still at work on its statement.
"""

import select
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import datetime
from math import inf
from time import monotonic
from typing import Any

import psycopg
from psycopg import waiting
from psycopg.errors import ConnectionTimeout

from .._runtime.threads import in_background
from .stalls import BRIEF_S, Stalls

# Not psycopg's default, written in C: in 3.2.4 it never resumes an operation that gets no answer.
_wait = waiting.wait_poll if hasattr(select, "poll") else waiting.wait_select
_TICK_S = 0.1
_PING_S = 3.0
_ROOM_KNOWN_S = 0.5
_PROBES = 4  # For each `longest_silence_s`, so that a slow answer still comes in time.
_LONGEST_STATEMENT = 100  # Times `longest_silence_s`. A frozen process can look busy for ever.

# A pooler makes up the process id that it gives its clients, and then this finds nothing.
_STARTED = "SELECT backend_start FROM pg_stat_activity WHERE pid = %s AND pid = pg_backend_pid()"
# Frees the locks of a client that froze or vanished, unless the server's owner has set a limit.
_END_IF_ABANDONED = """SELECT set_config('idle_in_transaction_session_timeout', %s, false)
    WHERE current_setting('idle_in_transaction_session_timeout') = '0'"""
_ABANDONED_AFTER_S = 60
_THAT_PROCESS = "FROM pg_stat_activity WHERE pid = %s AND backend_start = %s"
_WORKING = f"""SELECT 1 {_THAT_PROCESS}
    AND state NOT LIKE 'idle%%' AND wait_event_type IS DISTINCT FROM 'Client'"""
_TERMINATE = f"SELECT pg_terminate_backend(pid) {_THAT_PROCESS}"


class Server:
    """Makes the connections to one database."""

    def __init__(self, stalls: Stalls) -> None:
        self.stalls = stalls
        self.orphans: set[tuple[int, datetime]] = set()
        """The server's processes that we have lost. One that hasn't noticed keeps its locks."""
        self._had_room, self._next_try = True, -inf

    def connect(self, options: dict[str, Any]) -> "Watched":
        connection = self.open(options)
        try:
            connection.execute(f"SET lock_timeout = {round(self.stalls.timeout_s * 1000) or 1}")
            with suppress(psycopg.ProgrammingError):  # Its owner may have hidden the view.
                pid = connection.info.backend_pid
                if (row := connection.execute(_STARTED, [pid]).fetchone()) and row[0]:
                    connection.process = pid, row[0]
                    # Only here, since a pooler would pass the setting on to other programs.
                    idle_s = round(max(self.stalls.timeout_s, _ABANDONED_AFTER_S))
                    connection.execute(_END_IF_ABANDONED, [f"{idle_s}s"])
        except BaseException:
            connection.close()
            raise
        connection.autocommit = False
        info = connection.info  # Of several hosts, a probe has to ask this one.
        connection.options = {**options, "host": info.host, "port": info.port}
        if info.hostaddr:
            connection.options["hostaddr"] = info.hostaddr
        return connection

    def end_orphans(self, connection: "Watched") -> None:
        """Terminate the `orphans`, to free their locks. Call it outside a transaction."""
        for orphan in list(self.orphans):
            with suppress(psycopg.ProgrammingError):
                connection.execute(_TERMINATE, orphan)
            connection.rollback()
            self.orphans.discard(orphan)

    def has_room(self, options: dict[str, Any]) -> bool:
        """Say whether the server takes a new connection. One try answers for a moment's callers."""
        if monotonic() > self._next_try:
            self._next_try = inf  # Other threads take the last answer meanwhile.
            try:
                self.open(options).close()
                self._had_room = True
            except (psycopg.OperationalError, OSError):
                self._had_room = False
            finally:
                self._next_try = monotonic() + _ROOM_KNOWN_S
        return self._had_room

    def open(self, options: dict[str, Any]) -> "Watched":
        """Connect in a thread: libpq's timeout is for each address, and leaves out the lookup."""

        def connect() -> Watched:
            try:
                connection = Watched.connect(**{**options, "autocommit": True})
            except psycopg.OperationalError as error:
                if not isinstance(error, ConnectionTimeout):
                    self.stalls.answered()
                raise
            self.stalls.answered()
            connection.server = self
            return connection

        asked, opening = self.stalls.asked(), in_background(connect)
        try:
            while not wait([opening], _TICK_S).done:
                if monotonic() > self.stalls.deadline(asked):
                    raise ConnectionTimeout
        except BaseException:
            opening.add_done_callback(_close_unwanted)
            raise
        return opening.result()


class Watched(psycopg.Connection[Any]):
    server: Server
    process: tuple[int, datetime] | None = None
    options: dict[str, Any] | None = None
    """How a probe connects. A probe's own connection has none."""

    def wait(self, gen: Any, *_: Any, **__: Any) -> Any:
        """Do the I/O of one operation. All of psycopg's goes through here.

        Ctrl-C hangs up, where psycopg would ask the server to cancel and then wait again.
        """
        try:
            return _wait(self._watch(gen), self.pgconn.socket, interval=_TICK_S)
        except BaseException as error:
            gave_up = isinstance(error, ConnectionTimeout) or not isinstance(error, Exception)
            if self.process and (gave_up or self.broken):
                self.server.orphans.add(self.process)
            if gave_up:
                self.close()
            raise

    def _watch(self, operation: Any) -> Any:
        """Pass on what `operation` waits for, and what is ready. Each tick resumes it with 0."""
        stalls = self.server.stalls
        try:
            wanted = next(operation)
            while True:
                ready = yield from self._until_ready(wanted)
                if ready & waiting.Ready.R:
                    stalls.answered()
                wanted = operation.send(ready)
        except StopIteration as end:
            return end.value

    def _until_ready(self, wanted: Any) -> Any:
        """Wait for the socket. Each probe that finds the server at work restarts the deadline."""
        stalls = self.server.stalls
        began = asked = probed = stalls.asked()
        probe: Future[bool] | None = None
        reprieve = -inf  # The first probe gets its time, even if it was this process that stalled.
        # Only the pool's ping runs outside a transaction. If that fails, the pool connects anew.
        latest = began + _PING_S if self.options and self.autocommit else inf
        while not (ready := (yield wanted)):
            now, silence_s = monotonic(), stalls.longest_silence_s
            if probe and probe.done():
                if probe.result() and now < began + _LONGEST_STATEMENT * silence_s:
                    asked = stalls.asked()
                probe = None
            if self.options and not probe and now > max(probed, asked) + silence_s / _PROBES:
                if probed <= asked:
                    reprieve = now + BRIEF_S
                probe, probed = in_background(self._is_being_served), now
            if now > max(min(stalls.deadline(asked), latest), reprieve):
                raise ConnectionTimeout
        return ready

    def _is_being_served(self) -> bool:
        try:
            with self.server.open(self.options or {}) as other:
                if self.process is None:
                    return bool(other.execute("SELECT 1").fetchone())
                return bool(other.execute(_WORKING, self.process).fetchone())
        except Exception as error:
            return "FATAL" in str(error)  # A server too busy for one more connection is alive.


def _close_unwanted(opening: "Future[Watched]") -> None:
    if not opening.exception():
        opening.result().close()
