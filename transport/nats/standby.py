"""A process that waits for a domain's name over NATS. It owns the count of the holder's silence.

It listens on the control lane only, so the domain's workload never reaches it. Silence is counted
in heartbeats that it sent while connected: its own stall or outage is no reason to take over.
"""

import asyncio
import contextvars
import logging
import math
import secrets

from unknot.transport.errors import DomainUnreachable
from unknot.transport.link import Link, Receiver
from unknot.transport.nats import claims
from unknot.transport.nats.claims import BEATS_TO_ANSWER, Claim
from unknot.transport.nats.link import NatsLink
from unknot.transport.nats.wire import NatsWire, Settings
from unknot.transport.reliable.greeter import Greeter
from unknot.transport.reliable.wire import BEATS, Lane

_LONGEST_INTERVAL = 0.5
"""A takeover can be late by two intervals, and must not be by more than a second."""
_ALONE_TWICE_SECONDS = 0.02

_log = logging.getLogger("unknot")


class NatsStandby:
    def __init__(self, settings: Settings, domain: str) -> None:
        self._settings = settings
        self._domain = domain
        self._incarnation = secrets.token_hex(8)
        self._wire = NatsWire(settings, domain, self, lanes=("control",))
        self._greeter = Greeter(self._wire, self._incarnation)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._interval = min(settings.heartbeat.interval, _LONGEST_INTERVAL)
        # Asking for the name takes the rest of `dead_after`.
        silence = (BEATS - BEATS_TO_ANSWER) * settings.heartbeat.interval
        self._beats_to_wait = math.ceil(silence / self._interval)
        self._holder_is_suspect = False
        self._silent_beats = 0
        self._times_alone = 0
        self._best_rank = 0
        self._unopposed = False
        """The name was left to this process, or nobody else listens for it."""
        self._refusal: DomainUnreachable | None = None
        self._holder_answered = asyncio.Event()
        self._vacant = asyncio.Event()

    async def open(self) -> None:
        try:
            await self._wire.open()
        except BaseException:
            await self.close()
            raise
        self._beat()

    def is_connected(self) -> bool:
        return self._wire.outage is None

    def suspect_holder(self) -> None:
        self._holder_is_suspect = True

    async def wait_for_holder(self) -> None:
        await self._holder_answered.wait()

    async def wait_for_vacancy(self) -> None:
        await self._vacant.wait()
        if self._refusal is not None:
            raise self._refusal

    async def take(self, receiver: Receiver, *, force: bool) -> Link | None:
        must_ask = not (force or self._unopposed)
        self._hear_holder()
        claim = Claim(must_ask, claims.outranking(self._best_rank), self._incarnation)
        link = NatsLink(self._settings, self._domain, receiver, claim)
        try:
            await link.open()
        except ValueError:
            return None
        except DomainUnreachable as error:
            _log.warning("%s, so it stands by again", error)
            return None
        self._greeter.pass_on(link)
        return link

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._wire.send_to_own_name(claims.notice("withdrawn", self._incarnation))
        await self._wire.close()

    def on_packet(self, sender: str, lane: Lane, data: bytes) -> None:
        self._greeter.on_packet(sender, data)

    def on_own_name(self, data: bytes) -> None:
        claim = claims.read(data)
        if claim is None or claim.incarnation == self._incarnation:
            return
        if claim.role == "claim":
            self._best_rank = min(self._best_rank, claim.rank)
            self._hear_holder()
            if not claim.pending:
                self._holder_answered.set()
        elif claim.role == "released" and claim.heir in ("", self._incarnation):
            self._unopposed = claim.heir == self._incarnation
            self._vacant.set()

    def on_absent(self, domain: str) -> None:
        """Once a holder is known, its absence may be only a reconnection, so silence decides."""
        if domain != self._domain or self._holder_answered.is_set():
            return
        self._times_alone += 1
        if self._times_alone == 1:  # a cluster needs a moment to hear of a rival's subscription
            self._beat_after(_ALONE_TWICE_SECONDS + 2 * self._wire.round_trip)
        else:
            self._unopposed = True
            self._vacant.set()

    def on_stranger(self, sender: str) -> None:
        """The holder reports it."""

    def on_forbidden(self, peer: str, subject: str) -> None:
        if peer == self._domain.lower():
            self._refusal = DomainUnreachable(
                f"domain {self._domain} cannot stand by: "
                f"the NATS server's permissions forbid publishing to {subject}"
            )
            self._vacant.set()

    def on_disconnected(self) -> None:
        self._hear_holder()

    def on_reconnected(self) -> None:
        self._hear_holder()

    def _hear_holder(self) -> None:
        self._silent_beats = self._times_alone = 0
        self._unopposed = self._holder_is_suspect = False
        if self._refusal is None:
            self._vacant.clear()

    def _beat(self) -> None:
        if self._holder_is_suspect and self._silent_beats:
            self._unopposed = True
        if self._unopposed or self._silent_beats >= self._beats_to_wait:
            self._vacant.set()
        self._silent_beats = self._silent_beats + 1 if self.is_connected() else 0
        self._wire.send_to_own_name(
            claims.notice("standby", self._incarnation), report_absence=True
        )
        self._beat_after(self._interval)

    def _beat_after(self, delay: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._beat, context=contextvars.Context())
