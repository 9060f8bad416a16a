"""Agents and functions in sequence, with the time and tokens of each stage."""

from ..events import Termination
from .pipeline import Pipeline
from .results import Outcome, PipelineResult, StageResult
from .stages import Context, Custom, Phase, Stage

__all__ = [
    "Context",
    "Custom",
    "Outcome",
    "Phase",
    "Pipeline",
    "PipelineResult",
    "Stage",
    "StageResult",
    "Termination",
]
