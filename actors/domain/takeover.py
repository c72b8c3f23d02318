"""A standby's wait for its domain's name, from connecting until it has a link.

With a store, whoever gets the lease takes the name, and any holder must give way. Without one, the
transport decides. Either way this process serves nothing until the wait is over.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Final, Self

import anyio

from unknot.core.errors import StoreError
from unknot.policies.recovery.settings import DEFAULT_COORDINATOR
from unknot.storage.lease import NodeLease
from unknot.storage.rows import Lease
from unknot.transport.link import Link, Receiver, Transport
from unknot.transport.port import Port
from unknot.transport.standby import HandoverLink, Standby, stand_by

_ASK_EVERY: Final = 0.1
_ASK_QUICKLY_EVERY: Final = 0.005
_QUICK_ASKS: Final = 20
_ANNOUNCE_AFTER: Final = 1.0


class Takeover:
    """Inside `async with`, a `Transport` for one domain whose `attach` waits for its name.

    `new_lease` gives the domain's next hold on its store, or None if it has no store.
    `on_standing_by` is called once the holder knows of this process, or has had time to.
    """

    def __init__(
        self,
        transport: Transport,
        domain: str,
        new_lease: Callable[[], NodeLease | None],
        on_standing_by: Callable[[], None],
    ) -> None:
        self._transport = transport
        self._domain = domain
        self._new_lease = new_lease
        self._on_standing_by = on_standing_by
        self.lease: NodeLease | None = None

    async def __aenter__(self) -> Self:
        self._standby = await stand_by(self._transport, self._domain)
        if self._domain != DEFAULT_COORDINATOR:  # for which processes of any app stand by
            self._standby.follow_holder()
        return self

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._standby.close()

    def suspect_holder(self) -> None:
        self._standby.suspect_holder()

    async def attach(self, domain: str, receiver: Receiver) -> Link:
        """It awaits nothing once the link is open, since calls may then arrive at any moment."""
        announcing = asyncio.ensure_future(self._announce())
        try:
            while (link := await self._try(receiver)) is None:  # noqa: ASYNC110
                await asyncio.sleep(_ASK_EVERY)
        finally:
            announcing.cancel()
        return link

    async def _announce(self) -> None:
        with anyio.move_on_after(_ANNOUNCE_AFTER):
            await self._standby.wait_for_holder()
        self._on_standing_by()

    async def _try(self, receiver: Receiver) -> Link | None:
        standby = self._standby
        lease = self.lease = self._new_lease()
        if lease is None:
            await standby.wait_for_vacancy()
            return await standby.take(receiver, force=False)
        link = None
        try:
            await lease.acquire(standby=True, pace=_LeasePacer(standby, lease).wait)
            link = await standby.take(receiver, force=True)
        finally:
            if link is None:
                with anyio.CancelScope(shield=True):
                    await lease.release()
        return link


class _LeasePacer:
    """Says when a standby may next ask for the lease.

    A lease also expires while the store is down or stalled. So as long as the holder is heard, the
    standby only reads the lease, and asks once it has watched it go unrenewed for its whole length.
    """

    def __init__(self, standby: Standby, lease: NodeLease) -> None:
        self._standby = standby
        self._store, self._domain = lease.store, lease.domain
        self._seconds = lease.seconds
        self._loop = asyncio.get_running_loop()
        self._quick_asks = _QUICK_ASKS
        self._pause = 0.0
        self._seen: Lease | None = None
        self._seen_at = self._lapses_at = math.inf

    async def wait(self) -> None:
        if self._store.away is not None:
            await self._ride_out_outage()
            await asyncio.sleep(self._seconds)  # the owner's time to renew
        while True:
            pause, self._pause = self._pause, _ASK_EVERY
            if await self._is_vacant_within(pause):
                # An owner gives up its name and its lease within moments of each other.
                self._quick_asks -= 1
                await asyncio.sleep(_ASK_QUICKLY_EVERY if self._quick_asks > 0 else _ASK_EVERY)
                return
            self._quick_asks = _QUICK_ASKS
            if self._standby.is_connected() and await self._has_lapsed():
                return

    async def _is_vacant_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            await self._standby.wait_for_vacancy()
            return True
        return False

    async def _has_lapsed(self) -> bool:
        """False if there is no lease, as when the holder is a release of the app with no store."""
        before, lease = self._seen, await self._read_lease()
        now = self._loop.time()
        if lease is None:
            self._lapses_at = math.inf
        elif before is not None and lease.expires < before.expires:  # it was given up
            self._lapses_at = now
        elif lease != before or now - self._seen_at > self._seconds / 3:
            self._lapses_at = now + self._seconds
        self._seen, self._seen_at = lease, now
        return now >= self._lapses_at

    async def _read_lease(self) -> Lease | None:
        try:
            with anyio.move_on_after(self._seconds):
                async with aclosing(self._store.scan(["leases"], self._domain)) as pages:
                    leases = [row async for page in pages for row in page if isinstance(row, Lease)]
                return next((each for each in leases if each.domain == self._domain), None)
        except StoreError:
            await self._ride_out_outage()
        return None

    async def _ride_out_outage(self) -> None:
        """Unlike a scan, this read makes the store log that it is away, and that it is back."""
        while True:
            with suppress(StoreError):
                await self._store.state(self._domain)
                return
            await asyncio.sleep(_ASK_EVERY)


class StepAside:
    """Lets the lease of an owner that has lost its transport lapse, once, if a standby waits.

    A standby that can still reach the other domains then takes it. If none does, the owner renews.
    """

    def __init__(self, port: Port, lease_seconds: float) -> None:
        self._port = port
        self._seconds = 2 * lease_seconds
        self._until = math.inf

    async def before_renewal(self) -> None:
        link, loop = self._port.link, asyncio.get_running_loop()
        while isinstance(link, HandoverLink) and not link.is_connected() and link.has_standby():
            self._until = min(self._until, loop.time() + self._seconds)
            if loop.time() >= self._until:
                return
            await asyncio.sleep(_ASK_EVERY)
        self._until = math.inf
