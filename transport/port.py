"""A domain's end of a link: typed lanes, frames and the Lamport clock."""

from typing import Generic, Protocol, TypeVar, get_args

from msgspec import DecodeError, Struct, msgpack

from unknot.core.address import is_spread_node
from unknot.core.lamport import MAX_TIME, LamportClock
from unknot.core.recovery import Control, Fragment, Probe
from unknot.transport.inprocess import InProcessLink, InProcessTransport
from unknot.transport.link import MAX_FRAME_BYTES, Link, Transport
from unknot.transport.standby import StandbyTransport, Title
from unknot.transport.workload import Reply, Request, Workload

Body = TypeVar("Body")


class Frame(Struct, Generic[Body], array_like=True, gc=False):
    time: int
    body: Body


_encode = msgpack.Encoder().encode
_WORK_DECODER = msgpack.Decoder(Frame[Workload])
_CONTROL_DECODER = msgpack.Decoder(Frame[Control])
_WORK_TYPES = frozenset(get_args(Workload))
_CONTROL_TYPES = frozenset(get_args(Control))
UNDECODABLE = (DecodeError, RecursionError, ValueError, OverflowError)


class Listener(Protocol):
    def on_workload(self, sender: str, message: Workload) -> None: ...

    def on_recovery(self, sender: str, message: Control) -> None: ...

    def on_peer_lost(self, peer: str, reason: str, *, reached: bool) -> None: ...

    def on_peer_replaced(self, peer: str, reason: str, *, reached: bool) -> None: ...

    def on_refused(self, sender: str, reason: str) -> None: ...

    def on_repeat(self, sender: str) -> None: ...

    def on_asked(self, sender: str, version: int) -> None: ...

    def on_displaced(self, reason: str) -> None: ...

    def is_engaged(self, peer: str) -> bool: ...


class Port:
    link: Link

    def __init__(self) -> None:
        self.clock = LamportClock()
        self._node: str | None = None

    async def attach(
        self, transport: Transport, domain: str, listener: Listener, title: Title | None = None
    ) -> None:
        """Begin an incarnation of the domain, with a new link and a new clock."""
        self.clock = LamportClock()
        self._listener = listener
        self.on_peer_lost = listener.on_peer_lost
        self.on_refused = listener.on_refused
        self.on_repeat = listener.on_repeat
        self.on_asked = listener.on_asked
        self.is_engaged = listener.is_engaged
        if is_spread_node(domain):  # it calls its own actors as it would another node's
            self._node, self._loopback = domain, await InProcessTransport().attach(domain, self)
        if title is not None and isinstance(transport, StandbyTransport):
            self.link = await transport.attach(domain, self, title)
        else:
            self.link = await transport.attach(domain, self)

    def send_call(self, peer: str, message: Request | Reply) -> None:
        if type(link := self._loopback if peer == self._node else self.link) is InProcessLink:
            link.hand_over(peer, self.clock.time, message)
        else:
            link.send_work(peer, _encode((self.clock.time, message)))

    def send_work(self, peer: str, message: Workload) -> int:
        """Returns the size of the frame."""
        if type(message) not in _WORK_TYPES:
            raise TypeError(f"{type(message).__name__} is not workload: use the control lane")
        frame = _encode((self.clock.time, message))
        (self._loopback if peer == self._node else self.link).send_work(peer, frame)
        return len(frame)

    def send_control(self, peer: str, message: Control) -> int:
        """Returns the size of the frame."""
        if type(message) not in _CONTROL_TYPES:
            raise TypeError(f"{type(message).__name__} is not recovery: use the work lane")
        frame = _encode((self.clock.time, message))
        part = message.round if isinstance(message, Probe | Fragment) else 0
        self.link.send_control(peer, frame, (type(message), message.id, part))
        return len(frame)

    def on_work(self, sender: str, frame: bytes) -> None:
        if (message := self._open(sender, frame, _WORK_DECODER, "work")) is not None:
            self._listener.on_workload(sender, message)

    def on_handed_over(self, sender: str, time: int, message: Request | Reply) -> None:
        if time > self.clock.time:
            self.clock.observe(time)
        self._listener.on_workload(sender, message)

    def on_control(self, sender: str, frame: bytes) -> None:
        if (message := self._open(sender, frame, _CONTROL_DECODER, "control")) is not None:
            self._listener.on_recovery(sender, message)

    def on_peer_replaced(self, peer: str, reason: str, *, reached: bool) -> None:
        self._listener.on_peer_replaced(peer, reason, reached=reached)

    def on_displaced(self, reason: str) -> None:
        self._listener.on_displaced(reason)

    def _open(
        self, sender: str, data: bytes, decoder: "msgpack.Decoder[Frame[Body]]", lane: str
    ) -> Body | None:
        if len(data) > MAX_FRAME_BYTES:
            self.on_refused(sender, f"a frame of {len(data):,} bytes is over the 16 MiB limit")
            return None
        try:
            frame = decoder.decode(data)
        except UNDECODABLE as error:
            self.on_refused(sender, f"malformed frame on the {lane} lane: {str(error)[:200]}")
            return None
        if not 0 <= frame.time <= MAX_TIME:
            self.on_refused(sender, f"absurd Lamport time {frame.time}")
            return None
        if frame.time > self.clock.time:
            self.clock.observe(frame.time)
        return frame.body
