"""Rows that outlive their use are deleted by later writers, so no job has to sweep."""

import functools
import random
from typing import Any

from sqlalchemy import Connection, Table, delete, select

from .schema import now_ms

KEEP_MS = 7 * 24 * 3600 * 1000

_ONE_WRITE_IN = 500
_ROWS = 2 * _ONE_WRITE_IN
_dice = random.SystemRandom()  # The global generator may be seeded, and is the application's.


def sweep_sometimes(connection: Connection, table: Table, written: int = 1) -> None:
    """Now and then delete rows past `keep_until_ms`, faster on average than writes add them."""
    if _dice.randrange(_ONE_WRITE_IN) < written:
        connection.execute(_sweep(table))


@functools.cache
def _sweep(table: Table) -> Any:
    # A subquery, so that PostgreSQL reads its clock once and can use the index.
    stale = select(table.c.id).where(table.c.keep_until_ms < select(now_ms()).scalar_subquery())
    unclaimed = stale.limit(_ROWS).with_for_update(skip_locked=True)
    return delete(table).where(table.c.id.in_(unclaimed))
