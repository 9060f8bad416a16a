"""What features build their tables and statements from, alike on both databases."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import BigInteger, MetaData, Table, Text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

metadata = MetaData()
"""Every table's name starts with `beam_agent_`, since the database may be an application's."""

Key = Text().with_variant(Text(collation="C"), "postgresql")
"""Text that sorts by code point, so that ranges and prefixes use the index."""

_MAX_KEY_BYTES = 1024
_T = TypeVar("_T")


class now_ms(FunctionElement[int]):
    """The database's clock, in milliseconds since 1970. Its clients' clocks may disagree."""

    type = BigInteger()
    inherit_cache = True


@compiles(now_ms, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"


@compiles(now_ms, "postgresql")
def _postgresql_now(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) * 1000 AS BIGINT)"


def upsert(dialect: str, table: Table) -> sqlite.Insert | postgresql.Insert:
    """Return an insert that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return sqlite.insert(table) if dialect == "sqlite" else postgresql.insert(table)


def batches(rows: Sequence[_T], size: int = 10_000) -> Iterator[Sequence[_T]]:
    """Split rows among statements, each of which takes at most 32,766 parameters on SQLite."""
    return (rows[start : start + size] for start in range(0, len(rows), size))


def check_key(name: str, value: object) -> str:
    """Return `value` if both databases can index it."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    encoded = value.encode(errors="replace")
    if not 0 < len(encoded) <= _MAX_KEY_BYTES or "\0" in value or encoded.decode() != value:
        raise ValueError(f"{name} must be 1 to {_MAX_KEY_BYTES} bytes of UTF-8, without NUL")
    return str(value)
