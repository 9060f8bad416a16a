"""How much a model call may spend of what is left. Pure functions of values."""

import math
from functools import lru_cache
from typing import NamedTuple

from ..usage import NANO, Usage
from .limits import Breach


class Amount(NamedTuple):
    """Tokens, and a cost in nano-USD."""

    tokens: int = 0
    cost: int = 0

    @staticmethod
    def charged_for(usage: Usage) -> "Amount":
        """What was reported, with the estimate for what wasn't."""
        return Amount(
            (usage.input_tokens or 0) + (usage.output_tokens or 0) + (usage.estimated_tokens or 0),
            (usage.cost_nano_usd or 0) + (usage.estimated_cost_nano_usd or 0),
        )

    def plus(self, other: "Amount") -> "Amount":
        return Amount(self.tokens + other.tokens, self.cost + other.cost)

    def minus(self, other: "Amount") -> "Amount":
        return Amount(self.tokens - other.tokens, self.cost - other.cost)

    def lesser(self, other: "Amount") -> "Amount":
        return Amount(min(self.tokens, other.tokens), min(self.cost, other.cost))

    def greater(self, other: "Amount") -> "Amount":
        return Amount(max(self.tokens, other.tokens), max(self.cost, other.cost))


ZERO = Amount()
UNLIMITED = 2**62
"""Stands for no limit. A store counts up to just below it, well within a 64-bit column."""

NO_LIMIT = Amount(UNLIMITED, UNLIMITED)

LONGEST_REPLY = 2**17
"""With this much room a model is sent no cap of ours, since servers refuse one past its ability."""

_GUARDRAILS = ("max_total_tokens", "max_cost")


@lru_cache(maxsize=256)
def limit_of(max_tokens: int | None, max_cost_usd: float | None) -> Amount:
    return Amount(
        UNLIMITED if max_tokens is None else min(max_tokens, UNLIMITED - 1),
        UNLIMITED if max_cost_usd is None else round(min(max_cost_usd * NANO, UNLIMITED - 1)),
    )


def reached(spent: Amount, limit: Amount) -> Breach | None:
    if spent.tokens >= limit.tokens:
        return Breach("max_total_tokens", spent.tokens, limit.tokens)
    return Breach("max_cost", spent.cost, limit.cost) if spent.cost >= limit.cost else None


@lru_cache(maxsize=256)
def share_of(limit: Amount, share: float) -> Amount:
    # Rounded first, or 0.07 of 100 would be a little over 7, and so 8.
    parts = (each if each == UNLIMITED else math.ceil(round(each * share, 3)) for each in limit)
    return Amount(*(max(1, part) for part in parts))


class Quote(NamedTuple):
    """A call before it is sent: its prompt, and the price of each token of its reply.

    Its output cap is at `most` what the model allows, and at `least` what the provider takes.
    `expected` is enough for a usual reply.
    """

    prompt: Amount
    token_cost: float
    least: int
    expected: int
    most: int

    def with_output(self, tokens: int) -> Amount:
        prompt, tokens = self.prompt, max(tokens, 0)
        return Amount(prompt.tokens + tokens, prompt.cost + math.ceil(tokens * self.token_cost))

    def room_under(self, limit: Amount, taken: Amount) -> int:
        """Return how long a reply fits in what isn't `taken`. Less than 0 if the prompt doesn't."""
        tokens = limit.tokens - taken.tokens - self.prompt.tokens
        cost = limit.cost - taken.cost - self.prompt.cost
        if cost < 0:
            return min(tokens, -1)
        return min(tokens, int(cost / self.token_cost)) if self.token_cost else tokens

    def covers(self, other: "Quote", in_cost: bool) -> bool:
        """Say whether room that was held for this call would do for the `other`."""
        dearer = other.prompt.cost > self.prompt.cost or other.token_cost > self.token_cost
        longer = other.prompt.tokens > self.prompt.tokens or other.most > self.most
        return not (longer or (dearer and in_cost))

    def capped(self, cap: int) -> "Quote":
        return self._replace(expected=min(cap, self.expected), most=cap)


class Grant(NamedTuple):
    """Leave to send a call with an output `cap`, for which `held` is set aside.

    A reply that the cap cuts off is a `breach`. With none, the cap is only this call's share.
    """

    held: Amount
    cap: int
    breach: Breach | None


def allot(
    quote: Quote, limit: Amount, spent: Amount, held: Amount, shared: bool
) -> Grant | Breach | None:
    """Grant a call, refuse it, or return None if it has to wait for the calls in flight.

    A call holds all that its cap lets it spend, unless there is room for the longest of replies.
    So under a limit that is `shared` with other calls, its cap is what it is expected to need.
    """
    if breach := reached(spent, limit):
        return breach
    taken = spent.plus(held)
    room = quote.room_under(limit, taken)
    if room >= (longest := max(LONGEST_REPLY, quote.least)):
        return Grant(quote.with_output(min(quote.expected, longest)), quote.most, None)
    at_least = zip(spent, quote.with_output(quote.least), quote.prompt, strict=True)
    for name, most, (used, alone, prompt) in zip(_GUARDRAILS, limit, at_least, strict=True):
        if (needed := used + alone) > most:
            over = (needed - most) * quote.prompt.tokens // prompt if prompt else None
            return Breach(name, needed, most, tokens_over=over, never_fits=alone > most)
    if room < quote.expected and held != ZERO:
        return None  # They will mostly use less than they hold, so this reply needn't be cut.
    cap = max(quote.least, min(room, quote.expected if shared else quote.most))
    tightest = 0 if room == limit.tokens - taken.tokens - quote.prompt.tokens else 1
    if cap >= room and held == ZERO:
        breach = Breach(_GUARDRAILS[tightest], limit[tightest], limit[tightest])
    return Grant(quote.with_output(cap), cap, breach)
