"""A run's messages: all that was said, and the part of it that the model sees."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from ..files import File
from ..guard.replies import with_usable_ids
from ..messages import Message, files_in, without_files
from ..tools.errors import WITHHELD
from .compression import is_summary

RUN_ENDED = "Error: the run ended"


class Transcript:
    """The `history` that a run was given, its `new_messages`, and what the model sees of both.

    That last is the `context`, which starts with the `preamble` of instructions. `goal` is the
    message that compression has to keep. `earlier` counts the messages before the history.
    """

    def __init__(self, history: list[Message], earlier: int) -> None:
        self.history, self._earlier = history, earlier
        self.preamble: Sequence[Message] = ()
        self.goal: Message | None = None
        self.compressed = False
        self._unfolded: list[Message] | None = None
        self.new_messages: list[Message] = []
        self.context = history.copy()
        self._call_ids = {call.id for message in history for call in message.tool_calls}
        self._has_files = bool(files_in(history))

    def instruct(self, preamble: Sequence[Message]) -> None:
        self.preamble = self.context[:0] = preamble

    def __len__(self) -> int:
        """The length of the whole conversation, which compression doesn't change."""
        return self._earlier + len(self.history) + len(self.new_messages)

    def add(self, message: Message) -> Message:
        if message.tool_calls:
            message = with_usable_ids(message, len(self), self._call_ids)
        if message.files:
            self._has_files = True
        self.new_messages.append(message)
        self.context.append(message)
        self._unfolded = None
        return message

    def compress(self, context: list[Message]) -> None:
        self._unfolded = self._unfolded or self.context
        self.context, self.compressed = context, True

    def conversation(self) -> list[Message]:
        return self.context[len(self.preamble) :]

    def since_reply(self, count: int) -> list[Message]:
        """Return all that was said from the model's `count`th last reply on, folded or not."""
        said = [*self.history, *self.new_messages]
        replies = [index for index, message in enumerate(said) if message.role == "assistant"]
        return said[replies[-count:][0] :]

    def goal_index(self) -> int | None:
        return next((i for i, each in enumerate(self.conversation()) if each is self.goal), None)

    def own_files(self) -> list[File]:
        """Return the files of the goal, and of the results that have come since."""
        return files_in(self.conversation()[self.goal_index() :])

    def earlier_files(self) -> set[File] | None:
        """Return the other files, or None if the conversation never had a file."""
        return {*files_in(self.context)} - {*self.own_files()} if self._has_files else None

    def withdraw_input(self, from_record: bool) -> None:
        """Take what has come since the model's last reply out of the context, as it was refused."""
        self.context = self._unfolded or self.context  # A summary made since may quote it.
        _withdraw(self.context)
        if from_record:
            _withdraw(self.new_messages)
        self.compressed |= self.conversation() != self.history + self.new_messages

    def unanswered_goals(self) -> list[Message]:
        """Return the user's messages that have had no reply, oldest first."""
        latest = reversed(self._unfolded or self.context)
        return [*takewhile(lambda each: each.role == "user" and not is_summary(each), latest)][::-1]

    def withdraw_goals(self, count: int) -> None:
        """Take the last `count` goals out of the context, unless the model has replied to them."""
        self.context = self._unfolded or self.context  # Undo a compression that didn't help.
        if self.context[-1] is self.goal:
            self.context, self.compressed = self.context[:-count], True

    def withdraw_new_files(self) -> None:
        """Put a mention in place of each file that has come since the model's last reply."""
        for index, message in reversed(list(enumerate(self.context))):
            if message.role == "assistant":
                return
            if message.files:
                self.context[index], self.compressed = without_files(message, message.files), True


def _withdraw(messages: list[Message]) -> None:
    while messages and messages[-1].role == "user":
        messages.pop()
    for index in reversed(range(len(messages))):
        if messages[index].role != "tool":
            break
        if not messages[index].content.startswith(RUN_ENDED):  # Those are our own words.
            messages[index] = replace(messages[index], content=f"Error: {WITHHELD}", files=())
