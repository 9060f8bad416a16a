"""A guarded LLM agent runner with safe telemetry, for services and Apache Beam."""

from . import events, telemetry
from ._runtime.drains import drain
from .agent.agent import Agent
from .agent.run import Run, RunError
from .agent.streaming import Reset, TextDelta
from .events import ErrorType
from .guard.budget import Budget
from .guard.failures import Rejected
from .guard.limits import Guardrails
from .guard.turn import ModelContext
from .messages import Message, ToolCall
from .models.protocol import ModelError, Reply, Request
from .sessions import Session, SessionMetrics
from .tools.context import ToolContext
from .tools.gate import PendingCall
from .tools.tool import Tool, ToolError, tool
from .usage import Usage

__all__ = [
    "Agent",
    "Budget",
    "ErrorType",
    "Guardrails",
    "Message",
    "ModelContext",
    "ModelError",
    "PendingCall",
    "Rejected",
    "Reply",
    "Request",
    "Reset",
    "Run",
    "RunError",
    "Session",
    "SessionMetrics",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "Usage",
    "drain",
    "events",
    "telemetry",
    "tool",
]
