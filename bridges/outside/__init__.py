"""What the MCP and A2A bridges share: parties outside the federation, who speak JSON."""
