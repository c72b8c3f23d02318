"""An actor as an A2A agent, and a client of foreign agents."""

try:
    import a2a  # noqa: F401
    import sse_starlette  # noqa: F401
except ImportError as error:
    raise ImportError(
        'unknot.bridges.a2a needs the `a2a` extra: run pip install ".[a2a]" in a clone of unknot'
    ) from error

from unknot.bridges.a2a.application import app
from unknot.bridges.a2a.calling import ForeignAgent, client
from unknot.bridges.a2a.sla import SLA_EXTENSION
from unknot.bridges.a2a.tasks import AuthRequired, InputRequired
from unknot.bridges.outside.replies import File, Reply

__all__ = [
    "SLA_EXTENSION",
    "AuthRequired",
    "File",
    "ForeignAgent",
    "InputRequired",
    "Reply",
    "app",
    "client",
]
