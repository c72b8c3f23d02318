"""Puts an exception from a user's code into a line of words and a place."""

import traceback
from pathlib import Path

from unknot.core.errors import first_leaf
from unknot.core.log import LIBRARY_PATHS


def describe(error: BaseException) -> str:
    """An exception's type and message, as one line."""
    error = first_leaf(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def locate(error: BaseException) -> str:
    """The innermost `file:line` in the user's own code, or "" if there is none."""
    # A task group's own traceback stands in where its child's has none of the user's code.
    frames = [*traceback.walk_tb(error.__traceback__)]
    frames += traceback.walk_tb(first_leaf(error).__traceback__)
    for frame, line in reversed(frames):
        path = Path(frame.f_code.co_filename)
        ours = frame.f_globals.get("__name__", "").partition(".")[0] == "unknot"
        if not (ours or path.name.startswith("<") or any(map(path.is_relative_to, LIBRARY_PATHS))):
            here = Path.cwd()
            return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{line}"
    return ""
