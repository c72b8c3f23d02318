"""What every command shares: `--json`, progress, and the error for bad input."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, TypeVar

import msgspec
from cyclopts import Parameter
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.text import Text

R = TypeVar("R", bound=msgspec.Struct)

Flag = Annotated[bool, Parameter(negative=())]
"""An option that is off unless given, and has no `--no-` form."""
JsonFlag = Annotated[bool, Parameter(negative=(), help="Print the report as JSON.")]


class BadInput(Exception):
    """The user's mistake. Its message names the cause and the fix."""


def console(*, stderr: bool = False) -> Console:
    """A console that reads no string as markup, since users chose the names that it prints."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def show(report: R, render: Callable[[R], RenderableType], *, json: bool) -> None:
    """Print a command's result, as JSON or as `render` draws it."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a user's name may not fit the locale
        sys.stdout.reconfigure(encoding="utf-8" if json else None, errors="replace")
    try:
        if json:
            print(msgspec.json.format(msgspec.json.encode(report)).decode(), flush=True)
        else:
            console().print(render(report), crop=False)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        with open(os.devnull, "wb") as nowhere:  # or the flush at exit would fail again
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        sys.exit(1)


def plain(text: str) -> str:
    """The text with its control characters escaped, so that it cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def line(text: str, style: str = "", *, indent: int = 0) -> Text:
    """One line that is never wrapped, so that an id or a path can be copied whole."""
    return Text(" " * indent + plain(text), style, no_wrap=True, overflow="ignore")


def progress() -> Progress:
    """A bar on stderr, shown only on a terminal. Its descriptions are markup: keep them ours."""
    stderr = console(stderr=True)
    stderr.file = sys.stderr  # it stays there while a command redirects an app's output
    return Progress(console=stderr, transient=True, disable=not stderr.is_terminal)
