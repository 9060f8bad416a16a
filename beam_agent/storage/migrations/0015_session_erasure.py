"""Which lease saved each turn, and on SQLite, rows whose text a deletion really removes.

SQLite moves the start of a row, up to a page of it, as its neighbours are deleted, and can leave a
copy behind that `secure_delete` never finds. The rest of a row stays where it was written. So a
page of padding goes before the text. Only the file's layout needs it, and no statement names it.
"""

from alembic.operations import Operations
from sqlalchemy import Column, Computed, Connection, LargeBinary, MetaData, Table, Text

revision = "0015"
down_revision = "0014"

_OWNERS_ADDITIONS = """SELECT sql FROM sqlite_master
    WHERE tbl_name = ? AND type IN ('index', 'trigger') AND sql IS NOT NULL"""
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
    """Make the table anew. It isn't renamed into place, since a view of it would stop that."""
    old = Table(name, MetaData(), autoload_with=connection)
    columns = [
        Column(each.name, each.type, primary_key=each.primary_key, nullable=each.nullable)
        for each in old.columns
    ]
    place = old.columns.keys().index(before)
    columns.insert(place, Column("padding", LargeBinary, Computed(padding, persisted=True)))
    additions = connection.exec_driver_sql(_OWNERS_ADDITIONS, (name,)).scalars().all()

    connection.exec_driver_sql(f"CREATE TABLE beam_agent_scratch AS SELECT * FROM {name}")
    old.drop(connection)
    Table(name, MetaData(), *columns).create(connection)
    connection.exec_driver_sql(f"INSERT INTO {name} SELECT * FROM beam_agent_scratch")
    connection.exec_driver_sql("DROP TABLE beam_agent_scratch")
    for statement in additions:
        connection.exec_driver_sql(statement)
