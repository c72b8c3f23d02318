"""What a snapshot says of each actor's work. Times are on the event loop's clock."""

from collections.abc import Iterable

from msgspec import Struct, field

from unknot.actors.durable.listing import DeadLetter
from unknot.core.shares import NodeState
from unknot.transport.outside import OUTSIDE

THE_STORE = "the store"
"""As `TurnInfo.waits_for` names it."""


class ActorInfo(Struct, frozen=True):
    """One actor's load."""

    address: str
    turns_per_second: float
    """Turns that ended, averaged over the last few seconds or since the snapshot before."""
    running: int
    """Slots in use."""
    slots: int
    queued: int
    """Calls that have not started, tells included."""
    since: float | None
    """When its oldest running turn began."""


class KindInfo(Struct, frozen=True):
    """The totals of one hosted kind, whose `address` is `"domain/kind"`.

    In a spread domain, `pending` and `dead` are the whole domain's, and the rest are this node's.
    """

    address: str
    active: int
    turns_per_second: float
    running: int
    queued: int
    since: float | None
    pending: int | None = 0
    """Scheduled calls that its actors have yet to deliver. None while it is unknown."""
    dead: int | None = 0
    """Scheduled calls that were given up, and are kept as dead letters."""


class TurnInfo(Struct, frozen=True, omit_defaults=True):
    """A turn that has run for long. It holds no argument or value."""

    call_id: str
    """What `Federation.abort` takes."""
    address: str
    method: str
    since: float
    queued: int
    behind: tuple[str, ...]
    """The commonest of the queued calls, as in `"3 × method from caller"`."""
    # A default from a factory is always written, so an earlier journal is written back as read.
    waits_for: tuple[str, ...] = field(default_factory=tuple)
    """The first few things that it is known to wait for: calls, locks, outside parties, a store."""
    awaits_at: str = field(default_factory=str)
    """The innermost line of the app's own code, as `"file:line in function"`, if it is in any."""
    stack: tuple[str, ...] = field(default_factory=tuple)
    """Every frame from the handler inwards, in the same form."""
    cancelled: bool = False
    """Whether it has been cancelled, and runs on: its clean-up hangs, or it has swallowed that."""


def is_held_up(waits_for: Iterable[str]) -> bool:
    """Whether a turn waits for another turn, and so is probably not the cause of its own delay."""
    return any(not each.startswith((THE_STORE, OUTSIDE)) for each in waits_for)


class StoreInfo(Struct, frozen=True, omit_defaults=True):
    """One domain's use of the store.

    `pending` and `dead` cover all its nodes, may be a second old, and are None while they are
    unknown. Open runs count as pending, and paused ones as dead.
    """

    domain: str
    pending: int | None
    dead: int | None
    away_since: float | None
    """When the store stopped answering, if it has."""
    delivered: int = 0
    """This and the next two count what this process has done since it started."""
    cancelled: int = 0
    failed: int = 0
    """Attempts, of which one call may have many."""
    letters: tuple[DeadLetter, ...] = ()
    """Up to 20 of those that are dead, with the paused runs first."""


class NodeInfo(Struct, frozen=True):
    """One node of a spread domain, as this process last read it in the store."""

    domain: str
    node: str
    state: NodeState
    partitions: int
    """How many of the domain's 256 it owns."""
    here: bool
    """Whether it is the node whose actors and waits are shown."""
    version: int
    """Of the domain's shares. It rises with each change, so it tells the newer of two views."""
