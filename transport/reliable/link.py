"""A `Link` over any `Wire`. It owns the table of sessions and the control frames not yet sent.

There is at most one session for each peer. What is sent in one pass of the loop leaves as a batch
in the next, control frames first. A closed link sends and delivers nothing.
"""

import asyncio
import contextvars
import itertools
from collections import Counter
from collections.abc import Callable, Hashable

from unknot.core.address import domain_of
from unknot.core.errors import DomainUnreachable
from unknot.core.tables import remember
from unknot.transport.link import MAX_CONTROL_BACKLOG, MAX_FRAME_BYTES, Receiver
from unknot.transport.port import UNDECODABLE
from unknot.transport.reliable import packets
from unknot.transport.reliable.packets import (
    WIRE_VERSION,
    Ask,
    Beat,
    ControlBatch,
    ControlPart,
    Data,
    DataPart,
    Ending,
    InSession,
    Packet,
)
from unknot.transport.reliable.session import Session
from unknot.transport.reliable.wire import Heartbeat, Lane, Wire

MAX_PEERS = 4096

_MAX_PARTIAL = 8
_OVERHEAD = 128
_LEAVING = "this domain is leaving"
_GOODBYE_SECONDS = 1.0
_GOODBYE_POLL_SECONDS = 0.005


class ReliableLink:
    def __init__(
        self, wire: Wire, incarnation: str, receiver: Receiver, heartbeat: Heartbeat
    ) -> None:
        self.wire = wire
        self.incarnation = incarnation
        self.receiver = receiver
        self.heartbeat = heartbeat
        self.round_trip = wire.round_trip
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.Context()
        self._numbers = itertools.count(1)
        self._sessions: dict[str, Session] = {}
        self._sessions_with: Counter[str] = Counter()
        self._dirty: dict[Session, None] = {}
        self._unsent_control: dict[tuple[str, Hashable], bytes] = {}
        self._partial: dict[tuple[str, int], _Partial] = {}
        self._departed: dict[str, None] = {}
        self._ending: Ending = ""
        self._flush_scheduled = False
        self._closed = ""
        """Why the link is closed, once it is."""

    def send_work(self, peer: str, frame: bytes) -> None:
        session = self._sessions.get(peer) or self._open(peer)
        if session is None or self._ending:
            why = self._closed or (_LEAVING if self._ending else "this domain has too many peers")
            raise DomainUnreachable(f"domain {peer} is unreachable: {why}")
        session.queue(frame)
        self.flush_soon(session)

    def send_control(self, peer: str, frame: bytes, topic: Hashable) -> None:
        if len(self._unsent_control) < MAX_CONTROL_BACKLOG and not self._closed:
            self._unsent_control[peer, topic] = frame
            self._schedule_flush()

    def ask(self, domain: str, version: int) -> None:
        if not self._closed:
            self.send(domain, "control", Ask(version))

    def is_connected(self) -> bool:
        return not self._closed

    async def step_aside(self, seconds: float) -> None:
        pass

    def has_heard_nodes(self) -> bool:
        return True

    def has_standby(self) -> bool:
        return False

    def leave(self, *, to_standby: bool) -> None:
        self._ending = "handover" if to_standby else "stop"
        for session in list(self._sessions.values()):
            session.end(self._ending)

    def abandon(self, reason: str) -> None:
        self.sever(tell_peers=False, reason=self._closed or reason)

    async def close(self) -> None:
        """Give what has been sent a moment to arrive, and tell the peers."""
        # A peer that misses a handover must fail its calls, so it is worth a longer wait.
        seconds = self.heartbeat.dead_after if self._ending == "handover" else _GOODBYE_SECONDS
        deadline = self._loop.time() + seconds
        try:
            while self._loop.time() < deadline and self._is_sending():  # noqa: ASYNC110
                await asyncio.sleep(_GOODBYE_POLL_SECONDS)
        finally:
            # After a handover, a Bye would only fail a call that is about to find the standby.
            self.sever(tell_peers=self._ending != "handover")
            await self.wire.close()

    def sever(self, *, tell_peers: bool, reason: str = "this domain's link is closed") -> None:
        self._closed = reason
        self._unsent_control.clear()
        for session in list(self._sessions.values()):
            session.close(tell_peer=tell_peers)

    def lose(self, peer: str, reason: str) -> None:
        if (session := self._sessions.get(peer)) is not None:
            session.lose(reason)

    def explain_silence(self, *, ever_answered: bool) -> str:
        seconds = f"{self.heartbeat.dead_after:g} s"
        if ever_answered:
            return f"it has not answered for {seconds}"
        return f"it has not answered for {seconds}, so check its name and that its process is up"

    def on_packet(self, sender: str, lane: Lane, data: bytes) -> None:
        if self._closed or (packet := self._decode(sender, lane, data)) is None:
            return
        if isinstance(packet, Data | DataPart if lane == "control" else ControlBatch | ControlPart):
            self.receiver.on_refused(sender, f"a packet on the {lane} lane belongs on the other")
        elif isinstance(packet, InSession):
            self._to_session(sender, packet)
        elif isinstance(packet, Ask):
            self.receiver.on_asked(sender, packet.version)
        elif isinstance(packet, ControlBatch):
            for frame in packet.frames:
                self.receiver.on_control(sender, frame)
            self._flush_control()  # the next pass of a busy loop is far off
        else:
            self._assemble(sender, packet)

    def on_packet_to_domain(self, sender: str, data: bytes) -> None:
        """Every node of a spread domain hears it. A greeting is taken for a question."""
        packet = None if self._closed else self._decode(sender, "control", data)
        if isinstance(packet, Ask | Beat):
            self.receiver.on_asked(sender, packet.version if isinstance(packet, Ask) else 0)

    def send(self, peer: str, lane: Lane, packet: Packet) -> None:
        data = packets.encode(packet)
        if isinstance(packet, Data) and len(data) > self.wire.max_packet:
            self._send_in_parts(peer, lane, data)
        else:
            self.wire.send(peer, lane, data)

    def call_later(self, delay: float, callback: Callable[[], None]) -> asyncio.TimerHandle:
        return self._loop.call_later(delay, callback, context=self._context)

    def time(self) -> float:
        return self._loop.time()

    def has_departed(self, peer: str) -> bool:
        """Whether the peer said that it was shutting down, and has not been heard since."""
        return peer in self._departed

    def set_departed(self, peer: str, departed: bool) -> None:
        if departed:
            remember(self._departed, peer, None, MAX_PEERS)
        else:
            self._departed.pop(peer, None)

    def flush_soon(self, session: Session) -> None:
        self._dirty[session] = None
        if not self._flush_scheduled:
            self._schedule_flush()

    def drop(self, session: Session) -> None:
        del self._sessions[session.peer]
        self._sessions_with[domain := domain_of(session.peer)] -= 1
        if not self._sessions_with[domain]:
            del self._sessions_with[domain]
        self._dirty.pop(session, None)

    def _decode(self, sender: str, lane: Lane, data: bytes) -> Packet | None:
        try:
            return packets.decode(data).packet
        except UNDECODABLE as error:
            if data in (packets.QUESTION, packets.REFUSAL):
                return None
            if (header := packets.header_of(data)) and header.version != WIRE_VERSION:
                self._refuse_version(sender, header)
            else:
                malformed = f"malformed packet on the {lane} lane: {str(error)[:200]}"
                self.receiver.on_refused(sender, malformed)
            return None

    def _refuse_version(self, sender: str, header: packets.Header) -> None:
        reason = (
            f"it speaks wire version {header.version}, and this process speaks version "
            f"{WIRE_VERSION}, so run the same release of unknot in both"
        )
        self.receiver.on_refused(sender, reason)
        if header.packet:  # a refusal is not answered
            self.wire.send(sender, "control", packets.REFUSAL)
        if self.is_greeting(sender):
            self.lose(sender, reason)

    def is_greeting(self, peer: str) -> bool:
        """Whether a session with the peer waits for its first answer."""
        session = self._sessions.get(peer)
        return session is not None and not (session.in_touch or session.is_idle())

    def _to_session(self, sender: str, packet: InSession) -> None:
        if (session := self._sessions.get(sender) or self._open(sender)) is not None:
            session.receive(packet)

    def _is_sending(self) -> bool:
        return any(session.is_worth_waiting_for() for session in self._sessions.values())

    def _is_full(self, peer: str) -> bool:
        """A domain names its own nodes, and must not be able to crowd out the others."""
        has_many = self._sessions_with[domain_of(peer)] >= MAX_PEERS // 2
        return has_many or len(self._sessions) >= MAX_PEERS

    def _open(self, peer: str) -> Session | None:
        if self._is_full(peer):
            for idle in [session for session in self._sessions.values() if session.is_idle()]:
                if idle.is_flushed():
                    idle.close(tell_peer=False)
        if self._closed or self._ending or self._is_full(peer):
            return None
        self._sessions_with[domain_of(peer)] += 1
        session = Session(self, peer, (self.incarnation, next(self._numbers)))
        self._sessions[peer] = session
        return session

    def _schedule_flush(self) -> None:
        if not self._flush_scheduled:
            self._flush_scheduled = True
            self._loop.call_soon(self._flush, context=self._context)

    def _flush(self) -> None:
        self._flush_scheduled = False
        if self._unsent_control:
            self._flush_control()
        while self._dirty:
            session = next(iter(self._dirty))
            del self._dirty[session]
            session.flush()

    def _flush_control(self) -> None:
        unsent, self._unsent_control = self._unsent_control, {}
        capacity = self.wire.max_packet - _OVERHEAD
        batches: dict[str, tuple[list[bytes], int]] = {}
        for (peer, _), frame in unsent.items():
            if len(frame) > capacity:
                self._send_in_parts(peer, "control", frame)
                continue
            frames, size = batches.get(peer) or ([], 0)
            if len(frames) == packets.FRAMES_PER_PACKET or (
                frames and size + len(frame) > capacity
            ):
                self.send(peer, "control", ControlBatch(frames))
                frames, size = [], 0
            frames.append(frame)
            batches[peer] = (frames, size + len(frame) + 5)
        for peer, (frames, _) in batches.items():
            self.send(peer, "control", ControlBatch(frames))

    def _send_in_parts(self, peer: str, lane: Lane, whole: bytes) -> None:
        capacity = self.wire.max_packet - _OVERHEAD
        kind = ControlPart if lane == "control" else DataPart
        number, starts = next(self._numbers), range(0, len(whole), capacity)
        for index, start in enumerate(starts):
            self.send(peer, lane, kind(number, index, len(starts), whole[start : start + capacity]))

    def _assemble(self, sender: str, part: ControlPart | DataPart) -> None:
        partial = self._partial.pop((sender, part.whole), None) or _Partial()
        partial.parts[part.index] = part.data
        partial.size += len(part.data) + _OVERHEAD
        if part.index >= part.count or partial.size > 2 * MAX_FRAME_BYTES:
            self.receiver.on_refused(sender, "a frame's parts are misnumbered, or over 16 MiB")
        elif len(partial.parts) < part.count:
            remember(self._partial, (sender, part.whole), partial, _MAX_PARTIAL)
        else:
            whole = b"".join(data for _, data in sorted(partial.parts.items()))
            if isinstance(part, ControlPart):
                self.receiver.on_control(sender, whole)
            elif isinstance(packet := self._decode(sender, "work", whole), Data):
                self._to_session(sender, packet)


class _Partial:
    def __init__(self) -> None:
        self.parts: dict[int, bytes] = {}
        self.size = 0
