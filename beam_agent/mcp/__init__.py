"""Tools from Model Context Protocol servers."""

from .tools import MCPTools

__all__ = ["MCPTools"]
