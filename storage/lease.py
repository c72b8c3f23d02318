"""A node's one lease in the store, which alone says that the node owns what it serves.

The lease is trusted only until its length has passed since the last successful renewal was *sent*,
which is before the store lets another process have it. Once lost or released, it is never used
again: a new `NodeLease` takes a new epoch.
"""

import asyncio
import contextlib
import math
import os
import secrets
import socket
from collections.abc import Awaitable, Callable

import anyio
from msgspec.structs import replace

from unknot.core.errors import StoreError
from unknot.core.log import log
from unknot.storage.clock import DomainClock
from unknot.storage.rows import Lease
from unknot.storage.store import LEASE_SECONDS, LeaseLost, OutcomeUnknown, Store, StoreUnavailable

ASK_EVERY = 0.1


class NodeLease:
    """One node's lease.

    `await acquire()`, run `keep_renewing()` in a task, and `await release()` at the end.
    """

    def __init__(
        self,
        store: Store,
        domain: str,
        *,
        seconds: float = LEASE_SECONDS,
        on_lost: Callable[[LeaseLost], None] | None = None,
        before_renewal: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.store = store
        self.domain = domain
        self.token = secrets.token_hex(8)
        """Tells this holder from every other, in any store."""
        self._holder = f"process {os.getpid()} on {socket.gethostname()} ({self.token})"
        self.row = Lease(domain, 0, "", 0.0)
        """As the store gave it. Its epoch is 0 until then."""
        self.clock = DomainClock(store)
        self.lost: LeaseLost | None = None
        self.seconds = seconds
        self._before_renewal = before_renewal
        """It may hold a renewal up, so that the lease lapses."""
        self._on_lost = on_lost
        self._at_end: list[Callable[[LeaseLost], None]] = []
        self._loop = asyncio.get_running_loop()
        self._trusted_until = -math.inf
        self._renewing = asyncio.Lock()

    async def acquire(self) -> None:
        """Take the lease, waiting for a dead owner's to expire. A live owner is a `StoreError`."""
        seen, lapses_at = await self._ask(), self._loop.time() + self._longest()
        while seen != self.row:
            await asyncio.sleep(ASK_EVERY)
            row = await self._ask(seen.expires if self._loop.time() > lapses_at else 0.0)
            if row not in (seen, self.row) or (row != self.row and math.isinf(row.expires)):
                raise StoreError(
                    f"domain {self.domain} is owned by {row.holder} in {self.store.name}: "
                    "stop that process first, or wait for it with standby=True"
                )
            seen = row

    async def stand_by(
        self,
        pause: Callable[[], Awaitable[None]],
        is_fit: Callable[[Lease], bool],
        *,
        patient: bool = False,
    ) -> None:
        """Take the lease once its holder gives it up or lets it lapse, however long that takes.

        A lease also expires while the store is down or stalled. So this only reads it, and after
        a break in the readings the holder has a whole lease in which to renew. A reading for which
        `is_fit` is false counts as a break, and so does the start if `patient`.
        """
        seen, now = None, self._loop.time()
        read_at = changed_at = now
        broken_at = now if patient else -math.inf
        while True:
            row, now = await self._read(), self._loop.time()
            if row is not None and not is_fit(row):
                row = None
            if row is None or now - read_at > self.seconds / 3:
                broken_at = now
            if row != seen:
                seen, changed_at = row, now
            read_at = now
            # It is timed here too, since the store's clock may have been set back.
            has_lapsed = now > changed_at + self._longest()
            may_ask = now > broken_at + self.seconds
            if row is not None and (
                not row.expires or (may_ask and (has_lapsed or row.expires <= self.store.now()))
            ):
                with contextlib.suppress(StoreUnavailable, OutcomeUnknown):
                    if await self._ask(row.expires if has_lapsed else 0.0) == self.row:
                        return
            await pause()

    async def keep_renewing(self) -> None:
        """The first renewal comes at once, so that the lease holds this owner's time."""
        failing = False
        while self.lost is None and math.isfinite(self.seconds):
            try:
                await self.renew()
            except StoreError as error:
                if not failing and self.lost is None:
                    log.warning("domain %s cannot renew its lease: %s", self.domain, error)
                failing = True
            else:
                failing = False
            await asyncio.sleep(self.seconds / 3)

    async def release(self) -> None:
        """Free the name for a successor at once."""
        if self.row.epoch:
            self.let_go()
            # If this fails, the lease expires by itself.
            with contextlib.suppress(StoreError):
                async with self._renewing:
                    await self._extend(0.0)

    def is_certain(self) -> bool:
        """True if no other process can have the domain now. If not, `confirm` finds out."""
        return self._loop.time() < self._trusted_until

    async def confirm(self) -> None:
        """Return only if the domain was still ours at some moment of this call."""
        if not self.is_certain():
            await self.renew(unless_certain=True)

    async def renew(self, *, unless_certain: bool = False) -> None:
        if self._before_renewal is not None:
            await self._before_renewal()
        async with self._renewing:
            if self.lost is None and not (unless_certain and self.is_certain()):
                asked_at = self._loop.time()
                try:
                    await self._extend(self.seconds)
                except LeaseLost as error:
                    self.lose(error)
                if self.lost is None:
                    self._trusted_until = asked_at + self.seconds
            if self.lost is not None:
                raise LeaseLost(str(self.lost))

    def at_end(self, callback: Callable[[LeaseLost], None]) -> None:
        """Call it once, when the lease is lost or let go."""
        self._at_end.append(callback)

    def lose(self, error: LeaseLost) -> None:
        """The store has said that another node has taken over."""
        if self.lost is None:
            self._end(error)
            if self._on_lost is not None:
                self._on_lost(error)

    def let_go(self) -> None:
        """Stop using the lease, without telling the store."""
        if self.lost is None:
            self._end(LeaseLost(f"this process has let go of domain {self.domain}"))

    def _longest(self) -> float:
        """How long another node's lease may be."""
        return max(self.seconds, LEASE_SECONDS)

    async def _ask(self, lapsed: float = 0.0) -> Lease:
        """Returns the lease as it then stands. It is `self.row` if the store has granted it."""
        asked_at = self._loop.time()
        row = await self.store.acquire(self.domain, self._holder, self.seconds, lapsed)
        if row.shares:
            row, nodes = _as_one(await self.store.leases(self.domain), self.row)
            if row.shares and row.expires in (0, lapsed):  # no node of the spread domain is left
                free = replace(row, epoch=row.epoch + 1, expires=0.0, shares=b"")
                if await self.store.reshare(free, nodes):
                    return await self._ask()
        if row.holder == self._holder:
            self.row, self.clock = row, DomainClock(self.store, row.clock)
            self._trusted_until = asked_at + self.seconds
        return row

    async def _read(self) -> Lease | None:
        """None if the store is not working."""
        store, domain = self.store, self.domain
        with contextlib.suppress(StoreError), anyio.move_on_after(self.seconds):
            if store.away is None:
                return _as_one(await store.leases(domain), self.row)[0]
        with contextlib.suppress(StoreError):
            await store.state(domain)  # it waits, and so sees the outage end
        return None

    def _end(self, reason: LeaseLost) -> None:
        self.lost, self._trusted_until = reason, -math.inf
        for callback in self._at_end:
            callback(reason)

    async def _extend(self, seconds: float) -> None:
        await self.store.renew(replace(self.row, clock=self.clock.now() + seconds), seconds)


def _as_one(rows: list[Lease], missing: Lease) -> tuple[Lease, list[Lease]]:
    """The domain's row and its nodes'. A spread domain is held until its last node's expiry."""
    row = next((each for each in rows if each.domain == missing.domain), missing)
    nodes = [each for each in rows if each is not row]
    if row.shares:
        expires = max((each.expires for each in nodes), default=0.0)
        row = replace(row, expires=expires, clock=max(each.clock for each in rows))
    return row, nodes
