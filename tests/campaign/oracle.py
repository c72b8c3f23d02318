"""An all-seeing wait graph, kept by the program itself. It shares no code with the detector.

Everything is an interval on one sequence of moments, so the graph can be rebuilt as it stood at any
moment. It is slow and plain on purpose.
"""

import math
from collections import defaultdict
from contextlib import contextmanager


class Span:
    def __init__(self, **facts):
        self.begin = self.end = math.inf
        self.end_time = math.inf
        vars(self).update(facts)

    def covers(self, moment):
        return self.begin <= moment < self.end


class Birth:
    """When a chain began. A real clock may move on while its first call is being sent."""

    def __init__(self, loop):
        self.earliest, self.latest = loop.time(), math.inf
        loop.call_soon(lambda: setattr(self, "latest", loop.time()))


class Activity:
    """A task of the program. `turn` is the activity that holds the slot."""

    def __init__(self, address, turn=None):
        self.address = address
        self.turn = turn or self
        self.waits = []
        self.born = None
        """For a turn, its chain's `Birth`. The oracle does not know that of a hook's chain."""


class Invocation:
    def __init__(self, kind, target, caller):
        self.kind, self.target, self.caller = kind, target, caller
        self.activity = Activity(target)
        self.run = Span()
        self.runs = 0
        self.wait = None
        self.yields = []


class Oracle:
    def __init__(self, specs, time):
        self.specs = {spec.address: spec for spec in specs}
        self.time = time
        self.moment = 0
        self.turns = defaultdict(list)
        self.pauses = defaultdict(list)
        self.holds = defaultdict(list)
        self.lock_waits = defaultdict(list)
        self.waits = []

    def open(self, span):
        self.moment += 1
        span.begin = self.moment
        return span

    def close(self, span):
        if span.end == math.inf:
            self.moment += 1
            span.end, span.end_time = self.moment, self.time()

    @contextmanager
    def during(self, span):
        try:
            yield self.open(span)
        finally:
            self.close(span)

    def waiting(self, activity, kind, on, **facts):
        wait = Span(activity=activity, kind=kind, on=on, **facts)
        activity.waits.append(wait)
        self.waits.append(wait)
        if kind == "lock":
            self.lock_waits[on].append(wait)
        return self.during(wait)

    def running(self, invocation):
        invocation.runs += 1
        self.turns[invocation.target].append(invocation)
        return self.during(invocation.run)

    def needs(self, node, moment):
        """What `node` waits for, and how many of those must finish."""
        if isinstance(node, Activity):
            waits = [wait for wait in node.waits if wait.covers(moment)]
            return waits, len(waits)
        if node.kind == "join":
            return [node.on], 1
        if node.kind == "lock":
            return self._lock_needs(node, moment)
        invocation = node.on
        if node.kind == "room":
            reading = invocation.reading.covers(moment)
            return ([invocation.caller], 1) if reading else ([], 0)
        if node.kind == "item" and sum(at <= moment for at in invocation.yields) > node.index:
            return [], 0
        if moment < invocation.run.begin:
            return self._slot_needs(invocation.target, moment)
        if invocation.run.covers(moment) and invocation.kind != "tell":
            return [invocation.activity], 1
        return [], 0

    def _slot_needs(self, address, moment):
        holders = [turn.activity for turn in self.turns[address] if turn.run.covers(moment)]
        if any(pause.covers(moment) for pause in self.pauses[address]):
            return holders, len(holders)
        return holders, len(holders) - self.specs[address].concurrency + 1

    def _lock_needs(self, wait, moment):
        holds = [hold for hold in self.holds[wait.on] if hold.covers(moment)]
        blockers = [hold.activity for hold in holds if hold.writes or wait.writes]
        if not wait.writes:
            blockers += [
                each for each in self.lock_waits[wait.on] if each.writes and each.covers(moment)
            ]
        return blockers, len(blockers)

    def on_deadlocked_cycle(self, wait, moment, without=()):
        """Whether `wait` could never finish and led back to itself, if `without` had finished."""
        if not wait.covers(moment):
            return False
        graph, frontier = {}, [wait]
        while frontier:
            if (node := frontier.pop()) not in graph:
                graph[node] = ([], 0) if node in without else self.needs(node, moment)
                frontier += graph[node][0]
        stuck = set(graph)
        while free := {
            node
            for node in stuck
            if sum(other not in stuck for other in graph[node][0]) >= graph[node][1]
        }:
            stuck -= free
        reached, frontier = set(), list(graph[wait][0]) if wait in stuck else []
        while frontier:
            if (node := frontier.pop()) in stuck and node not in reached:
                reached.add(node)
                frontier += graph[node][0]
        return wait in reached

    def was_ever_knotted(self, wait, until, without=()):
        moments = range(min(until, wait.end - 1), wait.begin - 1, -1)
        return any(self.on_deadlocked_cycle(wait, moment, without) for moment in moments)

    def unstarted_and_younger(self, than):
        """The waits of chains that began after `than`, each with the moment at which it started."""
        for wait in self.waits:
            born = wait.activity.turn.born
            if (
                born is not None
                and wait.kind in ("call", "item", "lock")
                and born.earliest > than.latest + 1e-5
            ):
                yield wait, math.inf if wait.kind == "lock" else wait.on.run.begin

    def knotted_now(self):
        return {wait for wait in self.waits if self.on_deadlocked_cycle(wait, self.moment)}
