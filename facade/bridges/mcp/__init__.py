"""An actor as an MCP server."""

try:
    import mcp  # noqa: F401
except ImportError as error:
    raise ImportError(
        'unknot.bridges.mcp needs the `mcp` extra: run pip install ".[mcp]" in a clone of unknot'
    ) from error

from unknot.bridges.mcp.serving import server

__all__ = ["server"]
