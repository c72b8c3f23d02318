"""Detectors wired together by hand: no loop, no actors, and the test moves each message."""

from collections import deque

from msgspec.structs import replace

from unknot.core.events import Event
from unknot.core.lamport import LamportClock
from unknot.core.recovery import FIXED, Edge, Node
from unknot.policies.recovery.detector import Detector
from unknot.policies.recovery.effects import AskTurn, GiveWay, Send, Withdraw
from unknot.policies.recovery.settings import Recovery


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

    def node(self, key, window=None):
        return self.graph.get((self.domain, key))

    def reread(self, quoted):
        return self.node(quoted.key)

    def is_blocked(self, key):
        return True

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
        self.liars = {}
        """Domains that the test plays itself: each is given the sender and the message."""
        self.in_flight = deque()
        self.sent, self.events, self.withdrawn, self.told = [], [], [], []
        self.errors = deque()
        """Victims whose errors are on the work lane, which is the slower one here."""
        self.work_lane_is_open = True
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
                    self.errors.append(verdict.victim)
                case GiveWay(verdict):
                    self.told.append((domain, verdict.victim, self.pins(domain)))
                case AskTurn():
                    self.in_flight.append((domain, domain, effect))
                case Event():
                    self.events.append(effect)

    def notice(self, *domains):
        for (domain, key), each in list(self.graph.items()):
            if each.kind == "slots" and domain in (domains or self.detectors):
                self.apply(domain, self.detectors[domain].notice(key, self.now, from_turn=True))

    def give(self, sender, peer, message):
        """Deliver one message, and return what the peer answers at once."""
        if peer in self.liars:
            return self.liars[peer](sender, message)
        before = len(self.sent)
        if isinstance(message, AskTurn):
            return self.apply(peer, self.detectors[peer].take_turn(self.now))
        self.apply(peer, self.detectors[peer].receive(sender, message, self.now))
        return [message for _, _, message in self.sent[before:]]

    def run(self, seconds):
        end = self.now + seconds
        while True:
            while self.in_flight:
                self.give(*self.in_flight.popleft())
            while self.errors and self.work_lane_is_open:
                self.tell_caller(self.errors.popleft())
            ticks = [detector.next_tick() for detector in self.detectors.values()]
            self.now = min([end, *(tick for tick in ticks if tick is not None)])
            for domain, detector in self.detectors.items():
                self.apply(domain, detector.tick(self.now))
            if self.now == end and not (self.in_flight or (self.errors and self.work_lane_is_open)):
                return

    def tell_caller(self, victim):
        for (domain, key), each in list(self.graph.items()):
            edges = tuple(edge for edge in each.edges if (edge.domain, edge.key) != victim)
            if edges != each.edges:
                self.graph[domain, key] = replace(each, edges=edges)
                self.apply(domain, self.detectors[domain].gave_way(victim, self.now))

    def pins(self, domain=None):
        names = [domain] if domain else self.detectors
        return sum(self.detectors[name].mode.pin_count() for name in names)

    def count(self, kind):
        return sum(isinstance(message, kind) for _, _, message in self.sent)

    def seen(self, kind):
        return [event for event in self.events if event.kind == kind]
