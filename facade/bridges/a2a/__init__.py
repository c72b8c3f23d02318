"""An actor as an A2A agent."""

try:
    import a2a  # noqa: F401
    import sse_starlette  # noqa: F401
except ImportError as error:
    raise ImportError(
        'unknot.bridges.a2a needs the `a2a` extra: run pip install ".[a2a]" in a clone of unknot'
    ) from error

from unknot.bridges.a2a.application import app
from unknot.bridges.a2a.sla import SLA_EXTENSION

__all__ = ["SLA_EXTENSION", "app"]
