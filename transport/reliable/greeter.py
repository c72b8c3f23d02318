"""A standby's answer to a domain's peers. It owns their latest greetings, and opens no session.

A peer that hears it knows that the domain will be back, so it keeps its calls waiting.
"""

from unknot.transport.port import UNDECODABLE
from unknot.transport.reliable import packets
from unknot.transport.reliable.link import MAX_PEERS, ReliableLink
from unknot.transport.reliable.packets import Beat
from unknot.transport.reliable.wire import Wire


class Greeter:
    def __init__(self, wire: Wire, incarnation: str) -> None:
        self._wire = wire
        self._answer = packets.encode(Beat((incarnation, 0), None, 0, False, standby=True))
        self._greetings: dict[str, bytes] = {}

    def on_packet(self, sender: str, data: bytes) -> None:
        try:
            packet = packets.decode(data).packet
        except UNDECODABLE:  # the holder reports it
            return
        if isinstance(packet, Beat) and packet.wants_answer:
            self._wire.send(sender, "control", self._answer)
            if sender in self._greetings or len(self._greetings) < MAX_PEERS:
                self._greetings[sender] = packets.encode(packet)

    def pass_on(self, link: ReliableLink) -> None:
        """Let the new link answer at once, so that no peer waits for its own next try."""
        greetings, self._greetings = self._greetings, {}
        for sender, greeting in greetings.items():
            link.on_packet(sender, "control", greeting)
