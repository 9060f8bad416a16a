"""What one pass through a call's hooks may do, however often they proceed. This module is pure.

A resume runs the hooks from their beginning. So once a try has used the answer, or has run a tool,
a later one that would repeat it on a resume can't wait, and fails instead.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .errors import CallError
from .gate import Answer, Waiting
from .tool import ToolError

_CANT_WAIT = "a hook's further try was given up, since it would have to wait."
_TRIED_BEFORE = "An earlier try may have taken effect."


@dataclass(slots=True, eq=False)
class Try:
    """One `proceed` for the tool `name`. It has the `answer` if that is for this tool."""

    name: str
    answer: Answer | None
    began: bool = False
    error: ToolError | None = None


class Tries:
    """`waiting` is set once a try has to wait, and no other begins after that."""

    def __init__(self, answer: Answer | None) -> None:
        self.made: list[Try] = []
        self.waiting: Waiting | None = None
        self._answer = answer

    @contextmanager
    def make(self, name: str) -> Iterator[Try]:
        self._check_not_waiting()
        its = self._answer if self._answer and self._answer.pending.name == name else None
        self.made.append(this := Try(name, its))
        try:
            yield this
        except Waiting as waiting:
            if earlier := self._repeated_by_a_resume(this):
                raise earlier.error or CallError(f"{_CANT_WAIT} {_TRIED_BEFORE}") from None
            self.waiting = waiting
            raise
        except ToolError as error:
            this.error = error
            if isinstance(error, CallError) and not this.began and self._repeated_by_a_resume(this):
                raise CallError(f"{error} {_TRIED_BEFORE}", error.error_type) from None
            raise

    def begin(self, this: Try) -> None:
        """Call it as the try passes the gate. An answer is good for one try."""
        self._check_not_waiting()
        this.began = True
        if this.answer:
            self._answer = None

    def _check_not_waiting(self) -> None:
        if self.waiting:
            raise self.waiting

    def _repeated_by_a_resume(self, this: Try) -> Try | None:
        """Return such an earlier try. A sub-agent that has begun goes on where it stopped."""
        for each in self.made:
            is_same_call = each.name == this.name and not this.began
            if each.began and each is not this and (each.answer or is_same_call):
                return each
        return None
