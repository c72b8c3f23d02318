"""A reliable link over NATS. It owns this process's claim to the domain's name.

A process sends its claim to its own name, where only a rival hears it. Of two claims the better
is answered with itself, and the worse gives way, so exactly one is left.
"""

import asyncio
import contextvars
import secrets
import time
from typing import Annotated

from msgspec import Meta, Struct, msgpack

from unknot.transport.errors import DomainUnreachable
from unknot.transport.link import Receiver
from unknot.transport.nats.wire import NatsWire, Settings
from unknot.transport.port import UNDECODABLE
from unknot.transport.reliable.link import ReliableLink
from unknot.transport.reliable.wire import Lane

_ASKS = 10
_BEATS_BETWEEN_CLAIMS = 2.5
"""Also how long a rival has to answer."""


class Claim(Struct, array_like=True, order=True):
    """The lesser wins. Clocks that disagree change which that is, but both sides still agree."""

    pending: bool
    wall_time: int
    incarnation: Annotated[str, Meta(max_length=64)]


class NatsLink(ReliableLink):
    wire: NatsWire

    def __init__(self, settings: Settings, domain: str, receiver: Receiver) -> None:
        wire = NatsWire(settings, domain)
        super().__init__(wire, secrets.token_hex(8), receiver, settings.heartbeat)
        wire.owner = self
        self._domain = domain
        self._claim = Claim(True, time.time_ns(), self.incarnation)
        self._claim_gap = _BEATS_BETWEEN_CLAIMS * self.heartbeat.interval
        self._next_claim: asyncio.TimerHandle | None = None
        self._alone = False
        self._refusal: Exception | None = None
        self._answered = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await self.wire.open()
            await self._ask_for_name()
        except BaseException:
            await self.close()
            raise
        self.round_trip = self.wire.round_trip
        self._claim.pending = False
        self._keep_claiming()

    async def close(self) -> None:
        if self._next_claim is not None:
            self._next_claim.cancel()
        if self._closing is not None:
            await self._closing
        else:
            await super().close()

    def explain_silence(self, *, ever_answered: bool) -> str:
        if self.wire.outage is not None:
            return f"domain {self._domain} cannot reach NATS at {self.wire.outage}"
        return super().explain_silence(ever_answered=ever_answered)

    def on_packet(self, sender: str, lane: Lane, data: bytes) -> None:
        if not self._claim.pending:
            super().on_packet(sender, lane, data)

    def on_own_name(self, data: bytes) -> None:
        if self._closed or self._refusal is not None:
            return
        try:
            rival = msgpack.decode(data, type=Claim)
        except UNDECODABLE:
            self._refuse(self._domain, "a packet under this domain's own name is not a claim to it")
            return
        if rival.incarnation == self.incarnation:  # sent before a reconnection
            return
        if self._claim < rival:
            self._send_claim()
        elif self._claim.pending:
            self._give_up(
                ValueError(
                    f"a domain named {self._domain!r} is already running: choose another name"
                )
            )
        else:
            self._give_way()

    def on_alone(self) -> None:
        self._alone = True
        self._answered.set()

    def on_stranger(self, sender: str) -> None:
        self._refuse(ascii(sender[:64]), "the sender in the subject cannot name a domain")

    def on_forbidden(self, peer: str, subject: str) -> None:
        reason = f"the NATS server's permissions forbid publishing to {subject}"
        if self._claim.pending:
            self._give_up(DomainUnreachable(f"domain {self._domain} cannot start: {reason}"))
            return
        self._refuse(self._domain, reason)
        # nats-py reports in lower case. If that fits two peers, silence will tell which.
        matching = [name for name in self._sessions if name.lower() == peer]
        if len(matching) == 1:
            self.lose(matching[0], reason)

    def on_reconnected(self) -> None:
        self._send_claim()

    async def _ask_for_name(self) -> None:
        """With no other subscriber, the server says so at once. Otherwise a rival has a moment."""
        for _ in range(_ASKS):
            self._send_claim()
            timer = self.call_later(
                self._claim_gap / _ASKS + self.wire.round_trip, self._answered.set
            )
            try:
                await self._answered.wait()
            finally:
                timer.cancel()
            self._answered.clear()
            if self._refusal is not None:
                raise self._refusal
            if self._alone:
                return

    def _keep_claiming(self) -> None:
        """Rivals can meet with no reconnection, when a split cluster heals."""
        self._send_claim()
        self._next_claim = self.call_later(self._claim_gap, self._keep_claiming)

    def _send_claim(self) -> None:
        self.wire.send_to_own_name(msgpack.encode(self._claim), report_alone=self._claim.pending)

    def _give_up(self, error: Exception) -> None:
        self._refusal = error
        self._answered.set()

    def _give_way(self) -> None:
        reason = f"another process was already running a domain named {self._domain!r}"
        peers = {peer: session.in_touch for peer, session in self._sessions.items()}
        self.sever(tell_peers=True, reason=reason)
        if self._next_claim is not None:
            self._next_claim.cancel()
        self._closing = asyncio.create_task(self.wire.close(), context=contextvars.Context())
        for peer, reached in peers.items():
            self.receiver.on_peer_lost(peer, reason, reached=reached)
        self.receiver.on_displaced(f"{reason}, so this one has stopped: choose another name")

    def _refuse(self, sender: str, reason: str) -> None:
        if not (self._claim.pending or self._closed):
            self.receiver.on_refused(sender, reason)
