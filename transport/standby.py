"""What a transport adds so that a standby process can take over a domain's name.

All of it is optional. With a transport that has none of it, a standby tries the name until it is
free, and a domain that leaves hands nothing back.
"""

import asyncio
from typing import Protocol, runtime_checkable

from unknot.transport.link import Link, Receiver, Transport

_POLL_SECONDS = 0.05


class Standby(Protocol):
    """One process's wait for a name. It delivers nothing to the domain."""

    def is_connected(self) -> bool:
        """Whether it could serve other domains if it had the name now."""

    def follow_holder(self) -> None:
        """Keep the callers of the holder's other domains waiting too: this app will start them."""

    def suspect_holder(self) -> None:
        """The holder's process is known to have gone, so one unanswered heartbeat is enough."""

    async def wait_for_holder(self) -> None:
        """Return once the name's holder has answered, and so knows of this standby."""

    async def wait_for_vacancy(self) -> None:
        """Return when the holder has given the name up, or has been silent for too long."""

    async def take(self, receiver: Receiver, *, force: bool) -> Link | None:
        """Attach the domain. None if another process won the name, so that the wait goes on.

        With `force`, something else has chosen this process, and any holder must give way.
        """

    async def close(self) -> None:
        """Stop standing by. A link that `take` has returned stays open."""


@runtime_checkable
class StandbyTransport(Protocol):
    @property
    def dead_after(self) -> float: ...

    async def stand_by(self, domain: str) -> Standby: ...


@runtime_checkable
class HandoverLink(Protocol):
    def is_connected(self) -> bool: ...

    def has_standby(self) -> bool:
        """Whether a process is waiting for this domain's name."""

    def leave(self, *, to_standby: bool) -> None:
        """Tell each peer, after all that was sent, that its unanswered calls never started.

        The link then delivers no more work, and `close` must follow.
        """

    def abandon(self, reason: str) -> None:
        """Send nothing more, not even a goodbye: the name is another process's by now."""


async def stand_by(transport: Transport, domain: str) -> Standby:
    if isinstance(transport, StandbyTransport):
        return await transport.stand_by(domain)
    return _PollingStandby(transport, domain)


class _PollingStandby:
    def __init__(self, transport: Transport, domain: str) -> None:
        self._transport = transport
        self._domain = domain
        self._refused = asyncio.Event()

    def is_connected(self) -> bool:
        return True

    def follow_holder(self) -> None:
        pass

    def suspect_holder(self) -> None:
        pass

    async def wait_for_holder(self) -> None:
        await self._refused.wait()

    async def wait_for_vacancy(self) -> None:
        if self._refused.is_set():
            await asyncio.sleep(_POLL_SECONDS)

    async def take(self, receiver: Receiver, *, force: bool) -> Link | None:
        try:
            return await self._transport.attach(self._domain, receiver)
        except ValueError:
            self._refused.set()
            return None

    async def close(self) -> None:
        pass
