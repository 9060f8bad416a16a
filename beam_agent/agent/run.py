"""What a run returns."""

import functools
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Generic, Literal, cast

from .. import _json
from .._generics import Output
from ..events import ErrorType
from ..file_tables import FileTable
from ..guard.failures import Failure, Setting
from ..guard.limits import Guardrails
from ..guard.scope import Scope
from ..guard.steps import ModelStep, RejectionStep, Step, model_time_ms, tool_time_ms
from ..messages import Message
from ..models.protocol import ModelError
from ..tools.gate import PendingCall
from ..usage import NOTHING, UNKNOWN, Usage

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FORMAT_VERSION = 4
"""The earlier versions differ only in lacking fields that have defaults."""


@dataclass(frozen=True, slots=True)
class Delegation:
    """A call to a sub-agent that is suspended, and that agent's run."""

    call: PendingCall
    run: "Run"

    @property
    def pending(self) -> list[PendingCall]:
        """What the sub-agent waits for, as its parent shows it."""
        call_id, name = self.call.call_id, self.call.name
        return [replace(each, call_id=call_id, via=(name, *each.via)) for each in self.run.pending]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """How far a suspended run had got against each of its limits, and the options that it had.

    `model` is empty for a model object, which can't be saved. `budgets` has their titles.
    `account_id` finds the account under the run's own limits, in the process that has it.
    `failed` names the tools that have run but never `succeeded`.
    """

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
    model: str | None = None
    instructions: str | None = None
    guardrails: Guardrails | None = None
    budgets: tuple[str, ...] = ()
    labels: tuple[tuple[str, str | int | bool], ...] = ()
    repairs: int = 0
    delegations: tuple[Delegation, ...] = ()
    account_id: str = ""
    failed: tuple[str, ...] = ()


class _Local:
    """What a run has in its own process only. Being no field, it is in no JSON and no pickle."""

    __slots__ = ("_exception", "_failed_setting", "_model_error")

    def _keep(self, failure: Failure) -> None:
        self._exception, self._model_error = failure.exception, failure.model_error
        self._failed_setting = failure.setting


@dataclass(slots=True)
class Run(_Local, Generic[Output]):
    """The outcome of a run, with everything gathered on the way, whether or not it went well.

    Check `ok` first. Unlike events, a `Run` holds prompts and results.
    """

    execution_status: Literal["finished", "failed", "suspended"]
    """Whether the model answered, the run failed first, or it waits on `pending`."""
    verification_status: Literal["passed", "failed", "not_run", "unknown"] = "not_run"
    """The verdict on the answer. It is `unknown` if the verifier gave none."""
    answer: str | None = None
    """The text of the model's final reply."""
    if TYPE_CHECKING:
        output: Output | None = None
        """The validated answer, if the agent has an `output_type`."""
    else:
        output: Any = None
    error_type: ErrorType | None = None
    """Why the run failed. It is None for one that is ok or suspended."""
    error: str | None = None
    """The cause of the failure, for people to read."""
    iterations: int = 0
    """The model turns begun."""
    tool_calls: int = 0
    """The tool calls started, or answered from outside."""
    usage: Usage = NOTHING
    """Tokens and cost, with those of child runs and of failed attempts that were billed."""
    duration_ms: float = 0.0
    """Wall time, in milliseconds."""
    history: list[Message] = field(default_factory=list, repr=False)
    """The messages that the run started from."""
    new_messages: list[Message] = field(default_factory=list, repr=False)
    """The messages that the run added."""
    trace: list[Step] = field(default_factory=list, repr=False)
    """Its steps in order, with their content."""
    compressed: list[Message] | None = field(default=None, repr=False)
    """The context, if it differs from `messages`. Read `context` instead."""
    traceback: str | None = field(default=None, repr=False)
    """Where your code raised, if that ended the run."""
    pending: tuple[PendingCall, ...] = ()
    """The calls that a suspended run waits on. `resume` needs an answer for each."""
    checkpoint: Checkpoint | None = field(default=None, repr=False)
    """What `resume` needs to go on with a suspended run. It is for the runtime."""
    retryable: bool = False
    """Whether the failure is likely to pass, as a rate limit, an outage or a timeout is."""
    callback_ms: float = 0.0
    """Time in your hooks, verifier, compressor, and instructions and approval functions."""

    @property
    def ok(self) -> bool:
        """Whether the run finished, and its answer passed verification."""
        return self.error_type is None and self.execution_status == "finished"

    @property
    def rejection(self) -> RejectionStep | None:
        """The guardrail that ended the run, if one did."""
        steps = (step for step in reversed(self.trace) if isinstance(step, RejectionStep))
        return next(steps, None) if self.error_type else None

    @property
    def exception(self) -> BaseException | None:
        """What a tool, a hook, a verifier or a model of yours raised, if that ended the run."""
        return getattr(self, "_exception", None)

    @property
    def model_error(self) -> ModelError | None:
        """The model's last error, if that ended the run. Like `exception`, it isn't stored."""
        return getattr(self, "_model_error", None)

    @property
    def failed_setting(self) -> Setting | None:
        """What the run couldn't start with, if it couldn't. Like `exception`, it isn't stored."""
        return getattr(self, "_failed_setting", None)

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
        """The duration, less the time spent waiting for models, tools and your callbacks."""
        waited = model_time_ms(self.trace) + tool_time_ms(self.trace) + self.callback_ms
        return max(0.0, self.duration_ms - waited)

    def raise_for_error(self) -> "_OkRun[Output]":
        """Return the run if it is ok, and raise `RunError` otherwise."""
        if self.ok:
            return cast("_OkRun[Output]", self)
        error = RunError(self)
        if self.traceback and self.exception is None:
            error.add_note(self.traceback)
        raise error from self.exception

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {each.name: getattr(self, each.name) for each in fields(self)}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        Run.__init__(self, **state[1])  # An earlier release's pickle lacks the newer fields.

    def to_json(self) -> str:
        """Return versioned JSON. A value with no JSON form is written as its `repr`."""
        data = run_to_data(self, files := FileTable())
        return _json.dumps({**data, "files": files.to_data()} if files else data).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Run":
        """Read what `to_json` wrote. `output` comes back as plain JSON values.

        Raise `ValueError` for anything else, a later format version included.
        """
        data = _json.loads(text)
        stored = data.pop("files", {}) if isinstance(data, dict) else {}
        return run_from_data(data, FileTable.from_data(stored))


if TYPE_CHECKING:

    class _OkRun(Run[Output]):
        """What a type checker knows of a run that is ok."""

        answer: str  # pyright: ignore
        output: Output  # pyright: ignore


def run_to_data(run: Run, files: FileTable) -> dict[str, Any]:
    """Return a run as JSON values. Its files go in `files`, and their digests in their places."""
    from pydantic_core import to_jsonable_python

    data = to_jsonable_python(run, bytes_mode="base64", fallback=files.refer)
    _drop_empty_files(data)
    return {"version": FORMAT_VERSION, "ok": run.ok, **data}


def run_from_data(data: Any, files: FileTable) -> Run:
    version = data.get("version") if isinstance(data, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"expected a Run of format version 1 to {FORMAT_VERSION}, not {version!r}")
    return _adapter().validate_python(data, context=files)


def _drop_empty_files(run: dict[str, Any]) -> None:
    """Most messages and steps have only text, and are smaller without these fields."""
    steps = (step.get("message") or step for step in run["trace"])
    for each in chain(run["history"], run["new_messages"], run["compressed"] or (), steps):
        if each.get("files") == []:
            del each["files"], each["layout"]
    for delegation in run["checkpoint"]["delegations"] if run["checkpoint"] else ():
        _drop_empty_files(delegation["run"])


def run_in(scope: Scope, failure: Failure | None) -> Run:
    """Return an unfinished `Run` with all that the scope knows of it."""
    run: Run = Run(
        "failed",
        iterations=scope.iterations - scope.used.iterations,
        tool_calls=scope.tool_calls - scope.used.tool_calls,
        usage=scope.ledger.usage(),
        duration_ms=scope.elapsed_ms(),
        trace=scope.trace.copy(),
        callback_ms=scope.callbacks.time_ms(scope.trace),
    )
    if failure is not None:
        run.error_type = ErrorType(failure.error_type)
        run.error, run.traceback = failure.reason, failure.traceback
        run.retryable = failure.retryable
        run._keep(failure)
    return run


class RunError(Exception):
    """A run that isn't ok, as an exception. The `Run` is its attribute `run`."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.run = run

    @property
    def retryable(self) -> bool:
        """The run's `retryable`."""
        return self.run.retryable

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
