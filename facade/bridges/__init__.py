"""Actors as tools for agent libraries, and as servers for agent protocols."""

from unknot.bridges.threads import from_thread
from unknot.bridges.tool_calls import tools

__all__ = ["from_thread", "tools"]
