"""A NATS server in virtual time, under the real links, claims and standbys."""

import asyncio
import contextvars
import itertools
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

from unknot.core.address import domain_of, is_spread_node
from unknot.core.errors import DomainUnreachable
from unknot.transport.nats import NatsTransport, link, standby, transport


class Bus:
    """Each process is known by the host in its URL. Packets between domains may be lost."""

    def __init__(self, rng, delay, loss, inside=nullcontext):
        """`inside(process)` is a block whose callbacks belong to that process."""
        self.rng, self.delay, self.loss, self.inside = rng, delay, loss, inside
        self.wires = []
        self.cut_off = set()
        self.frozen = {}
        """What has been sent to each frozen process."""

    def transport(self, process, dead_after):
        return NatsTransport(f"nats://{process}", dead_after=dead_after)

    def cut(self, process):
        self.cut_off.add(process)
        for wire in self.wires:
            if wire.process == process:
                wire.outage, wire.outage_began = "it is cut off", wire.loop.time()
                with self.inside(process):
                    wire.owner.on_disconnected()

    def freeze(self, process):
        """It says and hears nothing more, but the server keeps its subscriptions."""
        self.frozen[process] = []

    async def thaw(self, process):
        """It reads what was sent meanwhile, a little at a time."""
        while self.frozen[process]:
            self.frozen[process].pop(0)()
            await asyncio.sleep(1e-6)
        del self.frozen[process]

    def heal(self, process):
        self.cut_off.discard(process)
        for wire in list(self.wires):
            if wire.process == process:
                wire.outage = None
                with self.inside(process):
                    wire.owner.on_reconnected()

    def publish(self, source, peer, lane, packet, report_absence):
        if source.outage or source not in self.wires or source.process in self.frozen:
            return
        listeners = self._listeners(source, peer, lane)
        can_report = peer == source.domain or not ("~" in peer or peer == domain_of(source.domain))
        if report_absence and can_report and not listeners:
            self._deliver(source, source, lane, lambda: source.owner.on_absent(peer))
        for wire in listeners:
            if peer == source.domain:
                self._deliver(source, wire, lane, lambda w=wire: w.owner.on_own_name(packet))
            elif self.rng.random() >= self.loss:
                arrive = partial(wire.owner.on_packet, source.domain, lane, packet)
                if peer != wire.domain:
                    arrive = partial(wire.owner.on_packet_to_domain, source.domain, packet)
                self._deliver(source, wire, lane, arrive)

    def publish_as_domain(self, source, packet, report_absence):
        if source.outage or source not in self.wires:
            return
        domain = domain_of(source.domain)
        listeners = self._listeners(source, domain, "control")
        if report_absence and not listeners:
            self._deliver(source, source, "control", partial(source.owner.on_absent, source.domain))
        for wire in listeners:
            arrive = partial(wire.owner.on_own_name, packet)
            if wire.domain != domain:
                arrive = partial(wire.owner.on_packet_to_domain, domain, packet)
            self._deliver(source, wire, "control", arrive)

    def _listeners(self, source, name, lane):
        others = (wire for wire in self.wires if wire is not source and not wire.outage)
        return [wire for wire in others if name in wire.names[lane]]

    def _deliver(self, source, wire, lane, arrive):
        """In order from one connection to another, as NATS does, but the lanes race."""
        if wire.process in self.frozen:
            self.frozen[wire.process].append(arrive)
            return
        when = wire.loop.time() + self.delay * self.rng.uniform(0.1, 1)
        when = wire.latest[source, lane] = max(when, wire.latest.get((source, lane), 0) + 1e-8)
        with self.inside(wire.process):
            wire.loop.call_at(
                when,
                lambda: wire in self.wires and not wire.outage and arrive(),
                context=contextvars.Context(),
            )

    @contextmanager
    def in_place_of_nats(self):
        now = lambda: asyncio.get_running_loop().time()  # noqa: E731
        clock = SimpleNamespace(monotonic=now, time_ns=lambda: int(now() * 1e9) + 1)
        serials = itertools.count()
        tokens = SimpleNamespace(token_hex=lambda _: f"{self.rng.random():.3f}-{next(serials)}")
        wire = lambda *arguments, **options: _Wire(self, *arguments, **options)  # noqa: E731
        with ExitStack() as patches:
            for modules, name, stand_in in (
                ((link, standby), "NatsWire", wire),
                ((link,), "time", clock),
                ((standby, transport), "secrets", tokens),
            ):
                for module in modules:
                    patches.enter_context(mock.patch.object(module, name, stand_in))
            yield


class _Wire:
    max_packet = 2**20

    def __init__(self, bus, settings, domain, owner, lanes=("control", "work")):
        self.bus, self.domain, self.owner = bus, domain, owner
        self.names = {lane: [domain] * (lane in lanes) for lane in ("control", "work")}
        if is_spread_node(domain):
            self.names["control"].append(domain_of(domain))
        self.process = settings.servers[0].url.removeprefix("nats://").partition(":")[0]
        self.round_trip = 2 * bus.delay
        self.outage = None
        self.loop = asyncio.get_running_loop()
        self.latest = {}

    async def open(self):
        await asyncio.sleep(self.bus.delay * self.bus.rng.uniform(1, 6))
        if self.process in self.bus.cut_off:
            raise DomainUnreachable("it is cut off")
        self.bus.wires.append(self)

    def send(self, peer, lane, packet, *, report_absence=False):
        self.bus.publish(self, peer, lane, packet, report_absence)

    def send_as_domain(self, packet, *, report_absence=False):
        self.bus.publish_as_domain(self, packet, report_absence)

    def send_to_own_name(self, packet, *, report_absence=False):
        self.send(self.domain, "control", packet, report_absence=report_absence)

    async def close(self):
        if self in self.bus.wires:
            self.bus.wires.remove(self)
        await asyncio.sleep(self.bus.delay)
