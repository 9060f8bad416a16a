"""Traces and metrics for runs and pipelines, to OpenTelemetry's GenAI conventions."""

from ..toolkit import needs_extra

with needs_extra("otel"):
    from ._environment import attach_from_environment
    from ._handler import attach

__all__ = ["attach", "attach_from_environment"]
