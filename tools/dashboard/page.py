"""Puts the page together as one file, which may load nothing else."""

import base64
import hashlib
from importlib.resources import files
from string import Template

import msgspec

from unknot.dashboard.view import Recording

_SCRIPTS = (
    "dom",
    "graph",
    "charts",
    "executors",
    "trouble",
    "actors",
    "nodes",
    "lists",
    "run",
    "main",
)
"""They are joined into one module, in this order."""


def render(recording: Recording | None) -> bytes:
    """The page's HTML. With no recording, the page asks its server for a live run."""
    static = files("unknot.dashboard") / "static"
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    script = "\n".join((static / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    policy = [
        "default-src 'none'",
        f"script-src {_hash(plotly)} {_hash(script)}",
        "style-src 'unsafe-inline'",  # plotly.js writes style elements
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        *(["connect-src 'self'"] if recording is None else []),
    ]
    page = Template((static / "page.html").read_text("utf-8")).substitute(
        policy="; ".join(policy),
        style=(static / "page.css").read_text("utf-8"),
        plotly=plotly,
        script=script,
        # With no "<" in it, no name can end its script element.
        recording=msgspec.json.encode(recording).decode().replace("<", "\\u003c"),
    )
    return page.encode()


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
