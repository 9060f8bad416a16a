"""What an activation cost, and its spans."""

from time import monotonic_ns, time_ns
from typing import Any, Literal

from ...agent.state import RunState
from ...guard.limits import digest
from ..meter import Meter, ModelCall
from .records import TraceEvent
from .state import Failed, Outcome, Work


class Report:
    """Span ids derive from `scope`, so a retry's spans repeat the first's."""

    def __init__(self, trace_id: str, scope: str, work: Work) -> None:
        self._to_wall_clock = time_ns() - monotonic_ns()
        self._trace_id = trace_id
        self._scope = scope
        self._work = work
        self._spans: list[TraceEvent] = []

    def finish(self, outcome: Outcome, meter: Meter, state: RunState | None) -> Outcome:
        """Return the outcome with its cost and its traces."""
        ended = monotonic_ns()
        self._add("activation", meter.started, ended, self._labels(outcome))
        for call in meter.calls:
            self._add("llm_call", call.started, call.ended or ended, _call_labels(call))
        for tool in meter.tools():
            labels = {"gen_ai.tool.name": tool.name, "error.type": tool.error_type}
            self._add("tool_call", tool.started, tool.ended, labels)
        iterations = state.iteration - state.prior.iterations if state else 0
        blamed = (outcome.run if isinstance(outcome, Failed) else None) or state
        cost = meter.cost(ended, iterations, blamed.trace if blamed else [])
        return outcome._replace(cost=cost, traces=tuple(self._spans))

    def _labels(self, outcome: Outcome) -> dict[str, Any]:
        labels: dict[str, Any] = {
            "beam_agents.seq": self._work.seq,
            "beam_agents.events": len(self._work.events),
            "beam_agents.resumed": self._work.snapshot is not None,
        }
        if isinstance(outcome, Failed):
            return labels | {"beam_agents.outcome": "failed", "error.type": outcome.reason.value}
        ending = "suspended" if outcome.suspension else "completed"
        return labels | {"beam_agents.outcome": ending, "beam_agents.intents": len(outcome.intents)}

    def _add(
        self,
        name: Literal["activation", "llm_call", "tool_call"],
        start: int,
        end: int,
        labels: dict[str, Any],
    ) -> None:
        span = TraceEvent(
            name,
            self._trace_id,
            digest(self._scope, len(self._spans))[:16],
            self._spans[0].span_id if self._spans else None,
            start + self._to_wall_clock,
            end + self._to_wall_clock,
            {label: value for label, value in labels.items() if value is not None},
        )
        self._spans.append(span)


def _call_labels(call: ModelCall) -> dict[str, Any]:
    return {
        "gen_ai.request.model": call.model,
        "beam_agents.cache_hit": call.cache_hit,
        "gen_ai.usage.input_tokens": call.usage and call.usage.input_tokens,
        "gen_ai.usage.output_tokens": call.usage and call.usage.output_tokens,
        "error.type": call.error_type,
    }
