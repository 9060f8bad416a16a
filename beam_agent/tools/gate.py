"""The approval gate: a gated tool runs only after a yes for that very call, as it was shown.

A call's arguments are validated here and nowhere else. Everything in this module is pure.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from .. import _json
from ..guard.limits import digest
from ..messages import ToolCall
from .tool import Tool

WaitsFor = Literal["approval", "result"]


@dataclass(frozen=True, slots=True)
class PendingCall:
    """A call that a suspended run waits on: for an `approval`, or for its `result`.

    `id` names this one wait, and is what an answer is given under. `arguments` are as validated.
    `call_id` is the call's id in the transcript, and `given` its arguments before validation.
    """

    id: str
    name: str
    arguments: str
    waits_for: WaitsFor
    idempotency_key: str
    call_id: str = field(default="", repr=False)
    given: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.call_id:  # In version 1 of the stored formats, a wait had its call's id.
            object.__setattr__(self, "call_id", self.id)


class Answer(NamedTuple):
    """`value` is True for an approval that was given, and otherwise the call's result or error."""

    pending: PendingCall
    value: Any

    @property
    def approves(self) -> bool:
        return self.pending.waits_for == "approval" and self.value is True


class Waiting(BaseException):
    """The call can't go on without someone's answer. No `except Exception` in a hook stops it."""

    def __init__(self, call: ToolCall, shown: str, waits_for: WaitsFor) -> None:
        self.call, self.shown, self.waits_for = call, shown, waits_for

    def pending(self, call_id: str, key: str, origin: str) -> PendingCall:
        """Name the wait. `origin` tells it from any other, and is the same in a replay."""
        name, given = self.call.name, str(self.call.arguments)
        draft = PendingCall(digest(origin), name, self.shown, self.waits_for, key, call_id, given)
        return replace(draft, id=_sealed_id(draft))


def is_intact(call: PendingCall) -> bool:
    """Say whether a stored call is still the one that its id was made for."""
    return call.id == (call.call_id if call.given is None else _sealed_id(call))


def admit(tool: Tool, call: ToolCall, approved: PendingCall | None) -> Mapping[str, Any]:
    """Return the arguments to run with. Raise `Waiting`, or `ValueError` if they are invalid."""
    if approved and (arguments := _as_approved(tool, call, approved)) is not None:
        if tool.side_effect:
            raise Waiting(call, approved.arguments, "result")
        return arguments
    arguments = tool.signature.parse(call.arguments)
    if tool.needs_approval or approved:
        raise Waiting(call, _shown(tool, arguments, call.arguments), "approval")
    if tool.side_effect:
        raise Waiting(call, _shown(tool, arguments, call.arguments), "result")
    return arguments


def _as_approved(tool: Tool, call: ToolCall, approved: PendingCall) -> dict[str, Any] | None:
    """Rebuild the values that were shown, or return None if the call no longer comes to them."""
    given = approved.arguments if approved.given is None else approved.given
    if (call.name, call.arguments) != (approved.name, given):
        return None
    # Validation may have made up a default, such as a fresh id, which has to be the one shown.
    for text in (given, _with_defaults(given, approved.arguments), approved.arguments):
        with suppress(ValueError):
            arguments = tool.signature.parse(text)
            if approved.given is None or _shown(tool, arguments, text) == approved.arguments:
                return arguments
    return None


def _with_defaults(given: str, shown: str) -> str:
    return _json.dumps(_json.loads(shown) | _object(given)).decode()


def _object(given: str) -> Any:
    """Read arguments that have validated, and so are an object, however often it was encoded."""
    value = _json.loads(given)
    return _object(value) if isinstance(value, str) else value


def _shown(tool: Tool, arguments: dict[str, Any], given: Any) -> str:
    """Return the validated arguments as JSON, or the given ones where those would mislead."""
    signature, values = tool.signature, _object(given)
    if tool.needs_approval:
        arguments = arguments | {k: v for k, v in signature.defaults.items() if k not in arguments}
    shown = signature.show(arguments, values)
    with suppress(ValueError):
        # Whoever carries out a side effect validates it again, which mustn't change it again.
        if not tool.side_effect or signature.show(signature.parse(shown), values) == shown:
            return shown
    return _json.dumps(values).decode()  # Without a repeated key's earlier values.


def _sealed_id(call: PendingCall) -> str:
    """Half of an id tells the wait from others, and half covers all that was asked."""
    asked = call.name, call.arguments, call.given, call.waits_for, call.idempotency_key
    return call.id[:16] + digest(call.id[:16], *asked)[:16]
