"""Models, their prices, and the policies that runs share."""

import importlib
from typing import TYPE_CHECKING, Any

from ..events import ModelErrorKind
from .policies import CircuitBreaker, Fallback, RateLimit, Retry
from .prices import Prices
from .protocol import Model, ModelError, Reply, Request, ToolSpec

if TYPE_CHECKING:
    from .anthropic import AnthropicMessages
    from .chat import Ollama, OpenAIChat
    from .responses import OpenAIResponses

__all__ = [
    "AnthropicMessages",
    "CircuitBreaker",
    "Fallback",
    "Model",
    "ModelError",
    "ModelErrorKind",
    "Ollama",
    "OpenAIChat",
    "OpenAIResponses",
    "Prices",
    "RateLimit",
    "Reply",
    "Request",
    "Retry",
    "ToolSpec",
]

# These load aiohttp, so they wait until someone asks for them.
_LAZY = {
    "AnthropicMessages": ".anthropic",
    "Ollama": ".chat",
    "OpenAIChat": ".chat",
    "OpenAIResponses": ".responses",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)
