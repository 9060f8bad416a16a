"""Reads what a run or an activation took from its steps, and those of every run inside it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..guard.limits import MS
from ..guard.scope import Scope
from ..guard.steps import ModelStep, RejectionStep, Step, ToolStep, WaitStep, covered
from ..usage import total
from .metrics import Cost


class Timed(NamedTuple):
    """A step on the `monotonic_ns` clock, which all the runs share."""

    started: int
    ended: int
    step: ModelStep | ToolStep | WaitStep


def timed_steps(scopes: Iterable[Scope]) -> list[Timed]:
    found = []
    for scope in scopes:
        for step in scope.trace:
            # A call that was answered from outside is in the trace, but took no time here.
            if isinstance(step, ModelStep | ToolStep | WaitStep) and step.duration_ms:
                start = scope.started + round(step.started_ms * MS)
                found.append(Timed(start, start + round(step.duration_ms * MS), step))
    return sorted(found, key=lambda each: each.started)


def cost_of(steps: Sequence[Timed], duration_ns: int, iterations: int, trace: list[Step]) -> Cost:
    """`iterations` and `trace` are those of the outermost run."""
    paid = [step for _, _, step in steps if isinstance(step, ModelStep) and not step.replayed]
    waiting = covered(each[:2] for each in steps)
    return Cost(
        duration_ms=duration_ns / MS,
        overhead_ms=max(0, duration_ns - waiting) / MS,
        llm_ms=[step.duration_ms for step in paid],
        tool_calls=sum(isinstance(each.step, ToolStep) for each in steps),
        iterations=iterations,
        usage=total(step.usage for step in paid if step.usage),
        guardrails=[step.guardrail for step in trace if isinstance(step, RejectionStep)],
    )
