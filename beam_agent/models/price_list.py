"""The list bundled with genai-prices, indexed so that a reply's model is priced with no wait."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

# OpenTelemetry's names for providers, where the list would miss or mistake them.
_PROVIDER_IDS = {
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
    "gcp.gemini": "google",
    "gcp.gen_ai": "google",
    "gcp.vertex_ai": "google",
    "x_ai": "x-ai",
}
_COMPACT_DATE = re.compile(r"-(20\d\d)(\d\d)(\d\d)(?=[-:]|$)")
_LONGEST_NAME = 256
_REMEMBERED_NAMES = 64


class Source(NamedTuple):
    """Whose prices apply: the named `provider`'s, then those of the `url` or else the `vendor`."""

    provider: str
    url: str
    vendor: str


class Entry(NamedTuple):
    """A listed model. `name` is the list's own string, and `info` is its `ModelInfo`.

    `rank` is 0 for the provider of first choice. A model that is `resold` is listed under its
    maker, whose prices for a service tier needn't be the reseller's.
    """

    name: str
    info: Any
    rank: int
    resold: bool


class PriceList:
    """Slow to make, so make it in a thread."""

    def __init__(self, source: Source) -> None:
        self._shelves = list(_shelves(source))
        self._remembered = lru_cache(_REMEMBERED_NAMES)(self._find)

    def find(self, name: object) -> Entry | None:
        """`name` may be anything that a server sent."""
        sane = isinstance(name, str) and len(name) <= _LONGEST_NAME
        return self._remembered(name) if sane else None

    def _find(self, name: str) -> Entry | None:
        name = name.lower()
        for spelling in name, _COMPACT_DATE.sub(r"-\1-\2-\3", name):
            for shelf in self._shelves:
                if entry := shelf.find(spelling):
                    return entry
        return None


class _Shelf:
    """One provider's models. Most have exact names, and the others a pattern."""

    def __init__(self, models: list[Any], rank: int, resold: bool) -> None:
        self._named: dict[str, Entry] = {}
        self._patterns: list[tuple[Any, Entry]] = []
        for info in models:
            for clause in _alternatives(info.match):
                if name := getattr(clause, "equals", None):
                    self._named.setdefault(name.lower(), Entry(name, info, rank, resold))
                else:
                    self._patterns.append((clause, Entry(info.id, info, rank, resold)))

    def find(self, name: str) -> Entry | None:
        matches = (entry for clause, entry in self._patterns if clause.is_match(name))
        return self._named.get(name) or next(matches, None)


def _alternatives(clause: Any) -> list[Any]:
    parts = getattr(clause, "or_", None)
    return [leaf for part in parts for leaf in _alternatives(part)] if parts else [clause]


def _shelves(source: Source) -> Iterator[_Shelf]:
    from genai_prices.data_snapshot import find_provider_by_id, get_snapshot

    snapshot = get_snapshot()
    by_id = {provider.id: provider for provider in snapshot.providers}
    server = vendor = by_id.get(source.vendor)
    with suppress(LookupError):
        server = snapshot.find_provider(None, None, source.url)
    label = _PROVIDER_IDS.get(source.provider, source.provider)
    named = find_provider_by_id(snapshot.providers, label)
    # The vendor is every model's default label, so it says less than the URL does.
    for rank, provider in enumerate(filter(None, [server] if named is vendor else [named, server])):
        yield _Shelf(provider.models, rank, resold=False)
        for maker in provider.fallback_model_providers or ():
            yield _Shelf(by_id[maker].models, rank, resold=True)
