"""Puts the page together as one file, which may load nothing else."""

import base64
import hashlib
from html import escape
from importlib.resources import files
from string import Template

import msgspec

from unknot.dashboard.view import Recording, Story

_STATIC = files("unknot.dashboard") / "static"
_PLACES = {"page.css": -1, "dom.js": -1, "main.js": 1}
"""What the others build on comes first, and what starts them last. The rest go by name."""


def render(recording: Recording | None) -> bytes:
    """The page's HTML. With no recording, the page asks its server for a live run."""
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    script = _joined(".js")
    policy = [
        "default-src 'none'",
        f"script-src {_hash(plotly)} {_hash(script)}",
        "style-src 'unsafe-inline'",  # plotly.js writes style elements
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        *(["connect-src 'self'"] if recording is None else []),
    ]
    page = Template((_STATIC / "page.html").read_text("utf-8")).substitute(
        policy="; ".join(policy),
        style=_joined(".css"),
        story=_told(recording.story) if recording and recording.story else "",
        plotly=plotly,
        script=script,
        # With no "<" in it, no name can end its script element.
        recording=msgspec.json.encode(recording).decode().replace("<", "\\u003c"),
    )
    return page.encode()


def _told(story: Story) -> str:
    paragraphs = "".join(f"<p>{escape(text)}</p>" for text in story.paragraphs)
    return f'<section class="story"><h2>{escape(story.headline)}</h2>{paragraphs}</section>'


def _joined(suffix: str) -> str:
    """Every static file of one kind, as one text. So the scripts share one module's names."""
    names = [file.name for file in _STATIC.iterdir() if file.name.endswith(suffix)]
    names.sort(key=lambda name: (_PLACES.get(name, 0), name))
    return "\n".join((_STATIC / name).read_text("utf-8") for name in names)


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
