"""The runtime's logger, and the text of errors."""

import logging

log = logging.getLogger("unknot")

MAX_ERROR_TEXT = 16_384


def text_of(thing: object) -> str:
    """Its text, cut to a bounded length, even if its `__str__` raises."""
    try:
        text = str(thing)
    except Exception:
        text = f"<unprintable {type(thing).__name__}>"
    return text[:MAX_ERROR_TEXT].encode(errors="replace").decode()
