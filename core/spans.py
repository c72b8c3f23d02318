"""A span: when one call, step or wait of a chain began and ended. It holds no value."""

from typing import Final, Literal

from msgspec import Struct

from unknot.core.errors import RemoteError

YOUNG: Final = 0.05
"""A call that succeeds before its chain is this many seconds old gets no span, and so costs
nearly nothing."""
SLOW: Final = 1.0
"""A chain that has taken this many seconds is kept."""

Mark = int | str
"""A number names a span within its process. A run and its steps have texts, which outlast it."""

Kind = Literal["call", "tell", "stream", "hook", "run", "step", "wait", "quota", "outside"]
Ending = Literal["done", "open", "failed", "cancelled", "suspended", "lost"]
"""A span is `lost` if it was open when its journal ended."""


class Span(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Times are the loop's clock. A call between domains has a span at each end, with one `id`."""

    chain: str
    mark: Mark
    parent: Mark = 0
    kind: Kind
    name: str
    node: str
    hops: int
    sent: float
    started: float | None = None
    """None if it has not run here."""
    ended: float
    """For one that is open, when it was seen."""
    ending: Ending = "done"
    error: str = ""
    """Only the name of its class."""
    id: str = ""
    run: str = ""
    """For a step or a wait, its run's id."""
    is_away: bool = False
    """It is the caller's end of a call between domains."""
    is_replayed: bool = False
    """It ended in an earlier pass through its run, and its times are from the store."""


def type_of(error: BaseException) -> str:
    """The name of an error's class, as it was where it was raised."""
    original = error.type_name if isinstance(error, RemoteError) else ""
    return (original or type(error).__name__)[:100]
