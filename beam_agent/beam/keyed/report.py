"""What an activation cost, and its spans."""

from collections.abc import Sequence
from time import monotonic_ns, time_ns
from typing import Any, Literal

from ...agent.guardrails import digest
from ...agent.state import MS, RunState
from ...agent.trace import ToolStep, WaitStep, tool_time_ms
from ...usage import total
from ..metrics import Cost, guardrails_in
from .meter import ModelCall
from .records import TraceEvent
from .state import Failed, Outcome, Work


class Report:
    """Starts the clock. Span ids derive from `scope`, so a retry's spans repeat the first's."""

    def __init__(self, trace_id: str, scope: str, work: Work) -> None:
        self.started = monotonic_ns()
        self._to_wall_clock = time_ns() - self.started
        self._trace_id = trace_id
        self._scope = scope
        self._work = work
        self._spans: list[TraceEvent] = []

    def finish(
        self, outcome: Outcome, calls: Sequence[ModelCall], state: RunState | None
    ) -> Outcome:
        """Return the outcome with its cost and its traces."""
        ended = monotonic_ns()
        trace = state.trace if state else []
        # A call that was answered from outside is in the trace, but took no time here.
        tools = [step for step in trace if isinstance(step, ToolStep) and step.duration_ms]
        self._add("activation", self.started, ended, self._labels(outcome))
        for call in calls:
            self._add("llm_call", call.started, call.ended or ended, _call_labels(call))
        for step in tools:
            assert state is not None
            start = state.started + round(step.started_ms * MS)
            # A name that the model made up is content.
            name = step.call.name if step.call.name in state.tools else None
            labels = {"gen_ai.tool.name": name, "error.type": step.error_type}
            self._add("tool_call", start, start + round(step.duration_ms * MS), labels)

        duration_ms = (ended - self.started) / MS
        llm_ms = [((c.ended or ended) - c.started) / MS for c in calls if not c.cache_hit]
        waits_ms = sum(step.duration_ms for step in trace if isinstance(step, WaitStep))
        cost = Cost(
            duration_ms,
            max(0.0, duration_ms - sum(llm_ms) - waits_ms - tool_time_ms(tools)),
            llm_ms,
            len(tools),
            state.iteration - state.prior.iterations if state else 0,
            total(call.usage for call in calls if call.usage),
            guardrails_in(trace),
        )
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
