"""Telling a model what a sub-agent did before it failed. Otherwise it might ask for that again."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..guard.failures import Rejected
from ..guard.steps import Step, ToolStep
from .run import Run

_NOTE = "\nIts calls to these tools may have taken effect: "
_NEVER_RAN = ("unknown_tool", "invalid_arguments")


def ran_in(trace: Iterable[Step]) -> set[str]:
    return {step.call.name for step in trace if isinstance(step, ToolStep) and _ran(step)}


def _ran(step: ToolStep) -> bool:
    if step.error_type == "refused":  # A hook may refuse a result, as well as a call.
        return step.duration_ms > 0
    return step.error_type not in _NEVER_RAN


def ran_or_approved(suspended: Run, answers: Mapping[str, Any]) -> set[str]:
    """Name the tools that have run, at any depth, or may have once it has these answers."""
    used = {
        each.name
        for each in suspended.pending
        if (given := answers.get(each.id, False)) is not False and not isinstance(given, Rejected)
    }
    if checkpoint := suspended.checkpoint:
        inner = (ran_or_approved(each.run, answers) for each in checkpoint.delegations)
        used = used.union(checkpoint.succeeded, checkpoint.failed, *inner)
    return used


def with_effects(error: str, tools: set[str]) -> str:
    """Add the tools' names, unless the sub-agent has put its own list there."""
    return f"{error}{_NOTE}{', '.join(sorted(tools))}." if tools and _NOTE not in error else error
