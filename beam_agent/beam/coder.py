"""How a `Run` crosses a shuffle."""

import copyreg
import zlib
from contextlib import suppress
from dataclasses import MISSING, replace

from apache_beam.coders.coders import Coder
from apache_beam.coders.typecoders import registry

from ..agent.run import Run
from .pickling import dumps, loads

_VERSION = b"\x01"
_SEPARATOR = b"\0"  # Never in JSON text.


class RunCoder(Coder):
    """A version byte, then the run's own versioned JSON, deflated.

    A typed `output` follows as a pickle, so that it has the same type on both sides of a shuffle.
    One that can't be pickled goes as JSON, like the rest.
    """

    def encode(self, run: Run) -> bytes:
        output = b""
        if not isinstance(run.output, str | None):
            with suppress(Exception):
                output, run = dumps(run.output), replace(run, output=None)
        return _VERSION + zlib.compress(run.to_json().encode() + _SEPARATOR + output, 1)

    def decode(self, encoded: bytes) -> Run:
        if encoded[:1] != _VERSION:
            raise ValueError(f"expected a Run of coder version 1, not {list(encoded[:1])}")
        text, _, output = zlib.decompress(encoded[1:]).partition(_SEPARATOR)
        run = Run.from_json(text)
        if output:
            run.output = loads(output)
        return run

    def to_type_hint(self) -> type[Run]:
        return Run


registry.register_coder(Run, RunCoder)

# Beam pickles a script's own dataclasses by value. With a copy of this marker in their fields, they
# seem to have defaults, and pydantic refuses them as an `output_type` or a tool's argument.
copyreg.pickle(type(MISSING), lambda _: "MISSING")
