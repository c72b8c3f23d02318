"""How the page and the terminal word numbers, times and lists."""

from collections.abc import Sequence

from unknot.core.shares import PARTITIONS

_MAX_TEXT = 400
_MAX_LISTED = 5


def counted(number: int, one: str, many: str = "") -> str:
    """A number with its noun, as in "3 calls"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    """Seconds in the unit that suits them."""
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms"
    if seconds < 90:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def share(partitions: int) -> str:
    """A node's share of its domain, as in "50% (128 of 256)"."""
    return f"{partitions / PARTITIONS:.0%} ({partitions} of {PARTITIONS})"


def clipped(text: str) -> str:
    """Text that is cut to a bounded length."""
    return text if len(text) <= _MAX_TEXT else text[: _MAX_TEXT - 1] + "…"


def listed(names: Sequence[str], total: int = 0) -> str:
    """The first few names, and a count of the rest, of `total` if these are not all."""
    more = max(total, len(names)) - min(len(names), _MAX_LISTED)
    return ", ".join(names[:_MAX_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def circle(cycle: Sequence[str]) -> str:
    """A cycle as a chain of arrows that ends where it began."""
    more = [f"{len(cycle) - _MAX_LISTED:,} more"] if len(cycle) > _MAX_LISTED else []
    return " → ".join([*cycle[:_MAX_LISTED], *more, *cycle[:1]])
