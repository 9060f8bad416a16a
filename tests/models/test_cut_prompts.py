"""Ollama answers a prompt that it has cut to its window as if it had read it all."""

import pytest

from beam_agent import Agent, Message
from beam_agent.models import Ollama, OpenAIChat
from tests.support import wire

SIGNED = {"system_fingerprint": "fp_ollama"}


def ollama_says(text, prompt_tokens):
    return {**wire.whole("chat", text, tokens=(prompt_tokens, 5)), **SIGNED}


@pytest.mark.parametrize("kind", [Ollama, OpenAIChat])
async def test_an_answer_to_part_of_a_goal_fails_the_run_and_is_billed(kind, server):
    server.script = [ollama_says("a guess", 4096)]
    run = await Agent(kind("m", base_url=server.url)).run("word " * 5000)
    assert (run.ok, run.model_error.kind, run.usage.input_tokens) == (
        False,
        "context_overflow",
        4096,
    )
    assert "OLLAMA_CONTEXT_LENGTH" in run.error and len(server.requests) == 1


@pytest.mark.parametrize(
    ("reported", "ok"), [(4096, False), (4095, False), (2050, False), (4100, True)]
)
@pytest.mark.parametrize("goal", ["天地玄黄。" * 4000, "a[i]=f(b[j]);" * 2000], ids=len)
async def test_text_with_few_words_is_known_to_be_cut_by_its_size(goal, reported, ok, server):
    server.script = [ollama_says("a guess", reported)]
    assert (await Agent(Ollama("m", base_url=server.url)).run(goal)).ok == ok


@pytest.mark.parametrize(("words", "ok"), [(3000, False), (300, True)])
async def test_a_dropped_message_shows_once_cached_tokens_are_reported(words, ok, server):
    server.script = [reply := ollama_says("a guess", 256)]
    reply["usage"]["prompt_tokens_details"] = {"cached_tokens": 0}
    history = [Message("user", "word " * words), Message("assistant", "Read.")]
    agent = Agent(Ollama("m", base_url=server.url), compressor=None)
    assert (await agent.run("What does it say?", history=history)).ok == ok


async def test_a_streamed_answer_is_checked_too(server):
    usage = {"prompt_tokens": 4096, "completion_tokens": 5}
    chunks = [wire.chunk("stop", content="a guess"), {"choices": [], "usage": usage, **SIGNED}]
    server.script = [[*chunks, "[DONE]"]]
    run = await Agent(Ollama("m", base_url=server.url, stream=True)).run("word " * 5000)
    assert run.model_error.kind == "context_overflow"


async def test_a_long_history_is_compressed_and_asked_again(server):
    history = [Message(role, "word " * 500) for role in ["user", "assistant"] * 6]
    server.script = [ollama_says("a guess", 4096), ollama_says("the answer", 4000)]
    run = await Agent(Ollama("m", base_url=server.url)).run("go", history=history)
    assert run.answer == "the answer" and run.compressed


@pytest.mark.parametrize(
    "goal", ["information " * 4096, "-" * 100_000, "a" + " " * 100_000], ids=len
)
async def test_text_that_has_few_tokens_for_its_length_is_not_taken_for_cut(goal, server):
    server.script = [ollama_says("the answer", 4100)]
    assert (await Agent(Ollama("m", base_url=server.url)).run(goal)).ok


@pytest.mark.parametrize(
    ("reply", "reported"),
    [("word " * 500, 12), (f"<think>{'hm ' * 3000}</think>Yes.", 1500)],
    ids=["cached tokens", "thinking"],
)
async def test_what_ollama_does_not_count_is_not_taken_for_cut(reply, reported, server):
    history = [Message("user", "word " * 1400), Message("assistant", reply)]
    server.script = [ollama_says("the answer", reported)]
    run = await Agent(Ollama("m", base_url=server.url)).run("go", history=history)
    assert run.ok and run.context == run.messages
