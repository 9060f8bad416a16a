"""Named values that each key of a keyed agent keeps from one job to the next."""

from collections.abc import Mapping

from sqlalchemy import Column, Connection, LargeBinary, Table, func, select

from .schema import Key, metadata, upsert

longterm = Table(
    "beam_agent_longterm",
    metadata,
    Column("owner", Key, primary_key=True),
    Column("name", Key, primary_key=True),
    Column("value", LargeBinary, nullable=False),
)


def search(owner: str, prefix: str, limit: int, connection: Connection) -> dict[str, bytes]:
    """Return the first rows, by name, whose names start with `prefix`."""
    name = longterm.c.name
    # Not LIKE, which has wildcards and, on SQLite, ignores case. Matches sort first from `prefix`.
    onwards = select(name, longterm.c.value).where(longterm.c.owner == owner, name >= prefix)
    page = onwards.order_by(name).limit(limit).subquery()
    matches = select(page).where(func.substr(page.c.name, 1, len(prefix)) == prefix)
    return {row.name: row.value for row in connection.execute(matches)}


def save(owner: str, values: Mapping[str, bytes], connection: Connection) -> None:
    insert = upsert(connection.dialect.name, longterm)
    connection.execute(
        insert.on_conflict_do_update(
            index_elements=longterm.primary_key, set_={"value": insert.excluded.value}
        ),
        # In one order, so that two writers of the same rows can't deadlock.
        [{"owner": owner, "name": name, "value": values[name]} for name in sorted(values)],
    )
