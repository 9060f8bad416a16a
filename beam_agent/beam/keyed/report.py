"""An activation's spans, for `.traces`."""

from collections.abc import Sequence
from time import monotonic_ns, time_ns
from typing import Any

from ...guard.limits import digest
from ...guard.steps import ModelStep, ToolStep
from ..meter import Timed
from .records import TraceEvent
from .state import Ending, Failed, Work

_Labels = dict[str, Any]


def trace_events(
    trace_id: str, id: str, times: tuple[int, int], labels: _Labels, steps: Sequence[Timed]
) -> tuple[TraceEvent, ...]:
    """Span ids derive from the activation's `id`, so a retry's spans repeat the first's."""
    spans: list[Any] = [("activation", *times, labels)]
    spans += [("llm_call", a, b, _model(s)) for a, b, s in steps if isinstance(s, ModelStep)]
    spans += [("tool_call", a, b, _tool(s)) for a, b, s in steps if isinstance(s, ToolStep)]
    ids = [digest(id, index)[:16] for index in range(len(spans))]
    to_wall_clock = time_ns() - monotonic_ns()
    return tuple(
        TraceEvent(
            name,
            trace_id,
            span_id,
            parent_span_id=None if name == "activation" else ids[0],
            start_ns=start + to_wall_clock,
            end_ns=end + to_wall_clock,
            attributes={label: value for label, value in labels.items() if value is not None},
        )
        for span_id, (name, start, end, labels) in zip(ids, spans, strict=True)
    )


def activation_labels(work: Work, ending: Ending) -> _Labels:
    labels: _Labels = {
        "beam_agents.seq": work.seq,
        "beam_agents.events": len(work.events),
        "beam_agents.resumed": work.snapshot is not None,
    }
    if isinstance(ending, Failed):
        return labels | {"beam_agents.outcome": "failed", "error.type": ending.reason.value}
    outcome = "suspended" if ending.suspension else "completed"
    return labels | {"beam_agents.outcome": outcome, "beam_agents.intents": len(ending.intents)}


def _model(step: ModelStep) -> _Labels:
    billed = None if step.replayed else step.usage
    return {
        "gen_ai.request.model": step.model,
        "beam_agents.cache_hit": step.replayed,
        "gen_ai.usage.input_tokens": billed and billed.input_tokens,
        "gen_ai.usage.output_tokens": billed and billed.output_tokens,
        "error.type": step.error_type,
    }


def _tool(step: ToolStep) -> _Labels:
    made_up = step.error_type == "unknown_tool"  # Its name is then the model's own text.
    return {"gen_ai.tool.name": None if made_up else step.call.name, "error.type": step.error_type}
