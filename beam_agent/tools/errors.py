"""What a model is told of a call that came to nothing."""

from ..guard.failures import Rejected
from .tool import ToolError

WITHHELD = "the call was already made, but its result is withheld."
MAY_HAVE_RUN = "It may have taken effect."
_RESULT_REFUSED = "the result was refused, but the call may have taken effect."


class CallError(ToolError):
    """A call that came to nothing for a cause other than the tool's own `ToolError`."""

    def __init__(self, message: str, error_type: str = "refused") -> None:
        super().__init__(message)
        self.error_type = error_type

    @staticmethod
    def refused(rejection: Rejected, tried: bool = False) -> "CallError":
        what = _RESULT_REFUSED if tried else "the call was refused."
        return CallError(f"{what} {rejection.reason}".strip())
