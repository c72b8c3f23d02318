"""Detectors wired together by hand: no loop, no actors, and the test moves each message."""

from collections import deque

from unknot.policies.events import Event
from unknot.policies.recovery.detector import Detector
from unknot.policies.recovery.effects import GiveWay, Send, Withdraw
from unknot.policies.recovery.settings import Recovery
from unknot.transport.clock import LamportClock
from unknot.transport.recovery import FIXED, Edge, Node


def node(key, kind, *targets, epoch=FIXED, **facts):
    """Targets are written "domain/key"."""
    edges = tuple(Edge(*target.split("/"), epoch) for target in targets)
    return Node(key, kind, edges, **{"address": key, "method": "run", **facts})


def ring(domains, size, prefix=""):
    """Turn i holds actor i, and waits for a call that is queued at actor i + 1."""
    graph = {}
    for i in range(size):
        here, after = domains[i % len(domains)], (i + 1) % size
        there = domains[after % len(domains)]
        for each in (
            node(f"{prefix}turn{i}", "turn", f"{there}/{prefix}call{after}"),
            node(f"{prefix}actor{i}", "slots", f"{here}/{prefix}turn{i}"),
            node(f"{prefix}call{i}", "queued", f"{here}/{prefix}actor{i}", chain=("x", i)),
        ):
            graph[here, each.key] = each
    return graph


class View:
    def __init__(self, graph, domain):
        self.graph, self.domain = graph, domain

    def node(self, key):
        return self.graph.get((self.domain, key))

    def progress(self, key):
        return 0 if (self.domain, key) in self.graph else None

    def completed(self, address):
        return 0

    def outbound(self):
        return [
            (edge.domain, edge.key)
            for (domain, _), each in self.graph.items()
            for edge in each.edges
            if domain == self.domain != edge.domain
        ]


class Rig:
    def __init__(self, graph, domains=("a", "b", "c"), **settings):
        self.graph, self.now = graph, 0.0
        self.detectors = {
            name: Detector(name, Recovery(**settings), View(graph, name), LamportClock())
            for name in domains
        }
        self.in_flight = deque()
        self.sent, self.events, self.withdrawn, self.told = [], [], [], []
        self.lose = lambda sender, peer, message: False

    def apply(self, domain, effects):
        for effect in effects:
            match effect:
                case Send(peer, message):
                    self.sent.append((domain, peer, message))
                    if not self.lose(domain, peer, message):
                        self.in_flight.append((domain, peer, message))
                case Withdraw(verdict):
                    self.withdrawn.append(verdict.victim)
                    del self.graph[verdict.victim]
                case GiveWay(verdict):
                    self.told.append((domain, verdict.victim, self.pins(domain)))
                case Event():
                    self.events.append(effect)

    def notice(self, *domains):
        for (domain, key), each in list(self.graph.items()):
            if each.kind == "slots" and domain in (domains or self.detectors):
                self.apply(domain, self.detectors[domain].notice(key, self.now, from_turn=True))

    def give(self, sender, peer, message):
        """Deliver one message, and return what the peer answers at once."""
        before = len(self.sent)
        self.apply(peer, self.detectors[peer].receive(sender, message, self.now))
        return [message for _, _, message in self.sent[before:]]

    def run(self, seconds):
        end = self.now + seconds
        while True:
            while self.in_flight:
                self.give(*self.in_flight.popleft())
            ticks = [detector.next_tick() for detector in self.detectors.values()]
            self.now = min([end, *(tick for tick in ticks if tick is not None)])
            for domain, detector in self.detectors.items():
                self.apply(domain, detector.tick(self.now))
            if self.now == end and not self.in_flight:
                return

    def pins(self, domain=None):
        names = [domain] if domain else self.detectors
        return sum(self.detectors[name].mode.pin_count() for name in names)

    def count(self, kind):
        return sum(isinstance(message, kind) for _, _, message in self.sent)

    def seen(self, kind):
        return [event for event in self.events if event.kind == kind]
