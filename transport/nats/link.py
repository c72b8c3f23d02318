"""A reliable link over NATS. It owns this process's claim to the domain's name.

The link passes packets only while it is sure of the name. It is unsure until it has asked, and
again after a stall or an outage in which a standby may have taken over.
"""

import asyncio
import contextvars
import time
from collections import Counter

from msgspec import msgpack

from unknot.core.address import domain_of
from unknot.core.errors import DomainUnreachable, StoreError
from unknot.transport.link import Receiver
from unknot.transport.nats import claims
from unknot.transport.nats.claims import (
    BEATS_TO_ANSWER,
    MAX_BESIDE,
    NameClaim,
    Notice,
    Roster,
    Strangers,
)
from unknot.transport.nats.wire import NatsWire, Settings
from unknot.transport.reliable import packets
from unknot.transport.reliable.link import ReliableLink
from unknot.transport.reliable.packets import Beat, Packet
from unknot.transport.reliable.wire import BEATS, Lane
from unknot.transport.standby import Title

_ASKS = 10
_LOOK_SECONDS = 0.1
_ANSWER_SECONDS = 0.05
_ONE_STORE = "give all the processes of a domain the same store, or choose another name"


class NatsLink(ReliableLink):
    wire: NatsWire

    def __init__(
        self,
        settings: Settings,
        domain: str,
        receiver: Receiver,
        title: Title,
        incarnation: str,
        standbys: Roster,
        own_links: list["NatsLink"],
    ) -> None:
        """While it is open it is in `own_links`, the links of its process."""
        wire = NatsWire(settings, domain, self)
        super().__init__(wire, incarnation, receiver, settings.heartbeat)
        self.domain = domain
        self._took_over = title.took_over
        self._claim = NameClaim(
            incarnation, not title.took_over, title.epoch, time.time_ns(), title.holder
        )
        self._claim_gap = BEATS_TO_ANSWER * self.heartbeat.interval
        self._fellows = title.fellows
        self._claim.node = "" if title.fellows is None else domain
        self._strangers = Strangers(self._claim_gap)
        self._answers: dict[str, NameClaim] = {}
        """To a node's latest question, by the name of the sender's lease."""
        self._next_claim: asyncio.TimerHandle | None = None
        self._is_open = False
        self._sure_until = 0.0
        """By `time.monotonic`, since a loop's clock may stand still during a stall."""
        self._doubt: asyncio.TimerHandle | None = None
        self._own_links = own_links
        self._standbys = standbys
        self._is_cut_off = self._is_displaced = False
        self._alone = self._has_heard_nodes = False
        self._refusal: Exception | None = None
        self._answered = asyncio.Event()
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await self.wire.open()
            if self._claim.pending:
                await self._ask_for_name()
        except BaseException:
            await self.close()
            raise
        self.round_trip = self.wire.round_trip
        self._claim.pending, self._is_open = False, True
        self._own_links.append(self)
        self._become_sure()
        self._keep_claiming()

    async def close(self) -> None:
        await (super().close() if self._closing is None else self._closing)

    def sever(self, *, tell_peers: bool, reason: str = "this domain's link is closed") -> None:
        holds_name = self._is_open and not self._closed
        super().sever(tell_peers=tell_peers, reason=reason)
        for timer in (self._next_claim, self._doubt):
            if timer is not None:
                timer.cancel()
        if holds_name:
            self._own_links.remove(self)
        # After a stall the name may be a successor's, whose standby must not be told to take it.
        if holds_name and not self._is_displaced and self._is_sure():
            send = self.wire.send_as_domain if self._claim.node else self.wire.send_to_own_name
            send(msgpack.encode(Notice(self.incarnation, "released")))

    def abandon(self, reason: str) -> None:
        self._is_displaced = True
        super().abandon(reason)

    async def step_aside(self, seconds: float) -> None:
        while self.wire.outage is not None and self.has_standby():
            if self._loop.time() >= self.wire.outage_began + seconds:
                return
            await asyncio.sleep(_LOOK_SECONDS)

    def is_connected(self) -> bool:
        return self.wire.outage is None

    def has_heard_nodes(self) -> bool:
        return self._has_heard_nodes

    def has_standby(self) -> bool:
        return self._standbys.has_any(self._listened_until())

    def explain_silence(self, *, ever_answered: bool) -> str:
        if self.wire.outage is not None:
            return f"domain {self.domain} cannot reach NATS at {self.wire.outage}"
        return super().explain_silence(ever_answered=ever_answered)

    def send(self, peer: str, lane: Lane, packet: Packet) -> None:
        if not self._is_sure():
            return
        if isinstance(packet, Beat):
            packet.successor = self._took_over
            absence = self.has_departed(peer)
            self.wire.send(peer, lane, packets.encode(packet), report_absence=absence)
            if packet.wants_answer and self.is_greeting(peer):
                self.call_later(_ANSWER_SECONDS, lambda: self._ask_version(peer))
        else:
            super().send(peer, lane, packet)

    def on_packet(self, sender: str, lane: Lane, data: bytes) -> None:
        if self._is_sure():
            super().on_packet(sender, lane, data)

    def on_packet_to_domain(self, sender: str, data: bytes) -> None:
        if sender != domain_of(self.domain):
            if self._is_sure():
                super().on_packet_to_domain(sender, data)
        elif not self._closed and isinstance(rival := claims.read(data), NameClaim):
            self._has_heard_nodes |= bool(rival.node)
            if rival.pending:
                if self._is_open:
                    self._claim_as_node()
            elif self._claim.pending:
                if rival.is_member or not rival.node:
                    self._answers[rival.node or sender] = rival
                    self._answered.set()
            else:
                self._hear_node(rival)

    def on_own_name(self, data: bytes) -> None:
        if self._closed or self._refusal is not None:
            return
        if (rival := claims.read(data)) is None:
            self._refuse(self.domain, "a packet under this domain's own name is not a claim to it")
            return
        if rival.incarnation == self.incarnation:  # sent before a reconnection, or as a standby
            return
        self._standbys.hear(rival, self._loop.time())
        if isinstance(rival, Notice):
            if rival.news == "waiting":
                self._send_claim()
        elif rival.node and not (rival.pending or self._claim.pending):
            self._hear_node(rival)
        elif self._claim.beats(rival):
            self._send_claim()
        elif self._claim.pending:
            taken = f"a domain named {self.domain!r} is already running"
            self._give_up(ValueError(f"{taken}: choose another name, or start as its standby"))
        elif self._is_open:
            self._give_way(rival)

    def on_absent(self, domain: str) -> None:
        if domain != self.domain:
            if self.has_departed(domain):
                self.lose(domain, "it has shut down")
        elif self._doubt is not None:
            self._become_sure()
        else:
            self._alone = True
            self._answered.set()

    def on_stranger(self, sender: str) -> None:
        self._refuse(ascii(sender[:64]), "the sender in the subject cannot name a domain")

    def on_forbidden(self, peer: str, subject: str) -> None:
        reason = f"the NATS server's permissions forbid publishing to {subject}"
        if not self._is_open:
            self._give_up(DomainUnreachable(f"domain {self.domain} cannot start: {reason}"))
            return
        self._refuse(self.domain, reason)
        # nats-py reports in lower case. If that fits two peers, silence will tell which.
        matching = [name for name in self._sessions if domain_of(name).lower() == peer]
        if len(set(map(domain_of, matching))) == 1:
            for name in matching:
                self.lose(name, reason)

    def on_disconnected(self) -> None:
        self._end_doubt()
        self._sure_until, self._is_cut_off = 0.0, True

    def on_reconnected(self) -> None:
        self._is_cut_off = False
        if self._is_sure():
            self._send_claim()

    def _ask_version(self, peer: str) -> None:
        if self.is_greeting(peer):
            self.wire.send(peer, "control", packets.QUESTION)

    def _listened_until(self) -> float:
        return self._loop.time() if self.wire.outage is None else self.wire.outage_began

    def _is_sure(self) -> bool:
        """If not, a standby that has taken over gets one heartbeat to say so."""
        if time.monotonic() < self._sure_until:
            return True
        if self._is_open and not (self._closed or self._is_cut_off) and self._doubt is None:
            self._doubt = self.call_later(
                self.heartbeat.interval + self.wire.round_trip, self._become_sure
            )
            self._send_claim()
        return False

    def _end_doubt(self) -> None:
        if self._doubt is not None:
            self._doubt.cancel()
            self._doubt = None

    def _become_sure(self) -> None:
        self._end_doubt()
        # A standby waits this long before it even asks for the name.
        self._sure_until = time.monotonic() + (BEATS - BEATS_TO_ANSWER) * self.heartbeat.interval

    async def _ask_for_name(self) -> None:
        """With no other subscriber, the server says so at once. Otherwise a rival has a moment."""
        strangers: Counter[str] = Counter()
        for _ in range(_ASKS):
            self._claim_name()
            gap = self._claim_gap / _ASKS + self.wire.round_trip
            timer = self.call_later(gap, self._answered.set)
            try:
                await self._answered.wait()
            finally:
                timer.cancel()
            self._answered.clear()
            if self._refusal is not None:
                raise self._refusal
            if self._alone:
                return
            if self._fellows is not None and self._answers:
                leased = await self._fellows.leased()
                answers, self._answers = self._answers, {}
                if ages := [claim.started for name, claim in answers.items() if name in leased]:
                    self._claim.started = min(self._claim.started, *ages)
                    return
                strangers.update(claim.holder for claim in answers.values())
                await asyncio.sleep(gap)
        # One answer may be the last of a node that has left since.
        if holder := next((each for each, answers in strangers.items() if answers > 1), None):
            raise StoreError(f"{self._other_store(holder)}: {_ONE_STORE}")

    def _hear_node(self, rival: NameClaim) -> None:
        """An ordinary owner gives way to a node of another store, and so does a younger node."""
        members = () if self._fellows is None else self._fellows.members()
        if rival.node in members:
            self._claim.started = min(self._claim.started, rival.started)
        elif self.domain in members and (not rival.node or rival.started > self._claim.started):
            self._claim_as_node()  # at the rival's pace, which may be quicker than this node's
        elif rival.is_member and self._is_open:
            is_younger = self.domain in members and rival.started < self._claim.started
            is_worse = is_younger or self._fellows is None
            if is_worse and self._strangers.persists(rival.node, self._loop.time()):
                self._stop(self._other_store(rival.holder), _ONE_STORE, tell_peers=True)

    def _other_store(self, holder: str) -> str:
        name = domain_of(self.domain)
        return f"domain {name!r} is already running in {holder}, which does not use this store"

    def _keep_claiming(self) -> None:
        """Rivals can meet with no reconnection, when a split cluster heals."""
        if self._is_sure():
            self._become_sure()
            self._claim_name()
        self._next_claim = self.call_later(self._claim_gap, self._keep_claiming)

    def _claim_name(self) -> None:
        if self._claim.node:
            self._claim_as_node()
        else:
            self._send_claim()

    def _send_claim(self) -> None:
        unsure = self._claim.pending or self._doubt is not None
        others = [
            link.domain for link in self._own_links if link is not self and "~" not in link.domain
        ]
        self._claim.beside = others[:MAX_BESIDE]
        while len(data := msgpack.encode(self._claim)) > self.wire.max_packet:
            self._claim.beside.pop()
        self.wire.send_to_own_name(data, report_absence=unsure)

    def _claim_as_node(self) -> None:
        claim = self._claim
        claim.is_member = self._fellows is not None and self.domain in self._fellows.members()
        self.wire.send_as_domain(msgpack.encode(claim), report_absence=claim.pending)

    def _give_up(self, error: Exception) -> None:
        self._refusal = error
        self._answered.set()

    def _give_way(self, winner: NameClaim) -> None:
        is_takeover = winner.epoch > self._claim.epoch
        if is_takeover:
            reason = f"another process took over domain {self.domain!r} while this one was silent"
            advice = "start it again as a standby"
        else:
            reason = f"another process was already running a domain named {self.domain!r}"
            advice = "choose another name"
        # After a takeover its peers talk to the winner, and a late packet could only disturb them.
        self._stop(reason, advice, tell_peers=not is_takeover)

    def _stop(self, reason: str, advice: str, *, tell_peers: bool) -> None:
        self._is_displaced = True
        peers = {peer: session.in_touch for peer, session in self._sessions.items()}
        self.sever(tell_peers=tell_peers, reason=reason)
        self._closing = asyncio.create_task(self.wire.close(), context=contextvars.Context())
        self.receiver.on_displaced(f"{reason}, so this one has stopped: {advice}")
        for peer, reached in peers.items():
            self.receiver.on_peer_lost(peer, reason, reached=reached)

    def _refuse(self, sender: str, reason: str) -> None:
        if self._is_open and not self._closed:
            self.receiver.on_refused(sender, reason)
