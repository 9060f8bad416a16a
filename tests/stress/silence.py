"""The marker is in every goal, reply, argument, result, error and key, and must be in no export.

Workers look for it in their own handlers' output. Here are the log's reader and the history.
"""

from sqlalchemy import inspect, text

from beam_agent.storage import Store
from tests.support.checks import MARKER

CONVERSATIONS = "beam_agent_sessions", "beam_agent_turns"


def problems(round):
    yield from round.log_problems
    made, dropped = (round.count(name) for name in ("log records", "log records dropped"))
    if made != round.log_lines + dropped:
        yield f"of {made} log records, {round.log_lines} were read and {dropped} counted as dropped"
    yield from Store(round.plan.store).read_sync(_tables_with_the_marker)


def _tables_with_the_marker(connection):
    return [
        f"the marker is in {table}"
        for table in inspect(connection).get_table_names()
        if table not in CONVERSATIONS
        and any(MARKER in str([*row]) for row in connection.execute(text(f"SELECT * FROM {table}")))
    ]
