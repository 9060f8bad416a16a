"""One SQL store, on SQLite or PostgreSQL, for everything that outlives a process.

A feature declares its tables on `schema.metadata` in a module of its own, adds a file to
`migrations/`, and hands functions of a `Connection` to `Store.read` and `Store.write`.
"""

from .._checks import needs_extra
from .errors import StoreError

with needs_extra("sql"):
    from .store import Store, StoreLike

__all__ = ["Store", "StoreError", "StoreLike"]
