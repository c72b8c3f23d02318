"""What a transport must do: carry frames between named nodes, on two lanes."""

from collections.abc import Hashable
from typing import Protocol, runtime_checkable

from unknot.transport.workload import Reply, Request

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
"""The most that the values in one message may come to."""
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + 64 * 1024
MAX_CONTROL_BACKLOG = 16_384


class Receiver(Protocol):
    """A domain, as its link sees it. No method blocks or raises."""

    def on_work(self, sender: str, frame: bytes) -> None: ...

    def on_handed_over(self, sender: str, time: int, message: Request | Reply) -> None:
        """A message that needed no frame, with its sender's Lamport time."""

    def on_control(self, sender: str, frame: bytes) -> None: ...

    def on_peer_lost(self, peer: str, reason: str, *, reached: bool) -> None:
        """Nothing sent to `peer` so far will be answered. If not `reached`, none of it arrived."""

    def on_peer_replaced(self, peer: str, reason: str, *, reached: bool) -> None:
        """As `on_peer_lost`, but a standby takes its place: what is sent from now on goes there."""

    def on_refused(self, sender: str, reason: str) -> None:
        """The link dropped something that it could not accept."""

    def on_repeat(self, sender: str) -> None:
        """The link dropped a packet that it had seen, or one from an earlier session."""

    def on_asked(self, sender: str, version: int) -> None:
        """`sender` wants to know the domain's shares, unless they still have this version."""

    def on_displaced(self, reason: str) -> None:
        """Another process turned out to hold this domain's name, so the link has closed."""

    def is_engaged(self, peer: str) -> bool:
        """Whether a call to or from `peer` is open, so that its death must be noticed."""


class Link(Protocol):
    """One domain's attachment to a transport. Sending never blocks and never calls back."""

    incarnation: str
    """Differs each time that a domain of this name is attached."""
    round_trip: float
    """The longest round trip that the link is known to take; 0 if unknown."""

    def send_work(self, peer: str, frame: bytes) -> None:
        """Deliver once and in order, or report the peer lost.

        Raises an `UnknotError` if the frame cannot be taken at all.
        """

    def send_control(self, peer: str, frame: bytes, topic: Hashable) -> None:
        """Try to deliver, never behind workload. A frame replaces an unsent one of its topic."""

    def ask(self, domain: str, version: int) -> None:
        """Try to reach `on_asked` in each of the domain's nodes. So does work sent to its name."""

    def lose(self, peer: str, reason: str) -> None:
        """Nothing more will come from the peer, so report it lost now."""

    async def close(self) -> None: ...


@runtime_checkable
class Transport(Protocol):
    async def attach(self, domain: str, receiver: Receiver) -> Link:
        """Raises `ValueError` if a live domain has this name."""
