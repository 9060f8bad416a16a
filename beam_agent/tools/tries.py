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

_CANT_WAIT = "a hook's further try wasn't made, since it would have to wait."
_TRIED_BEFORE = "An earlier try may have taken effect."


@dataclass(slots=True, eq=False)
class Try:
    """One `proceed` for the tool `name`. It has the `answer` if that is for this tool."""

    name: str
    answer: Answer | None
    began: bool = False
    error: str = ""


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
            if earlier := self._begun_before(this):
                raise _after(earlier, CallError(_CANT_WAIT)) from None
            self.waiting = waiting
            raise
        except ToolError as error:
            this.error, earlier = str(error), self._begun_before(this)
            if earlier and not this.began and isinstance(error, CallError):
                raise _after(earlier, error) from None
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

    def _begun_before(self, this: Try) -> Try | None:
        others = (each for each in self.made if each.began and each is not this)
        return next((each for each in others if each.answer or each.name == this.name), None)


def _after(earlier: Try, error: CallError) -> CallError:
    """The model sees only the last error, so that has to tell of the earlier try."""
    failed = f" It failed: {earlier.error}" if earlier.error else ""
    return CallError(f"{error} {_TRIED_BEFORE}{failed}", error.error_type)
