"""Folding old exchanges into one summary. Pure functions: the same input gives the same bytes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from .._text import clip
from ..messages import Message, mention
from ..models.endings import was_paused

Compressor = Callable[[list[Message], int], Sequence[Message]]
"""`compressor(messages, limit)` returns at most `limit` messages. It may be async."""

_HEADING = "[Summary of earlier messages]"
_LINE_CHARS = 200


class Layout(NamedTuple):
    """A context's messages by index: those that must stay, and whole exchanges that may fold."""

    pinned: list[int]
    foldable: list[list[int]]

    @property
    def minimum_messages(self) -> int:
        return len(self.pinned) + bool(self.foldable)


def lay_out(messages: Sequence[Message], goal: Message | None) -> Layout:
    """Pin the instructions, the goal and the newest exchange."""
    pinned: list[int] = []
    exchanges: list[list[int]] = []
    asked = False
    for index, message in enumerate(messages):
        if message.role == "system" or message is goal:
            pinned.append(index)
        elif message.role == "tool" or (message.role == "assistant" and asked):
            exchanges[-1].append(index)
        else:
            exchanges.append([index])
        asked = message.role == "user" and message is not goal and not is_summary(message)
        asked = asked or was_paused(message)  # The reply that goes on with it belongs to it.
    if exchanges and exchanges[-1][-1] == len(messages) - 1:
        pinned += exchanges.pop()
    return Layout(pinned, exchanges)


def exchanges_to_fold(layout: Layout, weights: Sequence[int], target: float) -> int:
    """Count the oldest exchanges that must go for the rest to weigh at most `target`."""
    weight = sum(weights)
    for count, exchange in enumerate(layout.foldable):
        if weight <= target:
            return count
        weight -= sum(weights[index] for index in exchange)
    return len(layout.foldable)


def fold(messages: Sequence[Message], layout: Layout, count: int, chars: int) -> list[Message]:
    """Replace the oldest `count` exchanges by a summary, where the last of them stood."""
    folded = [index for exchange in layout.foldable[:count] for index in exchange]
    summary = Message("user", _summarize([messages[index] for index in folded], chars))
    gone = set(folded)
    kept = [message for index, message in enumerate(messages[: folded[-1]]) if index not in gone]
    return [*kept, summary, *messages[folded[-1] + 1 :]]


def restore(
    kept: Sequence[Message],
    before: Sequence[Message],
    goal: Message | None,
    limit: int,
) -> list[Message]:
    """Put the instructions and the goal back into what a user's compressor kept of `before`.

    If that takes it past `limit`, its oldest exchanges make room, and a summary only as the last.
    """
    preamble = list(takewhile(lambda message: message.role == "system", before))
    rest = [message for message in kept if message not in preamble]
    if goal is not None and all(message is not goal for message in rest):
        _put_back(goal, rest, before)
    messages = [*preamble, *rest]
    if len(kept) <= limit < len(messages):
        layout = lay_out(messages, goal)
        if layout.foldable and _begins_with_a_summary(messages, before, goal):
            summary, *reply = layout.foldable[0]
            layout.foldable[:] = [reply, *layout.foldable[1:], [summary]]
        count = exchanges_to_fold(layout, [1] * len(messages), limit)
        gone = {index for exchange in layout.foldable[:count] for index in exchange}
        return [message for index, message in enumerate(messages) if index not in gone]
    return messages


def _begins_with_a_summary(
    kept: Sequence[Message], before: Sequence[Message], goal: Message | None
) -> bool:
    """Take its first text for one, unless a cut just fell there. It may equal the last summary."""
    new, old = (
        [m for m in each if m.role != "system" and m is not goal] for each in (kept, before)
    )
    return not new[0].tool_calls and new[:2] not in map(list, pairwise(old[1:]))


def _put_back(goal: Message, kept: list[Message], before: Sequence[Message]) -> None:
    """Put the goal in place of a copy of it, or else in front of what came after it."""
    old = set(map(id, before))
    later = set(map(id, takewhile(lambda message: message is not goal, reversed(before))))
    end = next((i for i, each in enumerate(kept) if id(each) in later), None)
    # An earlier goal may have had the same words, so a goal that was last has to be last again.
    places = range(len(kept))[:end] if later else range(len(kept))[-1:]
    if copies := [i for i in places if kept[i] == goal and id(kept[i]) not in old]:
        kept[copies[-1]] = goal
    else:
        kept.insert((end or 0) if later else len(kept), goal)


def _summarize(messages: Sequence[Message], chars: int) -> str:
    lines = []
    room = chars - len(_HEADING)
    for line in _lines_newest_first(messages):
        room -= len(line) + 1
        if room < 0:
            break
        lines.append(line)
    return "\n".join([_HEADING, *reversed(lines)])[:chars]


def _lines_newest_first(messages: Sequence[Message]) -> Iterator[str]:
    for message in reversed(messages):
        if is_summary(message):
            yield from reversed(message.content.split("\n")[1:])
            continue
        for call in reversed(message.tool_calls):
            yield _line("assistant called", f"{call.name}({call.arguments})")
        speaker = "tool returned" if message.role == "tool" else message.role
        for file in reversed(message.files):
            yield _line(speaker, mention(file))
        if message.content:
            yield _line(speaker, message.content)


def _line(speaker: str, text: str) -> str:
    # On one line, so that a tool's text can't pose as another speaker's.
    return f"{speaker}: {' '.join(clip(text, _LINE_CHARS, whole_words=True).split())}"


def is_summary(message: Message) -> bool:
    return message.role == "user" and message.content.startswith(_HEADING)
