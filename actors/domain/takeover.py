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

from unknot.storage.ownership import Ownership
from unknot.storage.rows import Lease
from unknot.transport.errors import StoreError
from unknot.transport.link import Link, Receiver, Transport
from unknot.transport.standby import HandoverLink, Standby, stand_by

_ASK_EVERY: Final = 0.1
_ASK_QUICKLY_EVERY: Final = 0.005
_QUICK_ASKS: Final = 20
_ANNOUNCE_AFTER: Final = 1.0


class Takeover:
    """Inside `async with`, a `Transport` for one domain whose `attach` waits for its name.

    `new_ownership` gives the domain's next hold on its store, or None if it has no store.
    `on_standing_by` is called once the holder knows of this process, or has had time to.
    """

    def __init__(
        self,
        transport: Transport,
        domain: str,
        new_ownership: Callable[[], Ownership | None],
        on_standing_by: Callable[[], None],
    ) -> None:
        self._transport = transport
        self._domain = domain
        self._new_ownership = new_ownership
        self._on_standing_by = on_standing_by
        self.ownership: Ownership | None = None

    async def __aenter__(self) -> Self:
        self._standby = await stand_by(self._transport, self._domain)
        return self

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._standby.close()

    def suspect_holder(self) -> None:
        self._standby.suspect_holder()

    async def attach(self, domain: str, receiver: Receiver) -> Link:
        """It awaits nothing once the link is open, since calls may then arrive at any moment."""
        announcing = asyncio.ensure_future(self._announce(self._standby))
        try:
            while (link := await self._try(self._standby, receiver)) is None:  # noqa: ASYNC110
                await asyncio.sleep(_ASK_EVERY)
        finally:
            announcing.cancel()
        return link

    async def _announce(self, standby: Standby) -> None:
        with anyio.move_on_after(_ANNOUNCE_AFTER):
            await standby.wait_for_holder()
        self._on_standing_by()

    async def _try(self, standby: Standby, receiver: Receiver) -> Link | None:
        ownership = self.ownership = self._new_ownership()
        if ownership is None:
            await standby.wait_for_vacancy()
            return await standby.take(receiver, force=False)
        link = None
        try:
            await ownership.acquire(standby=True, pace=_LeasePacer(standby, ownership).wait)
            link = await standby.take(receiver, force=True)
        finally:
            if link is None:
                with anyio.CancelScope(shield=True):
                    await ownership.release()
        return link


class _LeasePacer:
    """Says when a standby may next ask for the lease."""

    def __init__(self, standby: Standby, ownership: Ownership) -> None:
        self._standby = standby
        self._ownership = ownership
        self._store = ownership.store
        self._was_ever_leased = False
        self._quick_asks = _QUICK_ASKS
        self._pause = 0.0

    async def wait(self) -> None:
        pause, self._pause = self._pause, _ASK_EVERY
        while True:
            if await self._ride_out_outages():
                # The owner's lease may have lapsed in the same outage, so it gets time to renew.
                pause = self._ownership.seconds
            if await self._is_vacant_within(pause):
                # An owner gives up its name and its lease within moments of each other.
                self._quick_asks -= 1
                await asyncio.sleep(_ASK_QUICKLY_EVERY if self._quick_asks > 0 else _ASK_EVERY)
                return
            self._quick_asks = _QUICK_ASKS
            if self._standby.is_connected() and await self._holder_uses_the_store():
                return
            pause = _ASK_EVERY

    async def _ride_out_outages(self) -> bool:
        """Wait for the transport and the store. True if either was away."""
        was_away = False
        while not self._standby.is_connected() or self._store.away is not None:
            was_away = True
            await asyncio.sleep(_ASK_EVERY)
            with suppress(StoreError):
                await self._store.state(self._ownership.domain)
                if self._standby.is_connected():
                    break
        return was_away

    async def _is_vacant_within(self, seconds: float) -> bool:
        with anyio.move_on_after(seconds):
            await self._standby.wait_for_vacancy()
            return True
        return False

    async def _holder_uses_the_store(self) -> bool:
        """If it never has, as before an app's first durable release, a free lease means nothing."""
        if not self._was_ever_leased:
            domain = self._ownership.domain
            with suppress(StoreError):
                async with aclosing(self._store.scan(["leases"], domain)) as pages:
                    rows = [row async for page in pages for row in page]
                self._was_ever_leased = any(
                    isinstance(row, Lease) and row.domain == domain for row in rows
                )
        return self._was_ever_leased


class StepAside:
    """Lets the lease of an owner that has lost its transport lapse, once, if a standby waits.

    A standby that can still reach the other domains then takes it. If none does, the owner renews.
    """

    def __init__(self, link: Link, lease_seconds: float) -> None:
        self._link = link
        self._seconds = 2 * lease_seconds
        self._until = math.inf

    async def before_renewal(self) -> None:
        link, loop = self._link, asyncio.get_running_loop()
        while isinstance(link, HandoverLink) and not link.is_connected() and link.has_standby():
            self._until = min(self._until, loop.time() + self._seconds)
            if loop.time() >= self._until:
                return
            await asyncio.sleep(_ASK_EVERY)
        self._until = math.inf
