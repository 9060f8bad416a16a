"""What a call costs: by the user's prices, or by the list bundled with genai-prices."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import partial
from time import time
from typing import Any, NamedTuple, Protocol

from .._checks import check_number
from .._runtime.faults import FaultLog
from .._runtime.forks import after_fork, no_fork
from .._runtime.threads import in_background
from ..usage import NANO, Usage
from .price_list import Entry, PriceList, Source

_TERMS = ("service_tier", "speed", "inference_geo")
_REMEMBERED_RATES = 32
_FEES = ("requests", "web_searches", "storage_searches")
_GIVEN_FEES = {"web_searches": "web_search", "storage_searches": "file_search"}
_LIKELY_FEES_USD = {
    "web_searches": 0.035,
    "storage_searches": 0.0025,
    "containers": 0.03,
    "images": 0.25,
    "maps": 0.025,
}
"""For a fee that has no price: the list's highest for a search, and else its provider's own."""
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
_A_CALL = Usage(1000, 1000)
_OUTPUT_MEDIA = ("output_image", "output_video")


class Pricer(Protocol):
    def cost(self, usage: Usage) -> int:
        """Return the cost of one call, in nano-USD."""


@dataclass(frozen=True, slots=True)
class Prices:
    """A model's prices in US dollars: for a million tokens, or for a thousand searches."""

    input: float
    """For the prompt's tokens."""
    output: float
    """For the reply's tokens."""
    cached: float | None = None
    """For tokens read from the provider's cache. The default is `input`."""
    cache_write: float | None = None
    """For tokens written to that cache. The default is `input`."""
    cache_write_1h: float | None = None
    """For tokens cached for an hour. The default is `cache_write`."""
    input_audio: float | None = None
    """For audio in the prompt. The default is `input`."""
    output_audio: float | None = None
    """For audio in the reply. The default is `output`."""
    reasoning: float | None = None
    """For reasoning. The default is `output`."""
    web_search: float | None = None
    """For the provider's web searches. Without it, limits are charged an estimate."""
    file_search: float | None = None
    """The same for its file searches."""

    def __post_init__(self) -> None:
        for kind in fields(self):
            if (value := getattr(self, kind.name)) is not None or kind.default is not None:
                check_number(kind.name, value)

    def cost(self, usage: Usage) -> int:
        """Return the cost of one call's tokens, in billionths of a dollar."""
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


@dataclass(slots=True)
class Receipt:
    """What a reply says of its bill, besides its usage.

    `terms` choose among a model's prices, as its service tier does. `fees` counts what is paid for
    by the piece. `side_calls` are model calls that the server made and left out of the usage, each
    with its model if that is another. `media` counts the tokens of the usage that have a listed
    rate of their own, which `Prices` has no field for.
    """

    model: object = None
    terms: dict[str, str] = field(default_factory=dict)
    fees: dict[str, int] = field(default_factory=dict)
    side_calls: Sequence[tuple[object, Usage]] = ()
    media: Mapping[str, int] | None = None


class _Rates(NamedTuple):
    """A listed model's prices by the prompt's size, its fees in nano-USD, and its media's rates."""

    tiers: list[tuple[int, Prices]]
    fees: dict[str, int]
    media: dict[str, float]
    makers: "_Rates | None" = None
    """For a resold model, its maker's rates for a dearer tier. The reseller's aren't listed."""

    def cost(self, usage: Usage) -> int:
        return self._prices_for(usage).cost(usage) + self.fees["requests"]

    def premium(self, usage: Usage, media: Mapping[str, int]) -> int:
        """Return what `media` adds to the cost, which has counted those tokens at other rates."""
        prices, micro = self._prices_for(usage), 0.0
        for kind in _OUTPUT_MEDIA:
            micro += media.get(kind, 0) * (self.media.get(kind, prices.output) - prices.output)
        if prices.cached is not None and prices.input_audio is not None:
            # `Prices.cost` has counted cached audio both as cached and as audio.
            counted = prices.cached + prices.input_audio - prices.input
            rate = self.media.get("cache_audio_read", counted)
            micro += media.get("cache_audio_read", 0) * (rate - counted)
        return round(micro * 1000)

    def _prices_for(self, usage: Usage) -> Prices:
        size = usage.input_tokens or 0
        for start, prices in self.tiers[:-1]:
            if size > start:
                return prices
        return self.tiers[-1][1]


_FREE = _Rates([(-1, Prices(0, 0))], dict.fromkeys(_FEES, 0), {})


class Listing:
    """A model that is priced from the list. It knows nothing until `find_prices` has loaded that.

    The next call is expected to be like the last that was answered, on the terms in `settings`.
    """

    def __init__(self, model: str, source: Source, settings: Mapping[str, Any]) -> None:
        self.source = source
        self._model = model
        self._terms = terms_in({"service_tier": settings.get("serviceTier"), **settings})
        self._last = Receipt()
        self._list: PriceList | None = None
        self._rates: dict[object, _Rates | None] = {}
        self._minute = 0.0

    def entry(self, name: object) -> Entry | None:
        if self._list is None and (lookup := _lookups.get(self.source)) and lookup.done():
            self._list = lookup.result()
        return self._list.find(name) if self._list else None

    def expected(self) -> _Rates | None:
        rates = self._rates_of(self._last.model, {**self._last.terms, **self._terms})
        return rates and (rates.makers or rates)

    def bill(self, usage: Usage, receipt: Receipt) -> int | None:
        terms = {**self._terms, **receipt.terms}
        # A call that ended before it named its model is taken to be like the last.
        rates = self._rates_of(receipt.model or self._last.model, terms)
        if rates is None:
            return None
        if receipt.model:
            self._last = receipt
        cost = rates.cost(usage)
        if receipt.media:
            cost = max(0, cost + rates.premium(usage, receipt.media))
        for fee, count in receipt.fees.items():
            cost += rates.fees.get(fee, 0) * count
        for model, used in receipt.side_calls:
            cost += (self._listed(self.entry(model), terms) or rates).cost(used)
        return cost

    def has_fee(self, fee: str, receipt: Receipt) -> bool:
        return bool((rates := self._rates_on(receipt)) and rates.fees.get(fee))

    def makers_premium(self, usage: Usage, receipt: Receipt) -> int:
        """Return what a resold model's maker would add for the call's service tier."""
        if (rates := self._rates_on(receipt)) and rates.makers:
            return max(0, rates.makers.cost(usage) - rates.cost(usage))
        return 0

    def _rates_on(self, receipt: Receipt) -> _Rates | None:
        return self._rates_of(receipt.model or self._last.model, {**self._terms, **receipt.terms})

    def _rates_of(self, name: object, terms: Mapping[str, str]) -> _Rates | None:
        """Prefer the model that answered, unless only the one asked for is this provider's."""
        paid = self._model.removesuffix(":free")
        if paid != self._model and str(name or paid).startswith(paid):
            return _FREE  # OpenRouter's reply may leave the suffix out.
        answered, asked = self.entry(name), self.entry(self._model)
        if answered and asked and asked.rank < answered.rank:
            answered = None
        return self._listed(answered, terms) or self._listed(asked, terms)

    def _listed(self, entry: Entry | None, terms: Mapping[str, str]) -> _Rates | None:
        if entry is None:
            return None
        # Prices change with the date and the time of day, so rates are cached for a minute. The
        # terms come from a server, so the cache's size needs a bound too.
        if (minute := time() // 60) != self._minute or len(self._rates) > _REMEMBERED_RATES:
            self._minute, self._rates = minute, {}
        known, key = self._rates, (id(entry.info), *terms.items())
        if key not in known:
            rates = _rates_in(entry, terms)
            if entry.resold and (standard := _rates_in(entry, None)):
                is_dearer = rates and rates.cost(_A_CALL) > standard.cost(_A_CALL)
                rates = standard._replace(makers=rates if is_dearer else None)
            known[key] = rates
        return known[key]


_lookups: dict[Source, Future[PriceList | None]] = {}
after_fork(_lookups.clear)
_faults = FaultLog("Loading the price list", "beam_agent.models")


def terms_in(holder: Mapping[str, Any]) -> dict[str, str]:
    """Return the fields that choose among a model's prices. `auto` makes no choice."""
    return {k: v for k in _TERMS if isinstance(v := holder.get(k), str) and v != "auto"}


def bill(prices: Pricer | Listing, usage: Usage, receipt: Receipt) -> int | None:
    """Return the cost of a call, in nano-USD, if it has a price."""
    if isinstance(prices, Listing):
        return prices.bill(usage, receipt)
    cost = prices.cost(usage)
    for fee, count in receipt.fees.items():
        cost += round((_given_fee(prices, fee) or 0) * count * NANO / 1000)
    for _, used in receipt.side_calls:
        cost += prices.cost(used)
    return cost


def unpriced(prices: Pricer | Listing, usage: Usage, receipt: Receipt) -> int:
    """Estimate, in nano-USD, what `bill` leaves out for want of a price."""
    premium = prices.makers_premium(usage, receipt) if isinstance(prices, Listing) else 0
    return premium + _unpriced_fees(prices, receipt) if receipt.fees else premium


def _unpriced_fees(prices: Pricer | Listing, receipt: Receipt) -> int:
    def is_priced(fee: str) -> bool:
        if isinstance(prices, Listing):
            return prices.has_fee(fee, receipt)
        return _given_fee(prices, fee) is not None

    owed = ((fee, count) for fee, count in receipt.fees.items() if count and not is_priced(fee))
    return round(sum(_LIKELY_FEES_USD[fee] * count for fee, count in owed) * NANO)


def _given_fee(prices: Pricer, fee: str) -> float | None:
    return getattr(prices, _GIVEN_FEES[fee], None) if fee in _GIVEN_FEES else None


def known_prices(prices: Pricer | Listing | None) -> Pricer | None:
    """Return what the next call is expected to be priced by, if that is at hand."""
    return prices.expected() if isinstance(prices, Listing) else prices


async def find_prices(
    prices: Pricer | Listing | None, patience_s: float | None = None
) -> Pricer | None:
    """Return the prices, or None if there are none or they aren't found in time."""
    if isinstance(prices, Listing):
        lookup = _lookups.get(source := prices.source)
        # Loading takes a third of a second, so a thread does it. A failed load is tried again,
        # since a cause such as a lack of descriptors may pass.
        if lookup is None or (lookup.done() and lookup.result() is None):
            lookup = _lookups[source] = in_background(partial(_load, source))
        if not lookup.done():
            await asyncio.wait([asyncio.wrap_future(lookup)], timeout=patience_s)
    return known_prices(prices)


def _load(source: Source) -> PriceList | None:
    try:
        with no_fork():
            return PriceList(source)
    except Exception as error:
        _faults.report(error)
        return None


def _rates_in(entry: Entry, terms: Mapping[str, str] | None) -> _Rates | None:
    listed = entry.info.get_prices(datetime.now(UTC), terms)
    priced = listed.input_mtok is not None
    return _Rates(_tiers(listed), _fees(listed), _media(listed)) if priced else None


def _fees(listed: Any) -> dict[str, int]:
    rates = {fee: getattr(listed, f"{fee}_kcount") or 0 for fee in _FEES}
    return {fee: round(getattr(rate, "base", rate) * NANO / 1000) for fee, rate in rates.items()}


def _media(listed: Any) -> dict[str, float]:
    rates = {kind: getattr(listed, f"{kind}_mtok") for kind in (*_OUTPUT_MEDIA, "cache_audio_read")}
    return {kind: float(getattr(rate, "base", rate)) for kind, rate in rates.items() if rate}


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
