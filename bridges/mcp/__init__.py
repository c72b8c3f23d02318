"""An actor as an MCP server, and a client of foreign servers."""

try:
    import mcp  # noqa: F401
except ImportError as error:
    raise ImportError(
        'unknot.bridges.mcp needs the `mcp` extra: run pip install ".[mcp]" in a clone of unknot'
    ) from error

from unknot.bridges.mcp.calling import Toolbox, client
from unknot.bridges.mcp.serving import server
from unknot.bridges.outside.replies import File, Progress, Reply

__all__ = ["File", "Progress", "Reply", "Toolbox", "client", "server"]
