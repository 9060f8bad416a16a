"""What a store raises."""

from typing import Any


class StoreError(Exception):
    """The store could not be used. The text holds no password and no stored content."""

    run: Any = None
    """The finished `Run`, if it was a session's save of it that failed."""
