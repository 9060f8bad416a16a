"""The ways in which guarded work is turned down or ends badly."""

from dataclasses import dataclass
from typing import Literal

from .._runtime.tasks import cancels_this_task
from .._text import describe, format_traceback
from ..events import ErrorType
from ..models.protocol import ModelError
from .limits import Breach
from .steps import RejectionStep

Setting = Literal["model", "instructions", "tools"]
_MOST_WRAPPERS = 8


@dataclass(frozen=True, slots=True)
class Rejected:
    """A refusal, as a hook, a verifier, a validator or an approver returns it."""

    reason: str = ""
    """Why. The model may be shown this text."""

    def __bool__(self) -> bool:
        return False


class Failure(Exception):
    """Ends a run, a stage or a pipeline, with its classification and a readable cause.

    It is `retryable` if that cause is likely to pass. `exception` is what was raised, if anything.
    `model_error` is a model's last error, and `setting` names what a run couldn't start with.
    """

    exception: BaseException | None = None
    model_error: ModelError | None = None
    setting: Setting | None = None
    rejection: RejectionStep | None = None
    breach: Breach | None = None

    def __init__(
        self, error_type: str, reason: str, traceback: str | None = None, *, retryable: bool = False
    ) -> None:
        super().__init__(error_type, reason)
        self.error_type = error_type
        self.reason = reason
        self.traceback = traceback
        self.retryable = retryable

    @staticmethod
    def of(error: BaseException, error_type: str, what: str) -> "Failure":
        failure = Failure(error_type, f"{what}: {describe(error)}", format_traceback(error))
        failure.exception, failure.retryable = error, _will_pass(error)
        return failure

    @staticmethod
    def to_start(error: Exception, setting: Setting = "model") -> "Failure":
        failure = Failure.of(error, ErrorType.STARTUP_FAILED, "the run could not start")
        failure.setting = setting
        return failure


def blame(error: BaseException, error_type: str, what: str) -> BaseException:
    """Return what to raise for an error from a user's code. Cancellation and Ctrl-C pass."""
    if isinstance(error, Failure | KeyboardInterrupt | GeneratorExit) or cancels_this_task(error):
        return error
    return Failure.of(error, error_type, what)


def _will_pass(error: BaseException | None) -> bool:
    """Look for an outage or a timeout, also under the errors that a client library wraps it in."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(retryable := getattr(error, "retryable", None), bool):
            return retryable
        if isinstance(error, ConnectionError | TimeoutError):
            return True
        error = error and error.__cause__
    return False
