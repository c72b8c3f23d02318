"""What the MCP and A2A bridges share: callers from outside the federation, who speak JSON."""
