"""What a store raises."""


class StoreError(Exception):
    """The store could not be used, and is as it was. The text holds no password or content."""
