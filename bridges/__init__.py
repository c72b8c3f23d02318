"""Actors as tools for agent libraries and as servers, and calls to parties outside."""

from unknot.bridges.outside.chains import called_back, calling_out
from unknot.bridges.threads import from_thread
from unknot.bridges.tool_calls import tools

__all__ = ["called_back", "calling_out", "from_thread", "tools"]
