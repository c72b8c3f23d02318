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

from msgspec.structs import replace

from unknot.core.errors import StoreError
from unknot.core.log import log
from unknot.storage.clock import DomainClock
from unknot.storage.rows import Lease
from unknot.storage.store import LEASE_SECONDS, LeaseLost, OutcomeUnknown, Store, StoreUnavailable

_ASK_EVERY = 0.1


class NodeLease:
    """`await acquire()`, run `keep_renewing()` in a task, and `await release()` at the end."""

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

    async def acquire(
        self, *, standby: bool = False, pace: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Take the domain, waiting for the lease of a dead owner to expire.

        An owner that is seen to renew is alive: that raises `StoreError`, unless `standby` is
        set. A standby waits for as long as it takes, also through an outage of the store.
        `pace` is awaited before each try, in place of a fixed pause.
        """
        holder = f"process {os.getpid()} on {socket.gethostname()} ({self.token})"
        seen, lapses_at = None, math.inf
        while True:
            if pace is not None:
                await pace()
            asked_at = self._loop.time()
            lapsed = seen.expires if seen is not None and asked_at > lapses_at else 0.0
            try:
                lease = await self.store.acquire(self.domain, holder, self.seconds, lapsed)
            except (StoreUnavailable, OutcomeUnknown):
                if not standby:
                    raise
            else:
                if lease.holder == holder:
                    self.row, self.clock = lease, DomainClock(self.store, lease.clock)
                    self._trusted_until = asked_at + self.seconds
                    return
                if not standby and (seen not in (None, lease) or math.isinf(lease.expires)):
                    raise StoreError(
                        f"domain {self.domain} is owned by {lease.holder} in {self.store.name}: "
                        "stop that process first, or wait for it with standby=True"
                    )
                if lease != seen:  # timed here too, since the store's clock may have been set back
                    seen, lapses_at = lease, self._loop.time() + max(self.seconds, LEASE_SECONDS)
            if pace is None:
                await asyncio.sleep(_ASK_EVERY)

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

    def _end(self, reason: LeaseLost) -> None:
        self.lost, self._trusted_until = reason, -math.inf
        for callback in self._at_end:
            callback(reason)

    async def _extend(self, seconds: float) -> None:
        await self.store.renew(replace(self.row, clock=self.clock.now() + seconds), seconds)
