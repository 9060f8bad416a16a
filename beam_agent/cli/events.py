"""`beam-agent events`."""

from json import dumps
from typing import Annotated, Any

from cyclopts import Parameter

from ..events import CATALOGUE, Declaration


def events(*, json: Annotated[bool, Parameter(negative=())] = False) -> None:
    """List the runtime's events, with their fields.

    Args:
        json: Print the catalogue as JSON.
    """
    entries = list(map(_entry, CATALOGUE.values()))
    if json:
        print(dumps(entries, indent=2))
        return
    for entry in entries:
        print(f"{entry['name']}\n  {entry['description']}")
        print(f"  measurements: {', '.join(entry['measurements'])}")
        print(f"  metadata:     {', '.join(entry['metadata'])}\n")


def _entry(event: Declaration) -> dict[str, Any]:
    return {
        "name": event.name,
        "description": event.description,
        "measurements": event.measurements,
        "metadata": {
            field: allowed.__name__ if isinstance(allowed, type) else list(allowed.values())
            for field, allowed in event.metadata.items()
        },
    }
