"""One page that shows who waits for whom, live or recorded."""

from importlib.util import find_spec

if not all(map(find_spec, ("networkx", "plotly", "starlette", "uvicorn"))):
    raise ModuleNotFoundError(
        'the dashboard needs the `dashboard` extra: run pip install ".[dashboard]" '
        "in a clone of unknot"
    )

from unknot.dashboard.live import serve

__all__ = ["serve"]
