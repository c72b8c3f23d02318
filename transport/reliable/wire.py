"""What a reliable link needs from the network under it, and the timing of its heartbeats."""

from typing import Literal, Protocol

from msgspec import Struct

Lane = Literal["work", "control"]


class Wire(Protocol):
    """A network that may lose, repeat, delay and reorder packets, but knows who sent each."""

    round_trip: float

    @property
    def max_packet(self) -> int: ...

    def send(self, peer: str, lane: Lane, packet: bytes) -> None: ...

    async def close(self) -> None: ...


class Heartbeat(Struct, frozen=True):
    """A peer is lost after `dead_after` seconds of silence, counted in `BEATS` heartbeats."""

    dead_after: float = 4.0

    @property
    def interval(self) -> float:
        return self.dead_after / BEATS


BEATS = 10
