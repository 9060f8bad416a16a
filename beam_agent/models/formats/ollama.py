"""Ollama, through its Chat Completions endpoint."""

import os

from .chat import OpenAIChat


class Ollama(OpenAIChat):
    """A model on the Ollama server at `OLLAMA_HOST`, or on this machine's."""

    vendor = "ollama"

    def locate(self) -> tuple[str, str]:
        if self.base_url is not None:
            return super().locate()
        host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "127.0.0.1"
        if "://" not in host:
            has_port = host.rpartition(":")[2].isdigit()
            host = f"http://{host}" if has_port else f"http://{host}:11434"
        return f"{host.removesuffix('/v1')}/v1", self.given_key() or ""
