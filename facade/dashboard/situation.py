"""What stands at one instant, pieced together from the records of one process or several."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from unknot.actors.api.snapshot import ExecutorInfo, RecoveryInfo, WaitInfo
from unknot.events import DeadlockBroken, Event, RecoveryInterlocked, RecoveryStalled
from unknot.journal.records import Sample

Cycle = tuple[str, ...]
Pair = tuple[str, str]

_MAX_BROKEN = 1024


def pairs(cycle: Cycle) -> list[Pair]:
    """Each member, with the one that it waits for."""
    return list(zip(cycle, cycle[1:] + cycle[:1], strict=True))


def domain_of(address: str) -> str:
    return address.partition("/")[0]


@dataclass
class Process:
    """One run of one journal. Adding `offset` to its times puts them on the common clock."""

    offset: float
    sample: Sample | None = None
    alarms: dict[str, float] = field(default_factory=dict)
    """When each stalled domain said so."""
    interlocks: dict[str, Cycle] = field(default_factory=dict)


class Situation:
    def __init__(self) -> None:
        self.processes: dict[int, Process] = {}
        self.now = 0.0
        self.completed = 0
        self.completed_at = 0.0
        self.broken = 0
        self.ended: set[str] = set()
        """Domains whose journals have ended, until a sample has them again."""
        self._broken_at: OrderedDict[frozenset[str], tuple[float, str]] = OrderedDict()

    def note_sample(self, process: Process, sample: Sample) -> None:
        last, process.sample = process.sample, sample
        self.ended.difference_update(sample.domains)
        if last is not None and sample.counters.completed > last.counters.completed:
            self.completed += sample.counters.completed - last.counters.completed
            self.completed_at = self.now
        # No event ends an alarm. It is over once the recoveries that raised it are.
        for domain, raised in list(process.alarms.items()):
            stands = any(r.domain == domain and r.since <= raised for r in sample.recoveries)
            if not stands and not sample.recoveries_omitted:
                del process.alarms[domain]
                process.interlocks.pop(domain, None)

    def note_end(self, source: int) -> None:
        if (last := self.processes.pop(source).sample) is not None:
            self.ended.update(set(last.domains).difference(self.domains()))

    def note_event(self, process: Process, event: Event) -> None:
        if isinstance(event, RecoveryStalled):
            process.alarms[event.domain] = event.time
        elif isinstance(event, RecoveryInterlocked):
            process.alarms.setdefault(event.domain, event.time)
            process.interlocks[event.domain] = event.domains
        elif isinstance(event, DeadlockBroken):
            self.broken += 1
            members = frozenset(event.cycle)
            self._broken_at[members] = event.time + process.offset, event.call_id
            self._broken_at.move_to_end(members)
            if len(self._broken_at) > _MAX_BROKEN:
                self._broken_at.popitem(last=False)

    def samples(self) -> Iterator[Sample]:
        return (each.sample for each in self.processes.values() if each.sample is not None)

    def domains(self) -> list[str]:
        return [domain for sample in self.samples() for domain in sample.domains]

    def stalled(self) -> list[str]:
        return sorted(domain for each in self.processes.values() for domain in each.alarms)

    def interlock(self) -> Cycle:
        circles = (
            circle for each in self.processes.values() for circle in each.interlocks.values()
        )
        return min(circles, default=())

    def executors(self) -> list[ExecutorInfo]:
        return [executor for sample in self.samples() for executor in sample.executors]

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
        """Each once, first those that hold up the most calls. A recovery can outlast its knot."""
        seen = {(wait.caller, wait.callee) for wait in waits}
        # Another process's sample may be older than the knot, and then says nothing of it.
        sampled_at = {
            name: each.sample.time + each.offset
            for each in self.processes.values()
            if each.sample is not None and not each.sample.waits_omitted
            for name in each.sample.domains
        }
        knots: dict[frozenset[str], Cycle] = {}
        for recovery in self.recoveries():
            dissolved = recovery.phase == "aborting" and any(
                sampled_at.get(domain_of(pair[0]), -math.inf) >= recovery.since and pair not in seen
                for pair in pairs(recovery.cycle)
            )
            if recovery.cycle and not dissolved and not self.is_broken(recovery):
                knots.setdefault(frozenset(recovery.cycle), recovery.cycle)
        held_up = Counter(wait.callee for wait in waits)
        return sorted(knots.values(), key=lambda knot: (-sum(held_up[name] for name in knot), knot))
