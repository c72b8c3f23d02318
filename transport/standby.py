"""What a transport adds so that a domain can move from one process to another.

None of it decides who owns a name: the store does, and the transport is told. All of it is
optional. Without it a standby only watches the store, and a domain that leaves hands nothing back.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from unknot.transport.link import Link, Receiver, Transport


class Fellows(Protocol):
    """What a spread domain's store says of its nodes. Any other that uses the name has another."""

    def members(self) -> Collection[str]:
        """The nodes that share the domain, or none if this one cannot be sure that it does."""

    async def leased(self) -> Collection[str]:
        """The names that have a live lease, read now. Raises `StoreError`."""


class Title(NamedTuple):
    """A node's lease, as far as its link needs it. A node with no store has the defaults."""

    epoch: int = 0
    holder: str = "a process with no store"
    took_over: bool = False
    """It stood by, so it does not ask for the name, and expects its predecessor's calls."""
    fellows: Fellows | None = None
    """Given to a node of a spread domain."""


class Standby(Protocol):
    """A process's presence beside a name's holder. It delivers nothing to the domain.

    It tells the holder that a successor is waiting, and the callers that they should wait.
    """

    holder: str | None
    """The `Title.holder` of the process that answers to the name. None if none does."""
    beside: Sequence[str]
    """The other domains of that process."""

    def is_connected(self) -> bool:
        """Whether it could serve other domains if it had the name now."""

    async def listen(self, seconds: float) -> None:
        """Wait this long, or less if the holder has just left."""

    async def close(self) -> None: ...


@runtime_checkable
class StandbyTransport(Protocol):
    @property
    def dead_after(self) -> float: ...

    async def attach(self, domain: str, receiver: Receiver, title: Title = ...) -> Link: ...

    async def stand_by(self, domain: str) -> Standby:
        """It returns once the holder knows of this process, or has had time to."""


@runtime_checkable
class HandoverLink(Protocol):
    def has_standby(self) -> bool:
        """Whether a process is waiting for this domain's name."""

    def is_connected(self) -> bool:
        """Whether it has a way to other processes, as far as it can tell."""

    def has_heard_nodes(self) -> bool:
        """False if it can tell that no other node of its domain has ever reached it."""

    async def step_aside(self, seconds: float) -> None:
        """Wait out the first `seconds` of an outage of the link, if a standby was waiting."""

    def leave(self, *, to_standby: bool) -> None:
        """Tell each peer, after all that was sent, that its unanswered calls never started.

        The link then delivers no more work, and `close` must follow.
        """

    def abandon(self, reason: str) -> None:
        """Send nothing more, not even a goodbye: the name is another process's by now."""


async def stand_by(transport: Transport, domain: str) -> Standby:
    if isinstance(transport, StandbyTransport):
        return await transport.stand_by(domain)
    return _Unheard()


class _Unheard:
    holder: str | None = None
    beside: Sequence[str] = ()

    def is_connected(self) -> bool:
        return True

    async def listen(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        pass
