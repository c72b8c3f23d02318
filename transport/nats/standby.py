"""A `Standby` over NATS. It owns what this process has heard of a name's holder.

It listens on the control lane only, so the domain's workload never reaches it. Silence is counted
in heartbeats that it sent while connected: its own stall or outage says nothing about the holder.
"""

import asyncio
import contextvars
import secrets
from collections.abc import Callable, Sequence

import anyio
from msgspec import msgpack

from unknot.core.backoff import backoff
from unknot.core.errors import DomainUnreachable
from unknot.transport.nats import claims
from unknot.transport.nats.claims import BEATS_TO_ANSWER, NameClaim, Notice, Roster
from unknot.transport.nats.wire import NatsWire, Settings
from unknot.transport.reliable.greeter import Greeter
from unknot.transport.reliable.wire import BEATS, Lane

_ANSWER_SECONDS = 1.0
_ALONE_TWICE_SECONDS = 0.02
_FIRST_PAUSE = 0.002
"""A holder gives up its lease moments after its name, so the pauses start again from this."""


class NatsStandby:
    def __init__(
        self, settings: Settings, domain: str, on_closed: Callable[["NatsStandby"], None]
    ) -> None:
        self.holder: str | None = None
        self.beside: Sequence[str] = ()
        self.incarnation = secrets.token_hex(8)
        self.others = Roster(settings.heartbeat.dead_after)
        """The link gets it, since it may have to hand over before it has heard them itself."""
        self._domain = domain
        self._on_closed = on_closed
        self._users = 1
        self._wire = NatsWire(settings, domain, self, lanes=("control",))
        self.greeter = Greeter(self._wire, self.incarnation)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._interval = settings.heartbeat.interval
        self._silent_beats = self._times_alone = 0
        self._refusal: DomainUnreachable | None = None
        self._answered = asyncio.Event()
        self._released = asyncio.Event()
        self._longest_pause = float("inf")

    async def open(self) -> None:
        try:
            await self._wire.open()
            self._beat()
            with anyio.move_on_after(_ANSWER_SECONDS):
                await self._answered.wait()
            if self._refusal is not None:
                raise self._refusal
        except BaseException:
            with anyio.CancelScope(shield=True):
                await self.close()
            raise

    def share(self) -> None:
        """One more user must close it."""
        self._users += 1

    def is_connected(self) -> bool:
        return self._wire.outage is None

    async def listen(self, seconds: float) -> None:
        pause = min(seconds, self._longest_pause)
        self._longest_pause = backoff(pause, seconds)
        with anyio.move_on_after(pause):
            await self._released.wait()
        self._released.clear()

    async def close(self) -> None:
        self._users -= 1
        if not self._users:
            self._on_closed(self)
            if self._timer is not None:
                self._timer.cancel()
            self._wire.send_to_own_name(msgpack.encode(Notice(self.incarnation, "withdrawn")))
            await self._wire.close()

    def on_packet(self, sender: str, lane: Lane, data: bytes) -> None:
        self.greeter.on_packet(sender, data)

    def on_packet_to_domain(self, sender: str, data: bytes) -> None:
        """A standby has the domain's own name, so all comes to `on_packet`."""

    def on_own_name(self, data: bytes) -> None:
        message = claims.read(data)
        if message is None or message.incarnation == self.incarnation:
            return
        self.others.hear(message, self._loop.time())
        if isinstance(message, NameClaim):
            if not message.pending:
                self.holder, self.beside, self._silent_beats = message.holder, message.beside, 0
                self._answered.set()
        elif message.news == "released":
            self.holder, self._longest_pause = None, _FIRST_PAUSE
            self._released.set()

    def on_absent(self, domain: str) -> None:
        if domain == self._domain and self._users and not self._answered.is_set():
            self._times_alone += 1
            if self._times_alone == 1:  # a cluster needs a moment to hear of a subscription
                self._beat_after(_ALONE_TWICE_SECONDS + 2 * self._wire.round_trip)
            else:
                self._answered.set()

    def on_stranger(self, sender: str) -> None:
        """The holder reports it."""

    def on_forbidden(self, peer: str, subject: str) -> None:
        if peer == self._domain.lower():
            self._refusal = DomainUnreachable(
                f"domain {self._domain} cannot stand by: "
                f"the NATS server's permissions forbid publishing to {subject}"
            )
            self._answered.set()

    def on_disconnected(self) -> None:
        """Its beats see that."""

    def on_reconnected(self) -> None:
        self._silent_beats = 0

    def _beat(self) -> None:
        self._silent_beats = self._silent_beats + 1 if self.is_connected() else 0
        if self._silent_beats > BEATS - BEATS_TO_ANSWER:  # asking for the name takes the rest
            self.holder = None
        waiting = msgpack.encode(Notice(self.incarnation, "waiting"))
        self._wire.send_to_own_name(waiting, report_absence=not self._answered.is_set())
        self._beat_after(self._interval)

    def _beat_after(self, delay: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._beat, context=contextvars.Context())
