"""What a store holds. Values are opaque bytes here, and times are seconds since 1970."""

from typing import Literal

from msgspec import Struct


class Lease(Struct, frozen=True):
    """The right to write for one domain. `epoch` grows by one with each new holder."""

    domain: str
    epoch: int
    holder: str
    expires: float


class State(Struct, frozen=True, gc=False):
    """One actor's state. `revision` counts its writes from 1; `state_version` is its class's."""

    address: str
    revision: int
    state_version: int
    data: bytes


class Receipt(Struct, frozen=True, gc=False):
    """Proof that the actor at `address` has committed the call named `key`."""

    address: str
    key: str
    fingerprint: str
    """What tells a repeat of the call from another call with the same key."""
    reply: bytes
    expires: float


class ScheduledCall(Struct, frozen=True, gc=False):
    """A call that is pending or, once `dead`, a dead letter.

    The pending calls from one sender to one target form a queue, ordered by `due` and then by the
    bytes of `id`. Only the first of a queue is ever sent.
    """

    id: str
    sender: str
    name: str | None
    target: str
    method: str
    payload: bytes
    due: float
    every: float | None
    send_at: float
    """When to try next: `due`, or later after a failure."""
    first_sent: float | None = None
    attempts: int = 0
    failures: int = 0
    """How many of the attempts ended in the handler's own exception."""
    error: str = ""
    dead: bool = False


class Change(Struct, gc=False):
    """What one commit does for one actor. The parts apply in the order of the fields."""

    address: str
    revision: int | None = None
    """The revision that the state must have, with 0 for no state. None checks nothing."""
    forget: bool = False
    """Delete the state and every call that the actor has scheduled. Its receipts stay."""
    state: State | None = None
    """Its revision is always one more than `revision`."""
    receipts: tuple[Receipt, ...] = ()
    """Their keys differ. Each replaces an earlier receipt with the same key."""
    unschedule: tuple[str, ...] = ()
    """Delete the actor's calls with these names, pending or dead."""
    schedule: tuple[ScheduledCall, ...] = ()
    """New calls. The name of each, if it has one, is also in `unschedule`."""
    update: ScheduledCall | None = None
    """Replace the call with this id, if it still exists."""
    finish: str | None = None
    """Delete the call with this id, if it still exists."""


class Backlog(Struct, frozen=True):
    """How many scheduled calls the actors of one kind have pending, and how many are dead."""

    pending: int
    dead: int


Row = Lease | State | Receipt | ScheduledCall
Table = Literal["leases", "states", "receipts", "pending", "dead"]
TABLES: tuple[Table, ...] = ("leases", "states", "receipts", "pending", "dead")


def kind_of(address: str) -> str:
    """The hosted kind of `domain/kind/key`, or the name of the spawned actor `domain/name`."""
    return address.split("/", 2)[1]
