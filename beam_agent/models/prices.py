"""What a call costs: by the user's prices, or by the list bundled with genai-prices."""

import asyncio
import threading
from concurrent.futures import Future
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

from .._checks import check_number
from .._runtime.faults import FaultLog
from .._runtime.forks import after_fork
from ..usage import Usage

_LISTED_AS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "input_audio": "input_audio_mtok",
    "output_audio": "output_audio_mtok",
    "reasoning": "output_reasoning_mtok",
}


class Pricer(Protocol):
    def cost(self, usage: Usage) -> int:
        """Return the cost of one call, in nano-USD."""


@dataclass(frozen=True, slots=True)
class Prices:
    """US dollars for a million tokens. A kind that is left out costs what input or output does."""

    input: float
    output: float
    cached: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    input_audio: float | None = None
    output_audio: float | None = None
    reasoning: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                check_number(field.name, value)

    def cost(self, usage: Usage) -> int:
        write = self.input if self.cache_write is None else self.cache_write
        micro = (usage.input_tokens or 0) * self.input + (usage.output_tokens or 0) * self.output
        # These tokens are among those counted above, so each adds only the difference in rate.
        for tokens, rate, instead_of in (
            (usage.cached_tokens, self.cached, self.input),
            (usage.cache_write_tokens, self.cache_write, self.input),
            (usage.cache_write_tokens and _written_for_an_hour(usage), self.cache_write_1h, write),
            (usage.input_audio_tokens, self.input_audio, self.input),
            (usage.output_audio_tokens, self.output_audio, self.output),
            (usage.reasoning_tokens, self.reasoning, self.output),
        ):
            if tokens and rate is not None:
                micro += tokens * (rate - instead_of)
        return max(0, round(micro * 1000))


class Listing(NamedTuple):
    """Where to look a model's prices up: by its server's URL, or else under `vendor`."""

    model: str
    url: str
    vendor: str


class _Listed:
    """A listed model's prices, which may depend on the prompt's size and the time of day."""

    def __init__(self, info: Any) -> None:
        self._info = info
        self._tiers: dict[int, list[tuple[int, Prices]]] = {}

    def cost(self, usage: Usage) -> int:
        listed = self._info.get_prices(datetime.now(UTC))
        if id(listed) not in self._tiers:
            self._tiers[id(listed)] = _tiers(listed)
        size = usage.input_tokens or 0
        return next(prices for start, prices in self._tiers[id(listed)] if size > start).cost(usage)


_lookups: dict[Listing, Future[Pricer | None]] = {}
after_fork(_lookups.clear)
_faults = FaultLog("Loading the price list", "beam_agent.models")


def known_prices(prices: Pricer | Listing | None) -> Pricer | None:
    """Return the prices if they are at hand. A `Listing` is, once `find_prices` has found it."""
    if not isinstance(prices, Listing):
        return prices
    lookup = _lookups.get(prices)
    return lookup.result() if lookup and lookup.done() else None


async def find_prices(
    prices: Pricer | Listing | None, patience_s: float | None = None
) -> Pricer | None:
    """Return the prices, or None if there are none or they aren't found in time."""
    if isinstance(prices, Listing):
        lookup = _lookups.get(prices)
        if lookup is None:  # Once, and in a thread: the list takes a third of a second to load.
            lookup = Future()
            lookup.set_running_or_notify_cancel()  # So that one run's cancellation spares others.
            _lookups[prices] = lookup
            threading.Thread(target=_resolve, args=(prices, lookup), daemon=True).start()
        if not lookup.done():
            await asyncio.wait([asyncio.wrap_future(lookup)], timeout=patience_s)
    return known_prices(prices)


def _resolve(listing: Listing, lookup: Future[Pricer | None]) -> None:
    try:
        lookup.set_result(_look_up(listing))
    except Exception as error:
        _faults.report(error)
        del _lookups[listing]  # The cause may pass, as a shortage of descriptors does.
        lookup.set_result(None)


def _look_up(listing: Listing) -> Pricer | None:
    from genai_prices.data_snapshot import get_snapshot

    snapshot = get_snapshot()
    try:
        provider = snapshot.find_provider(None, None, listing.url)
    except LookupError:
        provider = snapshot.find_provider(None, listing.vendor, None)
    info = provider.find_model(listing.model.lower(), all_providers=snapshot.providers)
    if info is None or info.get_prices(datetime.now(UTC)).input_mtok is None:
        return None
    return _Listed(info)


def _tiers(listed: Any) -> list[tuple[int, Prices]]:
    """Return the prices for prompts above each size, largest first."""
    rates = {ours: getattr(listed, theirs) for ours, theirs in _LISTED_AS.items()}
    rates["output"] = rates["output"] or 0
    starts = {tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())}

    def above(start: int, rate: Any) -> float:
        reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
        return float(reached[-1] if reached else getattr(rate, "base", rate))

    return [
        (start, Prices(**{k: above(start, rate) for k, rate in rates.items() if rate is not None}))
        for start in sorted({-1, *starts}, reverse=True)
    ]


def _written_for_an_hour(usage: Usage) -> int:
    written = (usage.details or {}).get("cache_creation")
    tokens = written.get("ephemeral_1h_input_tokens") if isinstance(written, dict) else 0
    return tokens if isinstance(tokens, int) else 0
