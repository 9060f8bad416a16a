"""A guarded LLM agent runner with safe telemetry, for services and Apache Beam."""

from . import events, telemetry
from .agent.agent import Agent
from .agent.run import PendingCall, Run, RunError
from .agent.streaming import Reset, TextDelta
from .agent.verification import Rejected
from .events import ErrorType
from .guard.budget import Budget
from .guard.limits import Guardrails
from .messages import Message, ToolCall
from .models.protocol import ModelError, Reply, Request
from .sessions import Session, SessionMetrics
from .tools.tool import Tool, ToolContext, ToolError, tool
from .usage import Usage

__all__ = [
    "Agent",
    "Budget",
    "ErrorType",
    "Guardrails",
    "Message",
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
    "events",
    "telemetry",
    "tool",
]
