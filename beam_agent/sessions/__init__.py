"""Conversations that last from run to run, in memory or in a store."""

from .metrics import SessionMetrics
from .session import Session, SessionStateError

__all__ = ["Session", "SessionMetrics", "SessionStateError"]
