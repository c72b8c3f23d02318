"""A network with seeded faults, under the same reliable link that runs over NATS."""

import asyncio
import contextvars
import itertools
import random

from unknot.core.address import domain_of, is_spread_node
from unknot.core.errors import ActorNotFound
from unknot.testing.faults import Faults
from unknot.transport.link import Receiver
from unknot.transport.reliable.link import ReliableLink
from unknot.transport.reliable.wire import Heartbeat, Lane


class SimulatedNetwork:
    """A transport that delays, loses and repeats packets as its `Faults` say."""

    def __init__(self, faults: Faults, rng: random.Random, max_packet: int = 2**20) -> None:
        self.faults = faults
        self.max_packet = max_packet
        self.links: dict[str, ReliableLink] = {}
        self.known: set[str] = set()
        self._rng = rng
        self._incarnations = itertools.count(1)
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._context = contextvars.Context()

    async def attach(self, domain: str, receiver: Receiver) -> ReliableLink:
        if domain in self.links:
            raise ValueError(f"a domain named {domain!r} is already running: choose another name")
        self.known |= {domain, domain_of(domain)} if is_spread_node(domain) else {domain}
        wire = _Wire(self, domain)
        link = self.links[domain] = _Link(
            wire, str(next(self._incarnations)), receiver, Heartbeat()
        )
        return link

    def unplug(self, domain: str) -> None:
        for name in [each for each in self.links if domain_of(each) == domain]:
            self.links.pop(name).sever(tell_peers=False)

    def carry(self, sender: str, peer: str, lane: Lane, packet: bytes) -> None:
        faults, rng, now = self.faults, self._rng, self._loop.time() - self._began
        between = domain_of(sender), domain_of(peer)
        if any(partition.separates(*between, now) for partition in faults.partitions):
            return
        copies, arrival = 1, (sender, peer, lane, packet)
        if faults.until is None or now < faults.until:
            lost, repeated = rng.random() < faults.loss, rng.random() < faults.duplicate
            copies = 0 if lost else 1 + repeated
        for _ in range(copies):
            if delay := rng.uniform(*faults.delay):
                self._loop.call_later(delay, self._arrive, *arrival, context=self._context)
            else:
                self._loop.call_soon(self._arrive, *arrival, context=self._context)

    def _arrive(self, sender: str, peer: str, lane: Lane, packet: bytes) -> None:
        if (link := self.links.get(peer)) is not None:
            link.on_packet(sender, lane, packet)
        elif lane == "control":
            for node, link in list(self.links.items()):
                if is_spread_node(node) and domain_of(node) == peer:
                    link.on_packet_to_domain(sender, packet)


class _Wire:
    """One domain's way into the simulated network."""

    def __init__(self, network: SimulatedNetwork, domain: str) -> None:
        self.network = network
        self.max_packet = network.max_packet
        self.round_trip = 2 * network.faults.delay[1]
        self._domain = domain

    def send(self, peer: str, lane: Lane, packet: bytes) -> None:
        self.network.carry(self._domain, peer, lane, packet)

    async def close(self) -> None:
        link = self.network.links.get(self._domain)
        if link is not None and link.wire is self:
            del self.network.links[self._domain]


class _Link(ReliableLink):
    """A reliable link that refuses at once a domain which never existed."""

    wire: _Wire

    def send_work(self, peer: str, frame: bytes) -> None:
        if peer not in self.wire.network.known:  # as in process, where an app is first tried
            raise ActorNotFound(f"there is no domain named {peer!r}")
        super().send_work(peer, frame)
