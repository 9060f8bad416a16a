"""Named values that each key of a keyed agent keeps from one job to the next, and their journal.

One launch's entries for one key form a chain, each naming its parent. The store's `Tip` for a chain
is the last entry whose writes are in the values. The table of tips also has each chain's counters,
as rows whose `step` is the count, and the ids given to `note`. Calls under way at once share their
transactions.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Index,
    LargeBinary,
    Table,
    Text,
    bindparam,
    delete,
    func,
    select,
    update,
)

from .. import _json
from .errors import StoreError
from .expiry import KEEP_MS, sweep_sometimes
from .longterm_records import EMPTY, Commit, Entry, Fork, Found, Head, Query, Tip, Value
from .schema import Key, batches, metadata, now_ms, upsert

FORMAT_VERSION = 2

longterm = Table(
    "beam_agent_longterm",
    metadata,
    Column("owner", Key, primary_key=True),
    Column("name", Key, primary_key=True),
    Column("value", LargeBinary, nullable=False),
    Column("writer", Text),
)
journal = Table(
    "beam_agent_longterm_journal",
    metadata,
    Column("id", Key, primary_key=True),
    Column("chain", Key, nullable=False),
    Column("step", BigInteger, nullable=False),
    Column("alias", Key, nullable=False, index=True),
    Column("undone", Boolean, nullable=False),
    Column("entry", LargeBinary, nullable=False),
    Column("keep_until_ms", BigInteger, nullable=False, index=True),
    Index("ix_beam_agent_longterm_journal_chain", "chain", "step"),
)
tips = Table(
    "beam_agent_longterm_tips",
    metadata,
    Column("id", Key, primary_key=True),
    Column("step", BigInteger, nullable=False),
    Column("entry_id", Text, nullable=False),
    Column("keep_until_ms", BigInteger, nullable=False, index=True),
    Column("worker", Text),
    Column("stored_ms", BigInteger),
)

_FOR_GOOD_MS = 2**62
_MOST_PROBES = 2500
_owner, _name = longterm.c.owner, longterm.c.name
_LOAD = select(longterm).where(
    _owner.in_(bindparam("owners", expanding=True)), _name.in_(bindparam("names", expanding=True))
)
# Not LIKE, which has wildcards and, on SQLite, ignores case. Matches sort first from the prefix.
_ONWARDS = select(longterm).where(_owner == bindparam("owner"), _name >= bindparam("prefix"))
_page = _ONWARDS.order_by(_name).limit(bindparam("limit")).subquery()
_SEARCH = select(_page).where(
    func.substr(_page.c.name, 1, func.length(bindparam("prefix", type_=Text)))
    == bindparam("prefix")
)
_DELETE = delete(longterm).where(_owner == bindparam("of"), _name == bindparam("named"))
_TIPS = select(tips, (now_ms() - tips.c.stored_ms).label("age_ms")).where(
    tips.c.id.in_(bindparam("ids", expanding=True))
)
_STANDING = select(journal).where(
    journal.c.alias.in_(bindparam("ids", expanding=True)), ~journal.c.undone
)
_BY_ID = select(journal).where(journal.c.id.in_(bindparam("ids", expanding=True)))
_MARK = update(journal).where(journal.c.id == bindparam("of")).values(undone=True)


def look_up(queries: Sequence[Query], connection: Connection) -> list[Found]:
    found = _tips(connection, [id for each in queries for id in (each.chain, *each.counters)])
    loaded = _load(connection, ((each.owner, name) for each in queries for name in each.names))
    standing = defaultdict(list)
    for row in _rows(connection, _STANDING, [alias for each in queries for alias in each.aliases]):
        standing[row.alias].append(row)
    named = _rows(connection, _BY_ID, [id for query in queries for id in query.ids])
    by_id = {row.id: _decode(row.entry) for row in named}

    def answer(query: Query) -> Found:
        owner, chain = query.owner, query.chain
        values = {name: loaded[owner, name] for name in query.names if (owner, name) in loaded}
        for prefix, limit in query.pages:
            page = connection.execute(_SEARCH, {"owner": owner, "prefix": prefix, "limit": limit})
            values |= {row.name: _value(row) for row in page}
        others = (row for each in query.aliases for row in standing[each] if row.chain != chain)
        entries = [_decode(row.entry) for row in others]
        counts = {id: found[id].step if id in found else 0 for id in query.counters}
        row = found.get(chain)
        return Found(
            _head(row) if row else Head(), row and row.age_ms, values, entries, by_id, counts
        )

    return list(map(answer, queries))


def find_fork(owner: str, chain: str, stored: Tip, own: Tip, connection: Connection) -> Fork | None:
    """Walk back from both tips to the entry that they share.

    Return None if entries between them have expired. But where the store's tip has too, the key has
    only been idle, and there is nothing to do.
    """
    ours = select(journal.c.entry).where(journal.c.chain == chain)
    was_undone = select(journal.c.undone).where(journal.c.id == own[1])
    if stored == EMPTY and not connection.scalar(was_undone):
        return Fork([], [], {})
    newer = connection.scalars(ours.where(journal.c.step > min(stored, own)[0]))
    known = {entry.id: entry for entry in map(_decode, newer)}
    ends, paths = [stored, own], (list[Entry](), list[Entry]())
    while ends[0] != ends[1]:
        side = ends.index(max(ends))
        if (id := ends[side][1]) not in known:
            if (older := connection.scalar(ours.where(journal.c.id == id))) is None:
                return None
            known[id] = _decode(older)
        paths[side].append(known[id])
        ends[side] = known[id].step - 1, known[id].parent
    names = {name for path in paths for entry in path for name in entry.writes}
    loaded = _load(connection, ((owner, name) for name in names))
    return Fork(*paths, {name: loaded.get((owner, name)) for name in names})


def note(ids: Sequence[str], connection: Connection) -> set[str]:
    """Keep these ids for as long as entries are kept, and return those that were there already."""
    known = set(_tips(connection, ids))
    _touch(connection, ids)
    return known


def commit(commits: Sequence[Commit], connection: Connection) -> list[bool]:
    """Apply each commit whole, or not at all, and say which were applied."""
    _lock(connection, commits)
    heads = {id: _head(row) for id, row in _tips(connection, [c.chain for c in commits]).items()}
    stored = _load(connection, ((each.owner, name) for each in commits for name in _names(each)))
    values: dict[tuple[str, str], Value | None] = dict(stored)
    moved: dict[str, dict[str, Any]] = {}
    lasting: dict[str, dict[str, Any]] = {}
    applied, rows, marks = [], {}, []
    for each in commits:
        owner, chain = each.owner, each.chain
        seen = (name for name in _names(each) if name in each.seen)
        same = all(values.get((owner, name)) == each.seen[name] for name in seen)
        applied.append(same and heads[chain] == each.seen_head)
        if not applied[-1]:
            continue
        values |= {(owner, name): value for name, value in each.restored.items()}
        marks += [{"of": id} for id in each.undone]
        moved |= {id: _tip_row(id, (n, ""), each.worker) for id, n in each.counts.items()}
        for entry in each.entries:
            before = {name: values.get((owner, name)) for name in entry.writes}
            values |= {(owner, name): Value(text, chain) for name, text in entry.writes.items()}
            rows[entry.id] = _row(chain, entry._replace(before=before))
        heads[chain] = Head(each.tip, each.worker)
        (lasting if each.lasting else moved)[chain] = _tip_row(chain, each.tip, each.worker)
    _store_values(connection, {at: new for at, new in values.items() if new != stored.get(at)})
    if marks:
        connection.execute(_MARK, marks)
    _upsert(connection, journal, list(rows.values()), keep_until_ms=now_ms() + KEEP_MS)
    for changed, until in (lasting, _FOR_GOOD_MS), (moved, now_ms() + KEEP_MS):
        _upsert(connection, tips, list(changed.values()), keep_until_ms=until, stored_ms=now_ms())
    sweep_sometimes(connection, journal, 2 * len(rows))
    sweep_sometimes(connection, tips, 2 * (len(moved) + len(lasting)))
    return applied


def _names(commit: Commit) -> set[str]:
    return {*commit.restored, *(name for entry in commit.entries for name in entry.writes)}


def _lock(connection: Connection, commits: Sequence[Commit]) -> None:
    """Hold each chain's row, and one named after its owner, which keeps other jobs out as well."""
    owners = (sha256(each.owner.encode()).hexdigest() for each in commits)
    _touch(connection, [*owners, *(each.chain for each in commits)])


def _touch(connection: Connection, ids: Iterable[str]) -> None:
    """Lock these rows of the table of tips, and add those that are missing."""
    insert = upsert(connection.dialect.name, tips).values(
        step=0, entry_id="", keep_until_ms=now_ms() + KEEP_MS
    )
    touch = insert.on_conflict_do_update(index_elements=["id"], set_={"step": tips.c.step})
    # In one order, so that two writers can't deadlock.
    connection.execute(touch.returning(tips.c.id), [{"id": id} for id in sorted(set(ids))])


def _tips(connection: Connection, ids: Sequence[str]) -> dict[str, Any]:
    return {row.id: row for row in _rows(connection, _TIPS, ids)}


def _head(row: Any) -> Head:
    return Head((row.step, row.entry_id), row.worker, row.stored_ms)


def _tip_row(id: str, tip: Tip, worker: str) -> dict[str, Any]:
    return {"id": id, "step": tip[0], "entry_id": tip[1], "worker": worker}


def _rows(connection: Connection, statement: Any, ids: Sequence[str]) -> Iterator[Any]:
    for some in batches(ids, _MOST_PROBES):
        yield from connection.execute(statement, {"ids": some})


def _load(
    connection: Connection, wanted: Iterable[tuple[str, str]]
) -> dict[tuple[str, str], Value]:
    return {
        (row.owner, row.name): _value(row)
        for owners, names in _rectangles(wanted)
        for row in connection.execute(_LOAD, {"owners": list(owners), "names": list(names)})
    }


def _rectangles(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[set[str], set[str]]]:
    """Cover pairs with few sets of owners and names. SQLite scans the table for a list of pairs."""
    owners, names = set[str](), set[str]()
    for owner, name in sorted(pairs, key=lambda pair: pair[1]):
        owners.add(owner)
        names.add(name)
        if len(owners) * len(names) >= _MOST_PROBES:
            yield owners, names
            owners, names = set(), set()
    if owners:
        yield owners, names


def _store_values(connection: Connection, values: Mapping[tuple[str, str], Value | None]) -> None:
    rows = [
        {"owner": owner, "name": name, "value": value.text.encode(), "writer": value.writer}
        for (owner, name), value in values.items()
        if value is not None
    ]
    _upsert(connection, longterm, rows)
    if gone := [{"of": at[0], "named": at[1]} for at, value in values.items() if value is None]:
        connection.execute(_DELETE, gone)


def _upsert(connection: Connection, table: Table, rows: list[dict[str, Any]], **more: Any) -> None:
    if rows:
        insert = upsert(connection.dialect.name, table).values(**more)
        new = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
        replace = insert.on_conflict_do_update(index_elements=table.primary_key, set_=new)
        # With something to return, SQLAlchemy sends all the rows in one statement.
        connection.execute(replace.returning(*table.primary_key), rows)


def _value(row: Any) -> Value:
    return Value(row.value.decode(), row.writer)


def _row(chain: str, entry: Entry) -> dict[str, Any]:
    before = {name: value and list(value) for name, value in entry.before.items()}
    maps = {"reads": dict(entry.reads), "writes": dict(entry.writes), "before": before}
    encoded = _json.dumps({"version": FORMAT_VERSION, **entry._asdict(), **maps})
    columns = {"id": entry.id, "chain": chain, "step": entry.step, "alias": entry.alias}
    return columns | {"undone": False, "entry": encoded}


def _decode(stored: bytes) -> Entry:
    fields = _json.loads(stored)
    if fields.pop("version") != FORMAT_VERSION:
        raise StoreError("its journal of long-term memory is of another release")
    before = {name: value and Value(*value) for name, value in fields.pop("before").items()}
    counted = fields.pop("counted")
    return Entry(**fields, before=before, counted=counted and tuple(counted))
