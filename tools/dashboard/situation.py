"""What stands at one instant, pieced together from the records of one process or several."""

import dataclasses
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from unknot import events
from unknot.actors.api.activity import NodeInfo, TurnInfo, is_held_up
from unknot.actors.api.snapshot import ExecutorInfo, FailedActor, RecoveryInfo, WaitInfo
from unknot.core.address import parse
from unknot.core.quotas import QuotaInfo
from unknot.core.tables import remember
from unknot.dashboard.strain import Decided, Queue, Strain
from unknot.journal.records import Record, Sample, Start
from unknot.policies.recovery.thrashing import REPEAT_AFTER

Cycle = tuple[str, ...]
Pair = tuple[str, str]

MISSES_COUNT_FOR = 60
"""Seconds for which a missed promise is news."""
_MAX_BROKEN = 1024
_BROKEN_IN_A_COPY = 64


def pairs(cycle: Cycle) -> list[Pair]:
    """Each member, with the one that it waits for."""
    return list(zip(cycle, cycle[1:] + cycle[:1], strict=True))


@dataclass
class Process:
    """One run of one journal. Adding `offset` to its times puts them on the common clock."""

    offset: float
    start: Start
    sample: Sample | None = None
    alarms: dict[str, float] = field(default_factory=dict)
    """When each stalled domain said so."""
    interlocks: dict[str, Cycle] = field(default_factory=dict)
    stalls: dict[str, TurnInfo] = field(default_factory=dict)
    """By address. Only for a run whose samples are not detailed, and so list no stuck turns."""
    taken: Counter[str] = field(default_factory=Counter)
    """Counter-offers taken, by executor. Also only for a run whose samples are not detailed."""
    nodes: dict[str, str] = field(default_factory=dict)
    """Its own node of each spread domain. It is kept after the node has stopped."""
    strain: Strain = field(default_factory=Strain)

    def node_of(self, domain: str) -> str:
        return self.nodes.get(domain, domain)

    def frozen(self) -> "Process":
        tables = self.alarms.copy(), self.interlocks.copy(), self.stalls.copy(), self.taken.copy()
        return Process(self.offset, self.start, self.sample, *tables, self.nodes, self.strain)

    def executors(self) -> Iterator[ExecutorInfo]:
        """The first release's accounts do not say how many counter-offers were taken."""
        for info in self.sample.executors if self.sample else ():
            if not self.start.detailed:
                account = info.capacity.account
                taken = min(self.taken[info.address], account.refused)
                account = replace(account, taken=taken)
                info = replace(info, capacity=replace(info.capacity, account=account))
            yield info

    def note_sample(self, sample: Sample) -> None:
        self.sample = sample
        self.strain = self.strain.after(sample, self.executors())
        self.nodes = self.nodes | {each.domain: each.node for each in sample.nodes if each.here}
        # No event ends an alarm. It is over once the recoveries that raised it are.
        for domain, raised in list(self.alarms.items()):
            stands = any(r.domain == domain and r.since <= raised for r in sample.recoveries)
            if not stands and not sample.recoveries_omitted:
                del self.alarms[domain]
                self.interlocks.pop(domain, None)
        if self.stalls:
            running = {wait.call_id for wait in sample.waits if wait.state == "running"}
            self.stalls = {at: turn for at, turn in self.stalls.items() if turn.call_id in running}

    def note_stall(self, event: events.TurnStalled) -> None:
        """The turn is found among the waits, by which a later sample shows that it has ended."""
        if self.start.detailed or self.sample is None:
            return
        calls = [wait for wait in self.sample.waits if wait.callee == event.address]
        queued = sum(wait.state != "running" for wait in calls)
        for wait in calls:
            if (wait.state, wait.method) == ("running", event.method):
                since = event.time - event.seconds
                turn = TurnInfo(wait.call_id, wait.callee, wait.method, since, queued, ())
                self.stalls[event.address] = turn
                return


@dataclass
class Situation:
    """The waits, knots and recoveries that stand now.

    `source` tells the journals of several processes apart. Records come in order of time.
    """

    processes: dict[int, Process] = field(default_factory=dict)
    now: float = 0.0
    completed: int = 0
    completed_at: float = 0.0
    broken: int = 0
    ended: set[str] = field(default_factory=set)
    """Domains whose journals have ended, until a sample has them again."""
    _broken_at: dict[frozenset[str], tuple[float, str]] = field(default_factory=dict)
    _misses: deque[tuple[int, int, str]] = field(
        default_factory=lambda: deque(maxlen=MISSES_COUNT_FOR)
    )
    """For each second that had some: the second, how many, and the latest's executor."""
    _thrashing: tuple[float, events.RecoveryThrashing] | None = None

    def frozen(self) -> "Situation":
        """A cheap copy that later records do not change."""
        return dataclasses.replace(
            self,
            processes={source: each.frozen() for source, each in self.processes.items()},
            ended=self.ended.copy(),
            _broken_at=dict(islice(reversed(self._broken_at.items()), _BROKEN_IN_A_COPY)),
            _misses=self._misses.copy(),
        )

    def move_to(self, time: float) -> None:
        """A quiet stretch's last sample is written late, and must not turn the clock back."""
        self.now = max(self.now, time)

    def note(self, record: Record, source: int, starts_at: float) -> None:
        """A `Start` is put at `starts_at` on the common clock, and its run follows from there."""
        if isinstance(record, Start):
            self.processes[source] = Process(starts_at - record.time, record)
        process = self.processes[source]
        self.move_to(record.time + process.offset)
        if isinstance(record, Sample):
            self._note_sample(process, record)
        elif isinstance(record, events.Event):
            self._note_event(process, record)

    def note_end(self, source: int) -> None:
        if (last := self.processes.pop(source).sample) is not None:
            self.ended.update(set(last.domains).difference(self.domains()))

    def count_afresh(self) -> None:
        self.completed = self.broken = 0

    def _note_sample(self, process: Process, sample: Sample) -> None:
        last = process.sample
        process.note_sample(sample)
        self.ended.difference_update(sample.domains)
        if last is not None and sample.counters.completed > last.counters.completed:
            self.completed += sample.counters.completed - last.counters.completed
            self.completed_at = self.now

    def _note_event(self, process: Process, event: events.Event) -> None:
        match event:
            case events.RecoveryStalled():
                process.alarms[event.domain] = event.time
            case events.RecoveryInterlocked():
                process.alarms.setdefault(event.domain, event.time)
                process.interlocks[event.domain] = event.domains
            case events.RecoveryThrashing():
                self._thrashing = self.now, event
            case events.TurnStalled():
                process.note_stall(event)
            case events.DelegationAccepted() if event.counter and not process.start.detailed:
                process.taken[event.address] += 1
            case events.DelegationMissed():
                second = int(self.now)
                is_same = self._misses and self._misses[-1][0] == second
                before = self._misses.pop()[1] if is_same else 0
                self._misses.append((second, before + 1, event.address))
            case events.DeadlockBroken():
                self.broken += 1
                broken = event.time + process.offset, event.call_id
                remember(self._broken_at, frozenset(event.cycle), broken, _MAX_BROKEN)

    def thrashing(self) -> events.RecoveryThrashing | None:
        """The last event of thrashing, until it is no longer repeated. No event ends it."""
        if self._thrashing is None or self.now - self._thrashing[0] > 2 * REPEAT_AFTER:
            return None
        return self._thrashing[1]

    def recent_misses(self) -> tuple[int, str]:
        """How many promises were missed of late, and where the latest was."""
        recent = [each for each in self._misses if each[0] > self.now - MISSES_COUNT_FOR]
        return sum(count for _, count, _ in recent), recent[-1][2] if recent else ""

    def sampled(self) -> Iterator[tuple[Sample, float]]:
        """Each process's latest sample, and the time now on that process's clock."""
        return (
            (each.sample, self.now - each.offset)
            for each in self.processes.values()
            if each.sample is not None
        )

    def stuck(self) -> list[TurnInfo]:
        """The stuck turns, on the common clock, in a snapshot's order, which puts causes first."""
        turns = [
            replace(turn, since=turn.since + process.offset)
            for process in self.processes.values()
            if process.sample is not None
            for turn in (*process.sample.stuck, *process.stalls.values())
        ]
        return sorted(
            turns, key=lambda turn: (is_held_up(turn.waits_for), -turn.queued, turn.since)
        )

    def failed(self) -> list[FailedActor]:
        """The actors that have stopped for good, on the common clock, the latest last."""
        actors = (
            replace(actor, since=actor.since + each.offset)
            for each in self.processes.values()
            for actor in (each.sample.failed if each.sample else ())
        )
        return sorted(actors, key=lambda actor: actor.since)

    def backed_up(self) -> list[Queue]:
        """The long queues, the longest first. The nodes' queues for a hosted kind add up."""
        queues: dict[str, Queue] = {}
        for each in self.processes.values():
            for address, calls, rate in each.strain.backed_up(self.now - each.offset):
                _, more, faster = queues.get(address, Queue(address, 0, 0.0))
                queues[address] = Queue(address, calls + more, rate + faster)
        return sorted(queues.values(), key=lambda queue: -queue.calls)

    def decided(self) -> dict[str, Decided]:
        """The last minute's requests to each executor and quota."""
        return {
            address: decided
            for each in self.processes.values()
            for address, decided in each.strain.decided(self.now - each.offset).items()
        }

    def paused_quotas(self) -> list[QuotaInfo]:
        """The paused quotas, with what is left of each one's pause, the longest first."""
        paused = (
            replace(quota, paused_for=left)
            for sample, now in self.sampled()
            for quota in sample.quotas
            if (left := quota.paused_for - max(0.0, now - sample.time)) > 0
        )
        return sorted(paused, key=lambda quota: -quota.paused_for)

    def stores_away(self) -> dict[str, float]:
        """For how long each domain, or node of a spread one, has been without its store."""
        return {
            each.node_of(store.domain): self.now - each.offset - store.away_since
            for each in self.processes.values()
            for store in (each.sample.stores if each.sample else ())
            if store.away_since is not None
        }

    def stalest_first(self) -> list[tuple[Sample, float]]:
        """As `sampled`. Where several nodes report one fact, the last of these is to be trusted."""

        def freshness(each: tuple[Sample, float]) -> tuple[bool, float]:
            sample, now = each
            return all(store.away_since is None for store in sample.stores), sample.time - now

        return sorted(self.sampled(), key=freshness)

    def nodes(self) -> list[NodeInfo]:
        """Each spread domain's nodes, by its newest shares. A node is `here` if it is recorded."""
        known = [node for sample in self.samples() for node in sample.nodes]
        recorded = {each.node for each in known if each.here}
        newest = {each.domain: each.version for each in sorted(known, key=lambda it: it.version)}
        current = {each.node: each for each in known if each.version == newest[each.domain]}
        return [replace(current[name], here=name in recorded) for name in sorted(current)]

    def modes(self) -> set[str]:
        return {each.start.mode for each in self.processes.values()}

    def is_alarmed(self) -> bool:
        return bool(self.stalled() or self.thrashing() or self.stuck() or self.stores_away())

    def samples(self) -> Iterator[Sample]:
        return (each.sample for each in self.processes.values() if each.sample is not None)

    def domains(self) -> list[str]:
        return [domain for sample in self.samples() for domain in sample.domains]

    def stalled(self) -> list[str]:
        return sorted({domain for each in self.processes.values() for domain in each.alarms})

    def interlock(self) -> Cycle:
        circles = (
            circle for each in self.processes.values() for circle in each.interlocks.values()
        )
        return min(circles, default=())

    def executors(self) -> list[ExecutorInfo]:
        return [executor for each in self.processes.values() for executor in each.executors()]

    def recovery_count(self) -> int:
        return sum(len(each.recoveries) + each.recoveries_omitted for each in self.samples())

    def wait_count(self) -> int:
        return sum(len(each.waits) + each.waits_omitted for each in self.samples())

    def recoveries(self) -> list[RecoveryInfo]:
        return [
            replace(recovery, since=recovery.since + process.offset)
            for process in self.processes.values()
            if process.sample is not None
            for recovery in process.sample.recoveries
        ]

    def waits(self) -> list[WaitInfo]:
        """Across processes, a caller's side knows who waits, and a callee's how far it has got."""
        joined: dict[str, WaitInfo] = {}
        for wait in (wait for sample in self.samples() for wait in sample.waits):
            if (other := joined.get(wait.call_id)) is not None:
                sent, received = (wait, other) if wait.state == "sent" else (other, wait)
                wait = replace(sent, state=received.state)
            joined[wait.call_id] = wait
        for _, call_id in self._broken_at.values():
            joined.pop(call_id, None)
        return list(joined.values())

    def is_broken(self, recovery: RecoveryInfo) -> bool:
        """Whether its knot has had a victim, which its domain may not have heard yet."""
        broken = self._broken_at.get(frozenset(recovery.cycle))
        return broken is not None and broken[0] >= recovery.since

    def knots(self, waits: list[WaitInfo]) -> list[Cycle]:
        """The knots, first those that hold up the most calls. A recovery can outlast its knot."""
        seen = {(wait.caller, wait.callee) for wait in waits}
        # Another process's sample may be older than the knot, and then says nothing of it.
        sampled_at = {node.domain: -math.inf for node in self.nodes() if not node.here}
        for each in self.processes.values():
            if (sample := each.sample) is not None:
                at = -math.inf if sample.waits_omitted else sample.time + each.offset
                sampled_at |= {name: min(at, sampled_at.get(name, at)) for name in sample.domains}
        knots: dict[frozenset[str], Cycle] = {}
        for recovery in self.recoveries():
            dissolved = recovery.phase == "aborting" and any(
                sampled_at.get(parse(pair[0]).domain, -math.inf) >= recovery.since
                and pair not in seen
                for pair in pairs(recovery.cycle)
            )
            if recovery.cycle and not dissolved and not self.is_broken(recovery):
                knots.setdefault(frozenset(recovery.cycle), recovery.cycle)
        held_up = Counter(wait.callee for wait in waits)
        return sorted(knots.values(), key=lambda knot: (-sum(held_up[name] for name in knot), knot))
