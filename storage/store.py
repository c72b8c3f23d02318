"""The one interface that every store implements. tests/storage/test_contract.py checks it.

A store is passive: it has no timers, and it neither batches nor renews. `Ownership` does those
for every kind of store. No method blocks the loop, and each may be called while others run.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Collection, Sequence
from datetime import datetime

from unknot.storage.rows import Backlog, Change, Lease, Receipt, Row, ScheduledCall, State, Table
from unknot.transport.errors import StoreError

SCHEMA_VERSION = 1


class StoreUnavailable(StoreError):
    """The store cannot be reached or used just now. Nothing was changed."""


class OutcomeUnknown(StoreError):
    """A write may or may not have been applied. Any later read shows which, for good."""


class LeaseLost(StoreError):
    """Another process has taken the domain. Nothing was changed."""


class Conflict(StoreError):
    """A state does not have the revision that a change expects. Nothing was changed."""


class Store(ABC):
    """Any method may raise `StoreUnavailable`, and any that writes may raise `OutcomeUnknown`.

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

    def now(self) -> float:
        """The clock by which calls fall due and receipts expire."""
        return time.time()

    def time_of(self, moment: datetime) -> float:
        """An aware `datetime` by that clock."""
        return moment.timestamp()

    @abstractmethod
    async def open(self, *, create: bool = True) -> None:
        """Connect, and make the schema if there is none and `create` allows it.

        What is not an unknot store, or has a later schema, is refused untouched.
        """

    @abstractmethod
    async def close(self) -> None:
        """Let running operations end, then disconnect. It is safe to call at any time."""

    @abstractmethod
    async def acquire(self, domain: str, holder: str, seconds: float) -> Lease:
        """Take the domain, with the next epoch, if its lease has expired by the store's clock.

        Return the lease as it then stands, whoever holds it. If `holder` has it already, as
        after a lost acknowledgement, it is extended and keeps its epoch.
        """

    @abstractmethod
    async def renew(self, lease: Lease, seconds: float) -> None:
        """Let the lease expire `seconds` from now; 0 gives it up. Raises `LeaseLost`.

        A lease that has expired can be renewed for as long as nobody has taken it.
        """

    @abstractmethod
    async def commit(self, lease: Lease, changes: Sequence[Change]) -> None:
        """Apply all of the changes, on disk, or none. Raises `LeaseLost` and `Conflict`.

        Only the epoch is checked, not the expiry, and no commit of an epoch lands after the next
        has been acquired. At most one of the changes for an address has a `revision`, and the
        others hold only `update` or `finish`, so their order does not matter.
        """

    @abstractmethod
    async def state(self, address: str) -> State | None: ...

    @abstractmethod
    async def receipt(self, address: str, key: str) -> Receipt | None:
        """The receipt, even if it has expired, until it is purged."""

    @abstractmethod
    async def call(self, call_id: str) -> ScheduledCall | None: ...

    @abstractmethod
    async def due(
        self, domain: str, now: float, limit: int, skip: Collection[tuple[str, str]] = ()
    ) -> tuple[list[ScheduledCall], float | None]:
        """The calls that head a queue of the domain and have `send_at <= now`, earliest first.

        The queues in `skip`, each a (sender, target), are left out. The second result is the
        least `send_at` after `now` among all heads. The cost must not grow with the calls that
        are not yet due, nor with those that wait behind a head.
        """

    @abstractmethod
    async def backlog(self, domain: str) -> dict[str, Backlog]:
        """The scheduled calls by the kind of their sender. It is asked every few seconds."""

    @abstractmethod
    async def purge(self, domain: str, now: float, limit: int) -> int:
        """Delete up to `limit` of the domain's receipts with `expires < now`, and count them."""

    @abstractmethod
    async def revive(self, call: ScheduledCall) -> bool:
        """Replace the dead letter with this id, if there is one. It needs no lease."""

    @abstractmethod
    def scan(self, tables: Sequence[Table], prefix: str = "") -> AsyncGenerator[list[Row]]:
        """Pages of rows from one snapshot, without holding up the owner.

        `prefix` is matched literally against the domain, address or sender, which also orders
        each table. A sender's calls are in the order of their ids.
        """

    @abstractmethod
    async def fill(self, pages: AsyncIterable[list[Row]]) -> None:
        """Add all of the rows, or none, to a store that must be empty."""
