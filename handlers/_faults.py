"""The bus detaches a handler that raises. Ours outlive what a user's filter or exporter does."""

import logging

from beam_agent._text import describe


class Faults:
    """Logs the first exception of each type, so that a fault on every event is one line."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._seen: set[type] = set()

    def report(self, error: BaseException) -> None:
        if type(error) not in self._seen:
            self._seen.add(type(error))
            log = logging.getLogger("beam_agent.handlers")
            log.warning("%s failed, and carries on: %s", self._source, describe(error))
