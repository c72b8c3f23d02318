"""A process that waits for a domain's name over NATS. It owns the count of the holder's silence.

It listens on the control lane only, so the domain's workload never reaches it. Silence is counted
in heartbeats that it sent while connected: its own stall or outage is no reason to take over.
"""

import asyncio
import contextvars
import logging
import math
import secrets

from unknot.core.errors import DomainUnreachable
from unknot.transport.link import Link, Receiver
from unknot.transport.nats import claims
from unknot.transport.nats.claims import BEATS_TO_ANSWER, NameClaim, Roster
from unknot.transport.nats.household import Household
from unknot.transport.nats.link import NatsLink
from unknot.transport.nats.wire import NatsWire, Settings
from unknot.transport.reliable.greeter import Greeter
from unknot.transport.reliable.wire import BEATS, Lane

_LONGEST_INTERVAL = 0.5
"""A takeover can be late by two intervals, and must not be by more than a second."""
_ALONE_TWICE_SECONDS = 0.02

_log = logging.getLogger("unknot")


class NatsStandby:
    def __init__(
        self, settings: Settings, domain: str, household: "Household[NatsStandby]"
    ) -> None:
        """It is a follower until `lead` is called."""
        self._settings = settings
        self._domain = domain
        self._household = household
        self._is_follower = True
        self._wants_followers = self._has_taken = False
        self._others = Roster(settings.heartbeat.dead_after)
        """The link gets it, since it may have to hand over before it has heard them itself."""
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
        self._unasked: NameClaim | None = None
        """The claim of a link that is connecting, and can still be made to ask first."""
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

    def lead(self) -> None:
        """The app has asked for this domain."""
        self._is_follower = False
        self._household.join(self._domain)
        self._send_notice()

    def follow_holder(self) -> None:
        self._wants_followers = True

    def is_connected(self) -> bool:
        return self._wire.outage is None

    def suspect_holder(self) -> None:
        self._holder_is_suspect = True
        if self._silent_beats > 1:
            self._inherit()

    async def wait_for_holder(self) -> None:
        await self._holder_answered.wait()

    async def wait_for_vacancy(self) -> None:
        await self._vacant.wait()
        if self._refusal is not None:
            raise self._refusal

    async def take(self, receiver: Receiver, *, force: bool) -> Link | None:
        must_ask = not (force or self._unopposed)
        self._hear_holder()
        claim = NameClaim(must_ask, claims.outranking(self._best_rank), self._incarnation)
        self._unasked = None if force else claim
        link = NatsLink(
            self._settings, self._domain, receiver, claim, self._household, self._others
        )
        try:
            await link.open()
        except ValueError:
            return None
        except DomainUnreachable as error:
            _log.warning("%s, so it stands by again", error)
            return None
        finally:
            self._unasked = None
        self._has_taken = True
        self._household.suspect_holders(self._incarnation)
        self._greeter.pass_on(link)
        return link

    async def close(self) -> None:
        self._wants_followers = False
        if self._timer is not None:
            self._timer.cancel()
        self._wire.send_to_own_name(claims.notice("withdrawn", self._incarnation))
        if not self._is_follower:
            self._household.leave(self._domain)
        try:
            await self._wire.close()
        finally:
            if not self._has_taken:
                await self._household.close(self._incarnation)

    def on_packet(self, sender: str, lane: Lane, data: bytes) -> None:
        self._greeter.on_packet(sender, data)

    def on_own_name(self, data: bytes) -> None:
        claim = claims.read(data)
        if claim is None or claim.incarnation == self._incarnation:
            return
        self._others.hear(claim, self._loop.time())
        if claim.role == "claim":
            self._best_rank = min(self._best_rank, claim.rank)
            self._hear_holder()
            if not claim.pending:
                self._on_held(claim)
        elif claim.role == "released":
            # A follower is used only by the process that has won its leader's name.
            if claim.heir == self._incarnation or (self._is_follower and not claim.heir):
                self._inherit()
            elif not claim.heir:
                self._vacant.set()

    def on_absent(self, domain: str) -> None:
        """Once a holder is known, its absence may be only a reconnection, so silence decides."""
        if domain != self._domain or self._holder_answered.is_set():
            return
        self._times_alone += 1
        if self._times_alone == 1:  # a cluster needs a moment to hear of a rival's subscription
            self._beat_after(_ALONE_TWICE_SECONDS + 2 * self._wire.round_trip)
        else:
            self._inherit()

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

    def _on_held(self, claim: NameClaim) -> None:
        self._holder_answered.set()
        if self._wants_followers:
            self._household.follow(self._incarnation, claim.beside)
        if self._unasked is not None:  # after a stall, the news of a vacancy may have been old
            self._unasked.pending = True

    def _hear_holder(self) -> None:
        self._silent_beats = self._times_alone = 0
        self._unopposed = self._holder_is_suspect = False
        if self._refusal is None:
            self._vacant.clear()

    def _inherit(self) -> None:
        self._unopposed = True
        self._vacant.set()

    def _beat(self) -> None:
        if self._holder_is_suspect and self._silent_beats:
            self._inherit()
        elif self._silent_beats >= self._beats_to_wait:
            self._vacant.set()
        self._silent_beats = self._silent_beats + 1 if self.is_connected() else 0
        self._send_notice(report_absence=True)
        self._beat_after(self._interval)

    def _send_notice(self, *, report_absence: bool = False) -> None:
        notice = claims.notice("follower" if self._is_follower else "standby", self._incarnation)
        self._wire.send_to_own_name(notice, report_absence=report_absence)

    def _beat_after(self, delay: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(delay, self._beat, context=contextvars.Context())
