"""Reasoning that a model writes into its text, which is no part of its answer."""

import re
from collections.abc import Callable

_CLOSERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
_OPENERS = tuple(_CLOSERS)
_LONGEST_CLOSER = max(map(len, _CLOSERS.values()))
# What follows a tag that is the subject of a sentence, as in "<think> tags hold reasoning".
_TALK_OF_IT = re.compile(r" (and|or|is (an?|the|used|how)|tags?|blocks?|tokens?|marks|opens)\b")
# Some templates put the opening tag in the prompt. The closing one then comes in one of these ways.
_LONE_CLOSER = re.compile(
    r"\A\s*</think>\n\n"  # After no reasoning at all.
    r"|[\w)\"'][.!?。]\n</think>(?=\n\n|\n?\Z)"  # Below a sentence, above a blank line: Qwen, R1.
    r"|[\w)\"'][.!?。]</think>(?=[\n\w{\[*#]|```)"  # Between a sentence and the answer: GLM.
)
_LONGEST_QUOTE = 80
_OPEN_QUOTE = re.compile(r"(?<![^\s(])`(?![\s`])[^`\n]*\Z")


def answer_in(text: str, provider_data: object = None) -> str:
    """Return what follows the reasoning at the start of `text`: nothing, if that never ends."""
    if text.lstrip().startswith(_OPENERS):
        return _after_blocks(text)[0]
    if "</think>" not in text or (
        isinstance(provider_data, dict) and "untemplated" in provider_data
    ):
        return text
    return _after_lone_closer(text)


def _after_blocks(text: str) -> tuple[str, str]:
    """Return what follows the leading blocks, and the closing tag that the last lacks, if any."""
    while opener := next(filter(text.lstrip().startswith, _OPENERS), None):
        block = text.lstrip().removeprefix(opener)
        if _TALK_OF_IT.match(block):
            break
        rest = _after_closer(block, _CLOSERS[opener])
        if rest is None:
            return "", _CLOSERS[opener]
        text = rest.lstrip()
    return text, ""


def _after_closer(block: str, closer: str) -> str | None:
    """Pass over a tag in backticks, of which a stream may have yet to send the second."""
    end = 0
    while (start := block.find(closer, end)) >= 0:
        end = start + len(closer)
        opened = _OPEN_QUOTE.search(block, max(0, start - _LONGEST_QUOTE), start)
        if not (opened and block[end : end + 1] in ("`", "")):
            return block[end:]
    return None


def _after_lone_closer(text: str) -> str:
    if found := _LONE_CLOSER.search(text):
        before = text[: found.end()]
        line = before.rpartition("\n")[2]
        in_code = before.count("```") % 2 or line.count("`") % 2 or line.startswith(("    ", "\t"))
        in_json = before.lstrip().startswith(('{"', '["', "{\n", '"')) and before.count('"') % 2
        if not (in_code or in_json or line.count('"') % 2 or "<think>" in before):
            return _after_blocks(text[found.end() :].lstrip())[0]
    return text


class AnswerDeltas:
    """Passes on one reply's deltas, less its reasoning.

    Text is held while it may be the start of a tag. If the reply ends there, or turns out to have
    begun with untagged reasoning, the stream is put right from the reply's step.
    """

    def __init__(self, on_delta: Callable[[str], None]) -> None:
        self._on_delta = on_delta
        self._answering = False
        self._closer = self._tail = ""
        self._held: list[str] = []

    def feed(self, text: str) -> None:
        if self._answering:
            self._on_delta(text)
            return
        self._held.append(text)
        self._tail = self._tail[-_LONGEST_CLOSER:] + text
        if self._closer in self._tail:
            rest, self._closer = _after_blocks("".join(self._held))
            start = rest.lstrip()
            if not any(opener.startswith(start) for opener in _OPENERS):
                self._answering = True
                self._on_delta(rest)
