"""How far a real model passes a limit on tokens, which only a wrong estimate lets it do."""

import base64
import inspect
import json
import os
import random
import textwrap
from pydoc_data.topics import topics

from beam_agent import Agent, Guardrails, Message
from beam_agent.models import OpenAIChat
from beam_agent.models.tokens import message_tokens

from .harness import Row

_random = random.Random(0)
ORDERS = [
    {"id": _random.randrange(10**6), "status": _random.choice(["open", "shipped"]), "items": n}
    for n in range(100)
]
TEXTS = {
    "English prose": " ".join(topics["execmodel"].split()),
    "Python source": inspect.getsource(textwrap.TextWrapper._wrap_chunks),
    "JSON records": json.dumps(ORDERS),
    "Base64": base64.b64encode(_random.randbytes(2000)).decode(),
}


async def rows():
    if not (url := os.environ.get("TEST_LLAMA_URL")):
        return
    model = OpenAIChat("smollm2", base_url=f"{url}/v1", settings={"ignore_eos": True})
    for kind, text in TEXTS.items():
        goal = text[:2000]
        limit = message_tokens(Message("user", goal)) + 20
        run = await Agent(model, guardrails=Guardrails(max_total_tokens=limit)).run(goal)
        assert (run.error_type, run.usage.output_tokens) == ("max_total_tokens_reached", 20)
        yield Row(kind, run.usage.total_tokens, "the limit", limit, unit="tokens")
