"""What a store raises."""

from typing import Any

from .._errors import SharedResourceError


class StoreError(SharedResourceError):
    """The store could not be used. The text holds no password and no stored content.

    It is `retryable` after an outage, which passes, and not after a mistake in the settings.
    """

    run: Any = None
    """The finished `Run`, if it was a session's save of it that failed."""
    unconfirmed = False
    """Whether the connection was lost during a commit, so that the change may be stored."""

    def __init__(self, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable
