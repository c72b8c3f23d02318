"""A session with one peer. It owns the numbering, acknowledgements, resends and heartbeats.

A session is a pair of tokens. When either side restarts, or gives the other up, it takes a new
token, and whatever was open under the old pair fails on both sides. So a frame is delivered once
or its loss is reported, and it is never delivered in a later session.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Protocol

from unknot.core.backoff import backoff
from unknot.transport.link import MAX_FRAME_BYTES, Receiver
from unknot.transport.reliable import packets
from unknot.transport.reliable.packets import (
    Beat,
    Bye,
    Data,
    Ending,
    InSession,
    Missing,
    Packet,
    Poll,
    Token,
)
from unknot.transport.reliable.wire import BEATS, Heartbeat, Lane, Wire

WINDOW_BYTES = 4 * 1024 * 1024
WINDOW_PACKETS = 512
"""The most that may be unacknowledged. The rest waits here, so a slow peer is never swamped."""
MAX_BACKLOG_BYTES = 1024**3
STANDBY_BEATS = 5 * BEATS
"""How long a call waits for a standby that does not take over."""

_OVERHEAD = 512
_FRAME_OVERHEAD = 5
_BLIND_RESEND_BYTES = 64 * 1024
_ACK_DELAY = 0.01
_LEAST_RESEND_GAP = 0.05
_STUCK_BEATS = 5 * BEATS
_MAX_RETIRED = 16
_TAKEN_OVER = "a standby has taken it over"
_GAVE_UP = "it lost touch with this domain"


class SessionOwner(Protocol):
    """What a session needs from the link that holds it."""

    @property
    def wire(self) -> Wire: ...

    @property
    def receiver(self) -> Receiver: ...

    @property
    def heartbeat(self) -> Heartbeat: ...

    def send(self, peer: str, lane: Lane, packet: Packet) -> None: ...

    def call_later(self, delay: float, callback: Callable[[], None]) -> asyncio.TimerHandle: ...

    def time(self) -> float: ...

    def set_departed(self, peer: str, departed: bool) -> None: ...

    def flush_soon(self, session: "Session") -> None: ...

    def drop(self, session: "Session") -> None: ...

    def explain_silence(self, *, ever_answered: bool) -> str: ...


class Session:
    def __init__(self, link: SessionOwner, peer: str, mine: Token) -> None:
        self._link = link
        self.peer = peer
        self.mine = mine
        self._theirs: Token | None = None
        self._retired: deque[Token] = deque(maxlen=_MAX_RETIRED)
        self._backlog: deque[bytes | memoryview] = deque()
        self._backlog_bytes = 0
        self.in_touch = False
        """The peer has answered since the session was last idle. Until then nothing is sent, so
        that a call to a peer that died or restarted long ago is known not to have started."""
        self._greeted_by: Token | None = None
        self._heard_at = self._standby_heard_at = -math.inf
        self._successor = ""
        """The peer's last incarnation that said it had taken over."""
        self._ending: Ending = ""
        self._unsent_ending: Ending = ""
        self._their_ending: Ending = ""
        self._silent_beats = 0
        self._stuck_beats = 0
        self._beat: asyncio.TimerHandle | None = None
        self._resend: asyncio.TimerHandle | None = None
        self._ack: asyncio.TimerHandle | None = None
        self._resend_gap = _LEAST_RESEND_GAP
        self._begin_numbering()

    def _begin_numbering(self) -> None:
        self._sent = 0
        self._unacked: deque[tuple[Data, int]] = deque()
        self._unacked_bytes = 0
        self._oldest_at_last_look = 0
        self._resends = 0
        self._has_polled = False
        self._received = 0
        self._owed_bytes = self._owed_packets = 0
        self._early: dict[int, Data] = {}
        self._early_bytes = 0
        self._pieces: list[bytes] = []
        self._pieces_bytes = 0

    def is_idle(self) -> bool:
        return self._beat is None

    def is_flushed(self) -> bool:
        return not (self._backlog or self._unacked or self._unsent_ending)

    def is_worth_waiting_for(self) -> bool:
        """Whether closing should wait. A peer that has long been silent may be long dead."""
        return not self.is_flushed() and (not self._ending or self._is_recent(self._heard_at))

    def queue(self, frame: bytes) -> None:
        self._backlog.append(frame)
        self._backlog_bytes += len(frame)

    def end(self, ending: Ending) -> None:
        """Send a last packet after the backlog, and take no more work."""
        if not self.in_touch and self._greeted_by and self._greeted_by != self._theirs:
            self._adopt(self._greeted_by)  # it has our answer, so its calls may be on their way
        if self._theirs is None:
            self.close(tell_peer=False)
            return
        if self._beat is None:
            self._wake()
        self._ending = self._unsent_ending = ending
        self.in_touch = True
        self.flush()

    def flush(self) -> None:
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self.lose("over 1 GiB of messages is waiting for it to keep up")
            return
        if self._beat is None:
            self._wake()
            self._send_beat(wants_answer=True)
        while self.in_touch and (self._backlog or self._unsent_ending) and self._has_room():
            self._send_data(self._pack())
        if self._resend is None and not self.is_flushed():
            self._arm_resend()

    def receive(self, packet: InSession) -> None:
        if packet.yours != self.mine:
            self._receive_outside(packet)
            return
        if packet.mine != self._theirs:
            self._note_successor(packet)
            if self._ending:  # it has moved on, so it needs nothing more from this session
                self.close(tell_peer=False)
                return
            if not self._adopt(packet.mine):
                self._link.receiver.on_repeat(self.peer)
                return
        if isinstance(packet, Bye):
            self._on_bye(packet)
            return
        self._silent_beats = 0
        self._heard_at = self._link.time()
        self._acknowledged(packet.ack)
        if isinstance(packet, Data):
            self.in_touch = True
            if self._beat is None:
                self._wake()
            self._take(packet)
        elif isinstance(packet, Beat):
            self.in_touch = self._beat is not None
            if packet.wants_answer:
                self._send_beat(wants_answer=False)
        elif isinstance(packet, Poll):
            self._answer_poll(packet)
        elif isinstance(packet, Missing):
            self._resend_missing(packet)
        if self._their_ending:
            self._on_last_packet()
        elif self._backlog or self._unsent_ending:
            self._link.flush_soon(self)

    def lose(self, reason: str, *, tell_peer: bool = True) -> None:
        self.close(tell_peer=tell_peer, leaving=False)
        if self.in_touch:
            self._report_loss(reason)
        else:
            self._link.receiver.on_peer_lost(self.peer, reason, reached=False)

    def close(self, *, tell_peer: bool, leaving: bool = True) -> None:
        if tell_peer and self._theirs is not None:
            bye = Bye(self.mine, self._theirs, self._received, leaving)
            self._link.send(self.peer, "work", bye)
        for timer in (self._beat, self._resend, self._ack):
            if timer is not None:
                timer.cancel()
        self._backlog.clear()
        self._link.drop(self)

    def _receive_outside(self, packet: InSession) -> None:
        """A greeting, a standby's answer, or a packet of another session. No number changes."""
        self._note_successor(packet)
        if isinstance(packet, Data):
            self._link.receiver.on_repeat(self.peer)
        if isinstance(packet, Beat) and packet.standby:
            self._standby_heard_at = self._link.time()
        elif not (isinstance(packet, Bye) or self._ending):
            self._greeted_by, self._heard_at = packet.mine, self._link.time()
            self._link.send(self.peer, "control", Beat(self.mine, packet.mine, 0, False))

    def _note_successor(self, packet: InSession) -> None:
        if isinstance(packet, Beat) and packet.successor:
            self._successor = packet.mine[0]

    def _on_bye(self, bye: Bye) -> None:
        if bye.leaving or self._ending:
            self._link.set_departed(self.peer, bye.leaving)
            self.lose("it has shut down", tell_peer=False)
            return
        # Keep this side's token: the peer may have been shown it for its next session already.
        reached, self.in_touch = self.in_touch, False
        self._retire_theirs()
        if reached:
            self._drop_backlog()
            self._link.receiver.on_peer_lost(self.peer, _GAVE_UP, reached=True)

    def _on_last_packet(self) -> None:
        link = self._link
        self._send_beat(wants_answer=False)
        self.close(tell_peer=False)
        if self._their_ending == "handover":
            link.receiver.on_peer_replaced(self.peer, "it handed over to a standby", reached=False)
        else:
            link.set_departed(self.peer, True)
            link.receiver.on_peer_lost(self.peer, "it has shut down", reached=False)

    def _report_loss(self, reason: str) -> None:
        if self._is_recent(self._standby_heard_at):
            self._link.receiver.on_peer_replaced(self.peer, reason, reached=True)
        else:
            self._link.receiver.on_peer_lost(self.peer, reason, reached=True)

    def _is_recent(self, time: float) -> bool:
        return self._link.time() - time < self._link.heartbeat.dead_after

    def _adopt(self, token: Token) -> bool:
        """The peer has a new token. False if it is really an old one."""
        old = self._theirs
        latest = old or (self._retired[-1] if self._retired else token)
        if token in self._retired or (latest[0] == token[0] and token < latest):
            return False
        self._retire_theirs()
        self._theirs = token
        self._link.set_departed(self.peer, False)
        if old is not None and self.in_touch:
            self._drop_backlog()
            if old[0] != token[0] == self._successor:
                self._link.receiver.on_peer_replaced(self.peer, _TAKEN_OVER, reached=True)
            else:
                self._report_loss("it restarted" if old[0] != token[0] else _GAVE_UP)
        return True

    def _retire_theirs(self) -> None:
        if self._theirs is not None:
            self._retired.append(self._theirs)
            self._theirs = None
            self._begin_numbering()

    def _drop_backlog(self) -> None:
        self._backlog.clear()
        self._backlog_bytes = 0

    def _has_room(self) -> bool:
        return self._unacked_bytes < WINDOW_BYTES and len(self._unacked) < WINDOW_PACKETS

    def _pack(self) -> Data:
        """Take one packet's worth from the backlog, cutting a frame that does not fit."""
        backlog = self._backlog
        capacity = room = self._link.wire.max_packet - _OVERHEAD
        frames: list[bytes] = []
        unfinished = False
        while backlog and room > _FRAME_OVERHEAD and len(frames) < packets.FRAMES_PER_PACKET:
            frame = backlog.popleft()
            room -= _FRAME_OVERHEAD
            if len(frame) > room:
                backlog.appendleft(memoryview(frame)[room:])
                frame, unfinished = frame[:room], True
            frames.append(bytes(frame))
            room -= len(frame)
            self._backlog_bytes -= len(frame)
        self._sent += 1
        packet = Data(self.mine, self._theirs, 0, self._sent, frames, unfinished)
        if not backlog:
            packet.ending, self._unsent_ending = self._unsent_ending, ""
        self._unacked.append((packet, capacity - room))
        self._unacked_bytes += capacity - room
        return packet

    def _send_data(self, packet: Data) -> None:
        packet.ack = self._received
        self._owed_bytes = self._owed_packets = 0
        self._link.send(self.peer, "work", packet)

    def _send_beat(self, *, wants_answer: bool) -> None:
        self._owed_bytes = self._owed_packets = 0
        beat = Beat(self.mine, self._theirs, self._received, wants_answer)
        self._link.send(self.peer, "control", beat)

    def _answer_poll(self, poll: Poll) -> None:
        if self._received >= poll.seq:
            self._send_beat(wants_answer=False)
        else:
            missing = Missing(self.mine, self._theirs, self._received, poll.seq, poll.resends)
            self._link.send(self.peer, "control", missing)

    def _resend_missing(self, missing: Missing) -> None:
        """Once for all the polls so far, so that neither late nor unasked answers add load."""
        if self._has_polled and missing.resends == self._resends:
            self._has_polled = False
            self._resends += 1
            for packet, _ in self._unacked:
                if packet.seq <= missing.seq:
                    self._send_data(packet)

    def _acknowledged(self, ack: int) -> None:
        unacked = self._unacked
        while unacked and unacked[0][0].seq <= ack:
            self._unacked_bytes -= unacked.popleft()[1]
            self._stuck_beats = 0
            self._resend_gap = _LEAST_RESEND_GAP

    def _take(self, packet: Data) -> None:
        size = sum(map(len, packet.frames))
        self._owed_bytes += size
        self._owed_packets += 1
        if packet.seq == self._received + 1:
            self._deliver(packet)
            while self._early and (next_packet := self._early.pop(self._received + 1, None)):
                self._early_bytes -= sum(map(len, next_packet.frames))
                self._deliver(next_packet)
        elif packet.seq <= self._received or packet.seq in self._early:
            self._link.receiver.on_repeat(self.peer)
        elif packet.seq - self._received > WINDOW_PACKETS or self._early_bytes > 2 * WINDOW_BYTES:
            self._link.receiver.on_refused(self.peer, "it sent more than its window allows")
        else:
            self._early[packet.seq] = packet
            self._early_bytes += size
        if self._owed_bytes > WINDOW_BYTES // 4 or self._owed_packets > WINDOW_PACKETS // 4:
            self._send_beat(wants_answer=False)
        elif self._ack is None:  # most acknowledgements ride on a reply before this timer fires
            self._ack = self._link.call_later(_ACK_DELAY, self._on_ack_due)

    def _deliver(self, packet: Data) -> None:
        self._received += 1
        self._their_ending = self._their_ending or packet.ending
        if self._ending:
            return
        on_work, last = self._link.receiver.on_work, len(packet.frames) - 1
        for index, frame in enumerate(packet.frames):
            if index == last and packet.unfinished:
                self._pieces_bytes += len(frame) + 1
                if self._pieces_bytes <= MAX_FRAME_BYTES:
                    self._pieces.append(frame)
            elif not self._pieces_bytes:
                on_work(self.peer, frame)
            else:
                pieces, size = self._pieces, self._pieces_bytes
                self._pieces, self._pieces_bytes = [], 0
                if size <= MAX_FRAME_BYTES:
                    on_work(self.peer, b"".join([*pieces, frame]))
                else:
                    self._link.receiver.on_refused(self.peer, "a frame is over the 16 MiB limit")

    def _on_ack_due(self) -> None:
        self._ack = None
        if self._owed_packets:
            self._send_beat(wants_answer=False)

    def _arm_resend(self) -> None:
        self._oldest_at_last_look = self._unacked[0][0].seq if self._unacked else 0
        gap = self._resend_gap + self._link.wire.round_trip
        self._resend = self._link.call_later(gap, self._on_resend_due)

    def _on_resend_due(self) -> None:
        self._resend = None
        if self.is_flushed():
            return
        if not self.in_touch:
            self._send_beat(wants_answer=True)
        elif self._unacked and self._unacked[0][0].seq == self._oldest_at_last_look:
            self._try_again()
        else:
            self._arm_resend()
            return
        self._resend_gap = backoff(self._resend_gap, max(self._link.heartbeat.interval, 0.1))
        self._arm_resend()

    def _try_again(self) -> None:
        """A peer or a network that is merely slow must not be given the same load twice."""
        if self._unacked_bytes > _BLIND_RESEND_BYTES:
            self._has_polled = True
            poll = Poll(self.mine, self._theirs, self._received, self._sent, self._resends)
            self._link.send(self.peer, "work", poll)
        elif self._resend_gap == _LEAST_RESEND_GAP:
            self._send_data(self._unacked[0][0])
        else:
            for packet, _ in self._unacked:
                self._send_data(packet)

    def _wake(self) -> None:
        self._silent_beats = self._stuck_beats = 0
        self._beat = self._link.call_later(self._link.heartbeat.interval, self._on_beat_due)

    def _awaits_standby(self) -> bool:
        """Nothing has been sent yet, and a standby is about to take the peer's name."""
        may_wait = not self.in_touch and self._silent_beats <= STANDBY_BEATS
        return may_wait and self._is_recent(self._standby_heard_at)

    def _on_beat_due(self) -> None:
        """Silence is counted in beats and not in seconds, so a stall here blames no peer."""
        link = self._link
        self._silent_beats += 1
        self._stuck_beats = self._stuck_beats + 1 if self._unacked else 0
        if self._silent_beats > 1 and self.is_flushed() and not link.receiver.is_engaged(self.peer):
            self._beat, self.in_touch = None, False
        elif self._silent_beats > BEATS and not self._awaits_standby():
            self.lose(link.explain_silence(ever_answered=self._theirs is not None))
        elif self._stuck_beats > _STUCK_BEATS:
            self.lose("it answers heartbeats, but no workload reaches it")
        else:
            self._beat = link.call_later(link.heartbeat.interval, self._on_beat_due)
            if self._silent_beats > 1:
                self._send_beat(wants_answer=True)
