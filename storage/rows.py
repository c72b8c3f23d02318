"""What a store holds. Values are opaque bytes here, and times are seconds since 1970."""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from unknot.core.address import parse

MAX_BATCH_BYTES = 32 << 20
"""How much is written at once, unless one change or row alone is larger."""
PAGE_ROWS, PAGE_BYTES = 500, 4 << 20
"""How much of a log is read at once."""
MAX_CHANGE_BYTES = 256 << 20
"""A change cannot be split, and Postgres takes no message of 1 GiB."""
RUNS = "*"
"""The target of a run's stored call. So an actor's runs form a queue of their own."""
RUN_KEY = "run "
"""What the key of a run's receipt begins with. Such a receipt is purged with its run's two logs."""
RUN_LOGS = ("steps ", "feed ")
"""What their names have before that key."""
HELD = math.inf
"""The `send_at` of a run that is in its owner's memory, and so needs no waking."""


class Lease(Struct, frozen=True):
    """The right to write for one domain. `epoch` grows by one with each new holder.

    Each node of a spread domain has a lease under the node's name. The row under the domain's name
    then holds the `shares`, never expires, and has their version as its epoch.
    """

    domain: str
    epoch: int
    holder: str
    expires: float
    """By the store's clock. It is 0 once the lease has been given up."""
    clock: float = 0.0
    """The latest that the domain's own time can be. The next holder's time starts no earlier."""
    shares: bytes = b""


class State(Struct, frozen=True, gc=False):
    """One actor's state. `revision` counts its writes from 1; `state_version` is its class's."""

    address: str
    revision: int
    state_version: int
    data: bytes


class Entry(Struct, frozen=True, gc=False):
    """One entry of the actor's log of this name."""

    address: str
    log: str
    offset: int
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
    status: Literal["done", "partial", "forgotten"] = "done"
    """A call is partial from its first commit until its last. A forgotten one has lost its reply
    and its fingerprint."""

    def forgotten(self) -> "Receipt":
        if not self.reply:
            return self
        return Receipt(self.address, self.key, "", b"", self.expires, "forgotten")


class ScheduledCall(Struct, frozen=True, gc=False):
    """A call that is pending or, once `dead`, a dead letter.

    The pending calls from one sender to one target form a queue, of which only the head is sent.
    Messages are in the order of `due`, and reminders in that of `place`. The head is the first
    message or the first reminder, whichever has the earlier `place`. Ties go by the bytes of `id`.
    So a call that stands aside holds up no reminder, and no message ever passes another.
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
    """How many of the attempts ended in the handler's own exception or timeout."""
    error: str = ""
    dead: bool = False
    crashes: int = 0
    """How many of the attempts have had no outcome, since a process was lost in the meantime."""
    reminder: bool = False
    """Whether it was given a time or a beat. If not, it is a message."""
    delay: float | None = None
    """The `after` that it was given, as seconds or a time. None if that was not recorded.
    With `cron`, it is the time by the calendar that this tick stands for."""
    aside: bool = False
    """Whether it has failed for a reason of its own, which need not stop other calls."""
    cron: str | None = None
    zone: str | None = None

    @property
    def repeats(self) -> bool:
        return self.every is not None or self.cron is not None

    @property
    def place(self) -> float:
        return self.send_at if self.aside else self.due

    @property
    def destination(self) -> str:
        """The target's domain or, if that is the sender's, the target's kind."""
        domain, kind, _ = parse(self.target)
        return f"{domain}/{kind}" if domain == parse(self.sender).domain else domain


class Change(Struct, gc=False):
    """What one commit does for one actor. The parts apply in the order of the fields."""

    address: str
    revision: int | None = None
    """The revision that the state must have, with 0 for no state. None checks nothing."""
    forget: bool = False
    """Delete the state, logs and scheduled calls. Receipts with a reply become forgotten."""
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
    drops: tuple[tuple[str, int], ...] = ()
    """For each log and offset, delete the entries before it."""
    entries: tuple[Entry, ...] = ()
    """Each replaces an earlier one at its offset."""

    @property
    def size(self) -> int:
        """The bytes of the values that it writes."""
        if not (self.receipts or self.schedule or self.update or self.entries):
            return len(self.state.data) if self.state else 0
        size = 0
        for row in (self.state, *self.receipts, *self.schedule, self.update, *self.entries):
            if row is not None:
                size += size_of(row)
        return size


class Room(Struct, frozen=True):
    """How many more scheduled calls may be on their way."""

    total: int
    each: int
    """For a destination that is not in `destinations`."""
    destinations: dict[str, int] = {}
    taken: frozenset[tuple[str, str]] = frozenset()
    """Each (sender, target) that has a call on its way, and so has no room."""
    payload_bytes: int = MAX_BATCH_BYTES
    """One answer may end with the call that brings its payloads to this size."""
    partitions: frozenset[int] | None = None
    """Only senders in these count, for the next time too. None stands for all."""


class Backlog(Struct, frozen=True):
    """How many scheduled calls the actors of one kind have pending, and how many are dead."""

    pending: int
    dead: int


Row = Lease | State | Entry | Receipt | ScheduledCall
Table = Literal["leases", "states", "entries", "receipts", "pending", "dead"]
TABLES: tuple[Table, ...] = ("leases", "states", "entries", "receipts", "pending", "dead")


def size_of(row: Row | None) -> int:
    """The bytes of the row's value. Its other fields are small."""
    if isinstance(row, (State, Entry)):
        return len(row.data)
    if isinstance(row, Receipt):
        return len(row.reply)
    return len(row.payload) if isinstance(row, ScheduledCall) else 0


def first_calls(calls: Iterable[ScheduledCall], limit: int) -> list[ScheduledCall]:
    """Up to `limit` pending calls and then as many dead letters, each by `send_at` and `id`."""
    ordered = sorted(calls, key=lambda call: (call.send_at, call.id))
    pending, dead = ([call for call in ordered if call.dead == dead] for dead in (False, True))
    return pending[:limit] + dead[:limit]


def batch_length(sizes: Iterable[int]) -> int:
    """How many of the first things with these sizes to write at once. The first always goes."""
    count = total = 0
    for size in sizes:
        total += size
        if count and total > MAX_BATCH_BYTES:
            break
        count += 1
    return count
