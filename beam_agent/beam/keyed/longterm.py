"""A key's long-term memory, as one activation sees it."""

from functools import partial
from typing import Any

from ... import _json
from ..._checks import check_count
from ...storage import Store, longterm
from ...storage.schema import check_key
from .replay import Replay


class LongTerm:
    """JSON values by name. Reads see this activation's writes, which are stored if it commits."""

    def __init__(self, store: Store, owner: str, replay: Replay, origin: str) -> None:
        self._store = store
        self._owner = check_key("the key, with its longterm_namespace,", owner)
        self._replay = replay
        self._origin = origin
        self._writes: dict[str, bytes] = {}

    async def load(self, name: str, default: Any = None) -> Any:
        found = await self.search(check_key("a name", name), limit=1)
        return found.get(name, default)

    async def search(self, prefix: str = "", limit: int = 100) -> dict[str, Any]:
        """Return the first `limit` entries, in order of name, whose names start with `prefix`."""
        check_count("limit", limit)
        if prefix != "":
            check_key("a prefix", prefix)

        async def ask() -> bytes:
            rows = await self._store.read(partial(longterm.search, self._owner, prefix, limit))
            return _json.dumps(rows)

        # Replayed, or a retry would read its own first attempt's writes and apply them twice.
        rows = _json.loads(await self._replay.recall(f"{self._origin} {limit} {prefix}", ask))
        rows |= {name: value for name, value in self._writes.items() if name.startswith(prefix)}
        return {name: _json.loads(rows[name]) for name in sorted(rows)[:limit]}

    def save(self, name: str, value: Any) -> None:
        self._writes[check_key("a name", name)] = _json.dumps(value)

    async def _flush(self) -> int:
        writes = dict(self._writes)
        if writes:
            await self._store.write(partial(longterm.save, self._owner, writes))
        return len(writes)
