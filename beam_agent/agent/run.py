"""What a run returns."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from .. import _json
from ..events import ErrorType
from ..guard.failures import Failure
from ..guard.scope import Scope
from ..guard.steps import ModelStep, Step, model_time_ms, tool_time_ms
from ..messages import Message
from ..tools.gate import PendingCall
from ..usage import NOTHING, UNKNOWN, Usage

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FORMAT_VERSION = 2
"""Version 1 differs only in lacking fields that have defaults."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """How far a suspended run had got, with any earlier parts, against each of its limits."""

    key: str = ""
    goal_index: int | None = None
    iterations: int = 0
    tool_calls: int = 0
    elapsed_ns: int = 0
    tokens: int = 0
    cost: int = 0
    output_retries: int = 0
    succeeded: tuple[str, ...] = ()
    repeats: tuple[tuple[str, int], ...] = ()


@dataclass(slots=True)
class Run:
    """The outcome of a run, with everything gathered on the way, whether or not it went well."""

    execution_status: Literal["finished", "failed", "suspended"]
    verification_status: Literal["passed", "failed", "not_run", "unknown"] = "not_run"
    answer: str | None = None
    output: Any = None
    error_type: ErrorType | None = None
    error: str | None = None
    iterations: int = 0
    tool_calls: int = 0
    usage: Usage = NOTHING
    duration_ms: float = 0.0
    history: list[Message] = field(default_factory=list, repr=False)
    new_messages: list[Message] = field(default_factory=list, repr=False)
    trace: list[Step] = field(default_factory=list, repr=False)
    compressed: list[Message] | None = field(default=None, repr=False)
    traceback: str | None = field(default=None, repr=False)
    pending: tuple[PendingCall, ...] = ()
    checkpoint: Checkpoint | None = field(default=None, repr=False)

    @property
    def ok(self) -> bool:
        return self.error_type is None and self.execution_status == "finished"

    @property
    def messages(self) -> list[Message]:
        """The history given and the new messages, uncompressed, without the instructions."""
        return self.history + self.new_messages

    @property
    def context(self) -> list[Message]:
        """`messages` as the model would next see them: compressed, if the run compressed."""
        return self.messages if self.compressed is None else self.compressed

    @property
    def metrics(self) -> dict[str, list[Any]]:
        """For each figure, a list with one entry for each of this run's own model replies."""
        rows = [_figures(s) for s in self.trace if isinstance(s, ModelStep) and s.finish_reason]
        return {name: [row[name] for row in rows] for name in _FIGURES}

    @property
    def overhead_ms(self) -> float:
        """The duration, less the time spent waiting for models and tools."""
        return max(0.0, self.duration_ms - model_time_ms(self.trace) - tool_time_ms(self.trace))

    def raise_for_error(self) -> "Run":
        """Return the run if it is ok, and raise `RunError` otherwise."""
        if self.ok:
            return self
        error = RunError(self)
        if self.traceback:
            error.add_note(self.traceback)
        raise error

    def to_json(self) -> str:
        """Return versioned JSON. A value with no JSON form is written as its `repr`."""
        from pydantic_core import to_jsonable_python

        fields = to_jsonable_python(self, bytes_mode="base64", fallback=repr)
        return _json.dumps({"version": FORMAT_VERSION, "ok": self.ok, **fields}).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Run":
        """Read what `to_json` wrote. `output` comes back as plain JSON values."""
        fields = _json.loads(text)
        version = fields.get("version") if isinstance(fields, dict) else None
        if version not in (1, FORMAT_VERSION):
            raise ValueError(f"expected a Run of format version 1 or 2, not {version!r}")
        return _adapter().validate_python(fields)


def run_in(scope: Scope, failure: Failure | None) -> Run:
    """Return an unfinished `Run` with all that the scope knows of it."""
    run = Run(
        "failed",
        iterations=scope.iterations - scope.used.iterations,
        tool_calls=scope.tool_calls - scope.used.tool_calls,
        usage=scope.ledger.usage(),
        duration_ms=scope.elapsed_ms(),
        trace=scope.trace.copy(),
    )
    if failure is not None:
        run.error_type = ErrorType(failure.error_type)
        run.error, run.traceback = failure.reason, failure.traceback
    return run


class RunError(Exception):
    """A run that isn't ok, as an exception."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run = run

    def __str__(self) -> str:
        if self.run.error_type is None:
            return f"the run is suspended on {', '.join(call.name for call in self.run.pending)}"
        return f"{self.run.error_type}: {self.run.error}"


@functools.cache
def _adapter() -> "TypeAdapter[Run]":
    from pydantic import TypeAdapter

    return TypeAdapter(Run)


def _figures(step: ModelStep) -> dict[str, Any]:
    usage = step.usage or UNKNOWN
    details = dict(usage.details or {})
    first_token = step.time_to_first_token_ms
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "audio_tokens": usage.audio_tokens,
        "input_audio_tokens": usage.input_audio_tokens,
        "output_audio_tokens": usage.output_audio_tokens,
        "cached_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "prompt_tokens_details": details.pop("prompt_tokens_details", None),
        "completion_tokens_details": details.pop("completion_tokens_details", None),
        "additional_metrics": details or None,
        "cost_usd": usage.cost_usd,
        "time": step.duration_ms / 1000,
        "time_to_first_token": None if first_token is None else first_token / 1000,
    }


_FIGURES = tuple(_figures(ModelStep(0, 0, "", 0.0)))
