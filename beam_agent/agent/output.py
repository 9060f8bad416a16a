"""Typed answers."""

import re
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from .. import _json
from ..tools.signature import UntitledSchema, explain

_FENCED = re.compile(r"```[a-z]*\n(.*)```", re.DOTALL | re.IGNORECASE)


class OutputType:
    """Asks for the type in the instructions, which every server supports beside tools."""

    def __init__(self, hint: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
            schema = self._adapter.json_schema(schema_generator=UntitledSchema)
        except PydanticUserError as error:
            raise TypeError(f"the output_type {hint!r} has no JSON schema") from error
        self.prompt = (
            "Give your final answer as one JSON value and nothing else. It must fit this schema:\n"
            + _json.dumps(schema).decode()
        )

    def parse(self, answer: str) -> tuple[Any, str | None]:
        """Return the answer's value, or what is wrong with it. A Markdown fence is ignored."""
        fenced = _FENCED.fullmatch(answer.strip())
        try:
            return self._adapter.validate_json(fenced[1] if fenced else answer), None
        except ValueError as error:
            return None, explain(error)
