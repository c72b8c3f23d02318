"""The runtime's logger, and the text that stands for an error or a frame."""

import logging
import sysconfig
from types import FrameType

log = logging.getLogger("unknot")

MAX_ERROR_TEXT = 16_384
LIBRARY_PATHS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
"""Where the code is that is not the app's own."""


def text_of(thing: object) -> str:
    """An error's text, cut to a bounded length, even if its `__str__` raises."""
    try:
        text = str(thing)
    except Exception:
        text = f"<unprintable {type(thing).__name__}>"
    return text[:MAX_ERROR_TEXT].encode(errors="replace").decode()


def place(frame: FrameType) -> str:
    """A frame's file, line and function. It quotes no source, which could hold a value."""
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}"
