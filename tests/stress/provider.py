"""A provider on a bad day. What it does to each request follows from the seed and the run."""

import asyncio
import json
import random
import re
from collections import Counter

from aiohttp import web

from tests.support import wire
from tests.support.checks import MARKER
from tests.support.server import fails, resets, says

TOOLS = {"echo": 60, "blocking_echo": 20, "refuse": 8, "hang": 2, "block": 1, "crash": 2, MARKER: 1}


class Provider:
    """`/ledger` returns, and forgets, the tokens of the whole replies that each run was sent."""

    def __init__(self, seed):
        self.seed = seed
        self.requests = Counter()
        self.tokens = Counter()

    async def __call__(self, request, body):
        if request.path == "/ledger":
            tokens, self.tokens, self.requests = self.tokens, Counter(), Counter()
            return dict(tokens)
        run = re.findall(r"run#(\d+)", json.dumps(body))[-1]
        self.requests[run] += 1
        dice = random.Random(f"{self.seed} {run} {self.requests[run]}")
        if dice.random() < 0.15:
            return await self.fault(dice, wire.format_of(request.path), body.get("stream"))
        tokens = dice.randint(5, 60), dice.randint(1, 20)
        self.tokens[run] += sum(tokens)
        names = dice.choices(list(TOOLS), list(TOOLS.values()), k=dice.choice([0, 0, 0, 1, 1, 3]))
        return says(MARKER, [("same", name, {"text": MARKER}) for name in names], tokens)

    async def fault(self, dice, format, streamed):
        begun = wire.events(format, [MARKER] * 3, tokens=(0, 0))[:3]
        fault = dice.choice(["429", "500", "reset", "stall", "garbage", "cut"])
        if fault == "stall":
            if streamed:
                return [*begun, 1.0]
            await asyncio.sleep(1)
        return {
            "429": fails(429, MARKER, retry_after="0.01"),
            "500": fails(500, MARKER),
            "garbage": web.Response(body=MARKER.encode() + dice.randbytes(40)),
            "cut": begun,
        }.get(fault, resets)
