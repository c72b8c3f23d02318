"""The one interface that every store implements. tests/storage/test_contract.py checks it.

A store is passive: it has no timers, and it neither batches nor renews. `NodeLease` and `Writer`
do those for every store. No method blocks the loop, and each may be called while others run.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable, Sequence
from datetime import datetime

from unknot.core.errors import StoreError
from unknot.storage.rows import (
    Backlog,
    Change,
    Entry,
    Lease,
    Receipt,
    Room,
    Row,
    ScheduledCall,
    State,
    Table,
)

SCHEMA_VERSION = 2
LEASE_SECONDS = 3.0


class StoreUnavailable(StoreError):
    """The store cannot be reached or used just now. Nothing was changed."""


class OutcomeUnknown(StoreError):
    """A write may or may not have been applied. Any later read shows which, for good."""


class LeaseLost(StoreError):
    """Another process has taken the domain. Nothing was changed."""


class Conflict(StoreError):
    """A state does not have the revision that a change expects. Nothing was changed."""


class Store(ABC):
    """Where states, logs, receipts, scheduled calls and leases are kept.

    Any method may raise `StoreUnavailable`, and any that writes may raise `OutcomeUnknown`.
    Every other failure is a plain `StoreError` that names its cause and has changed nothing.
    """

    name: str
    """How messages refer to the store. It holds no password."""
    away: str | None = None
    """Why the store is not working, from a failure until the next success."""
    is_shared = True
    """Whether other processes may use it. If not, no lease is renewed and nothing polls."""
    needs_the_gil = False
    """Whether it commits on a Python thread, which cannot run while the event loop is busy."""
    calendar_start = 0.0
    """The time by the calendar, in seconds since 1970, at which `now` is 0."""

    def now(self) -> float:
        """The wall clock, which may be set to any time at any moment."""
        return time.time()

    def elapsed(self) -> float:
        """A clock that runs at the same pace, and is never set."""
        return time.monotonic()

    def time_of(self, moment: datetime) -> float:
        """An aware `datetime` by the wall clock."""
        return moment.timestamp()

    @abstractmethod
    async def open(self, *, create: bool = True) -> None:
        """Connect, and make the schema if there is none and `create` allows it.

        With `create`, an earlier schema is upgraded too. Without, its rows can be read as they are.
        What is not an unknot store, or has a later schema, is refused untouched.
        """

    @abstractmethod
    async def close(self) -> None:
        """Let running operations end, then disconnect. It is safe to call at any time."""

    @abstractmethod
    async def acquire(self, domain: str, holder: str, seconds: float, lapsed: float = 0) -> Lease:
        """Take the domain, with the next epoch, if its lease has expired by the store's clock.

        Return the lease as it then stands, whoever holds it. If `holder` has it already, as
        after a lost acknowledgement, it is extended and keeps its epoch. A lease whose `expires`
        is still `lapsed` counts as expired: the asker has timed it by a clock of its own.
        """

    @abstractmethod
    async def renew(self, lease: Lease, seconds: float) -> None:
        """Let the lease expire `seconds` from now; 0 gives it up. Raises `LeaseLost`.

        Its `clock` is stored too. A lease that has expired can be renewed until somebody takes it.
        """

    @abstractmethod
    async def leases(self, domain: str) -> list[Lease]:
        """The domain's own row and those of its nodes, as of one moment. It waits out no outage."""

    @abstractmethod
    async def reshare(self, row: Lease, revoked: Sequence[Lease]) -> bool:
        """Write the domain's row and delete these nodes' leases, or change nothing and say so.

        The stored row must have the epoch before `row`'s, and each lease the `expires` that it has
        here. No commit under a revoked lease lands afterwards.
        """

    @abstractmethod
    async def commit(self, lease: Lease, changes: Sequence[Change]) -> None:
        """Apply all of the changes, on disk, or none. Raises `LeaseLost` and `Conflict`.

        Only the epoch is checked, not the expiry, and no commit of an epoch lands after the next
        has been acquired. At most one of the changes for an address has a `revision`.
        """

    @abstractmethod
    async def state(self, address: str) -> State | None: ...

    @abstractmethod
    async def entries(self, address: str, log: str, start: int, stop: int) -> list[Entry]:
        """A page of the entries whose offsets are from `start` to before `stop`, in order.

        It has at most `PAGE_ROWS`, and ends with the entry that brings it to `PAGE_BYTES`.
        """

    @abstractmethod
    async def addresses(self, start: str, before: str, limit: int) -> list[str]:
        """The first addresses from `start` to `before`, by code point, with something stored.

        That is a state, a scheduled call, or a kept reply of more than one byte. `None`, which an
        erasing call may have replied, takes one.
        """

    @abstractmethod
    async def runs(self, address: str) -> list[ScheduledCall]:
        """The actor's calls to `RUNS`, pending or dead, in the order of their ids."""

    @abstractmethod
    async def resume_runs(self, node: str, partitions: frozenset[int] | None = None) -> None:
        """Make due the runs that an earlier owner of these partitions held in memory, or paused."""

    @abstractmethod
    async def receipt(self, address: str, key: str) -> Receipt | None:
        """The receipt, even if it has expired, until it is purged."""

    @abstractmethod
    async def call(self, call_id: str) -> ScheduledCall | None: ...

    @abstractmethod
    async def named_call(self, sender: str, name: str) -> ScheduledCall | None: ...

    @abstractmethod
    async def calls_of(self, sender: str, limit: int) -> list[ScheduledCall]:
        """The actor's `first_calls`, without its runs, as of one moment.

        Their payloads are left empty, so the answer is small. `call` gives a whole one.
        """

    @abstractmethod
    async def due(
        self, domain: str, now: float, room: Room
    ) -> tuple[list[ScheduledCall], float | None]:
        """The calls that head a queue of the domain and have `send_at <= now`, earliest first.

        They fit in `room`. The second result is the least `send_at` after `now` among all heads.
        The cost must not grow with the calls that are not yet due, that wait behind a head, or
        whose destination has no room.
        """

    @abstractmethod
    async def backlog(self, domain: str) -> dict[str, Backlog]:
        """The scheduled calls by the kind of their sender. It is asked at least once a second."""

    @abstractmethod
    async def dead_letters(self, domain: str, limit: int) -> list[ScheduledCall]:
        """The domain's paused runs and then its dead letters, each by sender and id, up to `limit`.

        Their payloads are left empty. Of a sender that does not fit whole, any may be given.
        """

    @abstractmethod
    async def purge(self, domain: str, now: float, limit: int) -> int:
        """Delete up to `limit` of the domain's receipts with `expires < now`, and count them."""

    @abstractmethod
    async def revive(self, call: ScheduledCall) -> bool:
        """Replace the dead letter with this id, if there is one. It needs no lease."""

    @abstractmethod
    async def discard(self, call: ScheduledCall) -> bool:
        """Delete the dead letter with this id, if there is one. It needs no lease."""

    @abstractmethod
    def scan(self, tables: Sequence[Table], prefix: str = "") -> AsyncGenerator[list[Row]]:
        """Pages of rows from one snapshot, without holding up the owner.

        `prefix` is matched literally against the domain, address or sender, which also orders
        each table. A sender's calls are in the order of their ids.
        """

    @abstractmethod
    async def fill(self, pages: AsyncIterable[list[Row]]) -> None:
        """Add all of the rows, or none, to a store that must be empty."""


def may_reshare(row: Lease, revoked: Sequence[Lease], stored: Iterable[Lease]) -> bool:
    """The condition of `Store.reshare`."""
    by_name = {each.domain: each for each in stored}
    epoch = by_name[row.domain].epoch if row.domain in by_name else 0
    return epoch == row.epoch - 1 and all(
        by_name.get(each.domain, each).expires == each.expires for each in revoked
    )


def known_version(name: str, version: int) -> int:
    """The version of a store's schema. It refuses one that is later than ours."""
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"{name} was written by a later release of unknot (its schema is version {version}, "
            f"and this release knows {SCHEMA_VERSION}): upgrade unknot"
        )
    return version


async def wait_until_unused(name: str, expiries: Callable[[], Awaitable[list[float]]]) -> None:
    """Return when a store's schema may be upgraded, which would break a process that is using it.

    `expiries` gives the times of the leases that have not expired.
    """
    if before := await expiries():
        await asyncio.sleep(LEASE_SECONDS)
        if set(await expiries()) - set(before):
            raise StoreError(
                f"{name} must be upgraded, but a process with an earlier release of unknot is "
                "using it: stop that process first"
            )
