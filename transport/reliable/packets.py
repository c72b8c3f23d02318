"""The packets that travel on a wire, and their encoding. The frames inside are opaque here.

The wire has one version, which covers the packets and all that they carry. Raise it with any change
to either. In every version a packet is an array that begins with that number, and a process answers
a packet of another version with an array of its own number alone. So no session opens between two
versions, and both sides can say why.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, msgpack

from unknot.transport.port import UNDECODABLE

WIRE_VERSION = 2
FRAMES_PER_PACKET = 32
"""A packet is handled at one stretch, and everything else waits meanwhile."""

Frames = Annotated[list[bytes], Meta(max_length=FRAMES_PER_PACKET)]
Number = Annotated[int, Meta(ge=0, le=2**62)]
Token = tuple[Annotated[str, Meta(max_length=64)], Number]
"""One side of a session: an incarnation, and a number that it never uses twice."""
Ending = Literal["", "stop", "handover"]
"""Why a session ends: its sender stops for good, or a standby takes its place."""


class _Packet(Struct, array_like=True, tag=True, gc=False):
    pass


class InSession(_Packet):
    """A packet of a session. It counts only if `yours` is the receiver's present token."""

    mine: Token
    yours: Token | None
    ack: Number


class Data(InSession):
    seq: Number
    frames: Frames
    unfinished: bool
    """The last frame goes on in the next packet."""
    ending: Ending = ""
    """If set, this is the last packet, and no call that the sender left unanswered has started."""


class Beat(InSession):
    """A greeting, a heartbeat, or a bare acknowledgement."""

    wants_answer: bool
    standby: bool = False
    """It comes from a process that waits for the sender's name, and belongs to no session."""
    successor: bool = False
    """Its sender took the name as a standby, so it expects what its predecessor was sent."""


class Poll(InSession):
    """It follows the data up to `seq` on the work lane, and asks whether all of that arrived."""

    seq: Number
    resends: Number


class Missing(InSession):
    """The answer to a poll if it did not."""

    seq: Number
    resends: Number


class Bye(InSession):
    leaving: bool = True
    """If not, the sender runs on, but has given the receiver up."""


class ControlBatch(_Packet, tag="Notes"):
    """Control frames. They need no session, since recovery resends and expects repeats."""

    frames: Frames


class Ask(_Packet):
    """Sent to a domain's name, for the shares of its nodes. It needs no session."""

    version: Number


class Part(_Packet):
    """Part `index` of `count`, of something that is too long for one packet."""

    whole: Number
    index: Number
    count: Number
    data: bytes


class ControlPart(Part, tag="NotePart"):
    """The whole is a control frame."""


class DataPart(Part):
    """The whole is a `Data` packet, numbered before the wire's limit fell below its size."""


Packet = Data | Beat | Poll | Missing | Bye | Ask | ControlBatch | ControlPart | DataPart


class _Envelope(Struct, array_like=True, gc=False):
    version: Annotated[int, Meta(ge=WIRE_VERSION, le=WIRE_VERSION)]
    packet: Packet


class Header(Struct, array_like=True):
    """What can be read of a packet of any version."""

    version: int
    packet: Raw = Raw()


_encode = msgpack.Encoder().encode
decode = msgpack.Decoder(_Envelope).decode

REFUSAL = _encode((WIRE_VERSION,))
QUESTION = _encode((1, ("Beat", ("", 0), None, 0, True)))
"""Version 1 sends no refusal, but it shows itself by answering this. Other versions ignore it."""


def header_of(data: bytes) -> Header | None:
    try:
        return msgpack.decode(data, type=Header)
    except UNDECODABLE:
        return None


def encode(packet: Packet) -> bytes:
    return _encode((WIRE_VERSION, packet))
