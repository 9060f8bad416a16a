"""Which lease saved each turn, and on SQLite, rows whose text a deletion really removes.

SQLite moves the start of a row, up to a page of it, as its neighbours are deleted, and can leave a
copy behind that `secure_delete` never finds. The rest of a row stays where it was written. So a
page of padding goes before the text. Only the file's layout needs it, and no statement names it.
"""

import re

from alembic.operations import Operations
from sqlalchemy import Column, Connection, Text

from beam_agent.storage.errors import StoreError

revision = "0015"
down_revision = "0014"

_DEFINITIONS = """SELECT sql FROM sqlite_master
    WHERE tbl_name = ? COLLATE NOCASE AND sql NOTNULL ORDER BY type != 'table'"""
_FILL_FREE_PAGES = """CREATE TABLE beam_agent_scratch AS
    WITH RECURSIVE pages(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM pages LIMIT {count})
    SELECT zeroblob({size}) FROM pages"""


def upgrade(op: Operations) -> None:
    op.add_column("beam_agent_turns", Column("saved_by", Text))
    connection = op.get_bind()
    if connection.dialect.name != "sqlite":
        return
    size = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
    if connection.exec_driver_sql("SELECT 1 FROM beam_agent_sessions").first():
        _zero_free_pages(connection, size)
    page = f"zeroblob({size})"
    _pad(connection, "beam_agent_turns", "messages", page)
    _pad(connection, "beam_agent_sessions", "suspended", f"iif(suspended NOTNULL, {page}, NULL)")


def _zero_free_pages(connection: Connection, size: int) -> None:
    """Release 0.1.0 left text in them. A page is zeroed as the table that took it is dropped."""
    count = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
    connection.exec_driver_sql(_FILL_FREE_PAGES.format(count=count, size=size))
    connection.exec_driver_sql("DROP TABLE beam_agent_scratch")


def _pad(connection: Connection, name: str, before: str, padding: str) -> None:
    """Make the table anew from its own text, so that whatever the file's owner has added stays.

    It isn't renamed into place, since a view of it would stop that.
    """
    run = connection.exec_driver_sql
    table, *additions = run(_DEFINITIONS, (name,)).scalars()
    place = re.search(rf'["`\[]?\b{before}["`\]]?\s+BLOB\b', table, re.IGNORECASE)
    if place is None:
        raise StoreError(f"its table {name} has been altered, so that {before} isn't a BLOB")
    start, end = table[: place.start()], table[place.start() :]
    stored = run("SELECT name FROM pragma_table_info(?)", (name,)).scalars()
    columns = ", ".join(map(connection.dialect.identifier_preparer.quote, stored))

    run(f"CREATE TABLE beam_agent_scratch AS SELECT rowid AS old_rowid, {columns} FROM {name}")
    run(f"DROP TABLE {name}")
    run(f"{start} padding BLOB AS ({padding}) STORED, {end}")
    run(f"INSERT INTO {name} (rowid, {columns}) SELECT * FROM beam_agent_scratch")
    run("DROP TABLE beam_agent_scratch")
    for statement in additions:
        run(statement)
