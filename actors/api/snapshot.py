"""A picture of this process's domains at one instant."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, cast

from msgspec import Struct

from unknot.actors.api.activity import ActorInfo, KindInfo, NodeInfo, StoreInfo, TurnInfo
from unknot.actors.api.long_turns import long_turns
from unknot.actors.api.meter import Meter, stores
from unknot.actors.assembly.runtime import DomainRuntime
from unknot.actors.border.inbound import HeldCall
from unknot.actors.border.outbound import RemoteCall
from unknot.actors.kernel.call import BLOCKED, QUEUED, Call
from unknot.actors.kernel.shared import SharedCall
from unknot.actors.kernel.wait import Wait
from unknot.actors.outside.call_backs import CallBack
from unknot.actors.waits.lock import LockWait
from unknot.core.address import domain_of, parse
from unknot.core.quotas import QuotaInfo, is_reserving
from unknot.core.recovery import Ticket
from unknot.core.terms import PublishedEnvelope, ResidualCapacity

WaitState = Literal[
    "queued", "no room", "running", "stopping", "sent", "held", "lock", "outside", "quota"
]


class WaitInfo(Struct, frozen=True):
    """`caller` waits for `callee`. A caller in no actor, or in another process, is a domain."""

    call_id: str
    caller: str
    callee: str
    method: str
    state: WaitState
    certain: bool


class RecoveryInfo(Struct, frozen=True):
    domain: str
    cycle: tuple[str, ...]
    ticket: Ticket | None
    phase: str
    waiting_for: tuple[str, ...]
    since: float


class Counters(Struct, frozen=True):
    actors: int
    completed: int
    queued: int
    pins: int
    deadlocks_broken: int
    escalations: int
    calls_lost: int
    messages_refused: int
    repeats_dropped: int
    control_messages: int
    control_bytes: int


class ExecutorInfo(Struct, frozen=True):
    """`capacity.account` adds up all the proposers."""

    address: str
    envelope: PublishedEnvelope
    capacity: ResidualCapacity


class FailedActor(Struct, frozen=True):
    """An actor that stopped for good at `since`, on an error of `error_type`."""

    address: str
    since: float
    error_type: str


class Snapshot(Struct, frozen=True):
    """This process's domains at one instant, from `Federation.snapshot`.

    Attributes:
        waits: Each call that somebody waits for, and each wait for a lock.
        recoveries: The knots that stand or are being broken.
        counters: The totals.
        executors: The figures of each executor.
        actors: The load of each actor that is at work or lately was, and of up to 50 idle ones.
            The most backed-up come first. A hosted actor is listed only while it has a queue.
        kinds: The totals of each hosted kind.
        stuck: Up to 20 turns that have stalled, or that have run for two minutes and for three
            times as long as is usual for their method. Those that wait for no other turn come
            first, and then those that hold up the most calls. `stuck_omitted` counts the others.
        slow: The 10 oldest of the other turns that have run for 5 s.
        stores: The domains that have or have had scheduled calls, or whose store is away or unread.
        nodes: Every node of each spread domain that runs here, with its share. All the rest is of
            this process's node alone, apart from the counts of scheduled calls.
        quotas: The use of each quota's window, and its waiters, by tenant.
        failed: The actors that a failure has stopped for good, the latest last. Each is listed
            until its address is spawned again.
    """

    waits: list[WaitInfo]
    recoveries: list[RecoveryInfo]
    counters: Counters
    executors: list[ExecutorInfo]
    actors: list[ActorInfo] = []
    kinds: list[KindInfo] = []
    stuck: list[TurnInfo] = []
    stuck_omitted: int = 0
    slow: list[TurnInfo] = []
    stores: list[StoreInfo] = []
    nodes: list[NodeInfo] = []
    quotas: list[QuotaInfo] = []
    failed: list[FailedActor] = []

    def to_mermaid(self) -> str:
        """The waits as a Mermaid flowchart, grouped by domain. Presumed waits are dotted."""
        ids: dict[str, str] = {}
        domains: dict[str, list[str]] = {}
        for name in (name for wait in self.waits for name in (wait.caller, wait.callee)):
            if name not in ids:
                ids[name] = f"n{len(ids)}"
                domains.setdefault(parse(name).domain, []).append(name)
        lines = ["flowchart LR"]
        for index, (domain, names) in enumerate(domains.items()):
            lines.append(f'  subgraph d{index}["{_escape(domain)}"]')
            lines += [f'    {ids[name]}["{_escape(name)}"]' for name in names]
            lines.append("  end")
        for wait in self.waits:
            arrow = "-->" if wait.certain else "-.->"
            label = _escape(f"{wait.method} ({wait.state})")
            lines.append(f'  {ids[wait.caller]} {arrow}|"{label}"| {ids[wait.callee]}')
        return "\n".join(lines)


def _escape(text: str) -> str:
    return "".join(char if char.isalnum() or char in " /.-" else f"#{ord(char)};" for char in text)


def take_snapshot(domains: list[DomainRuntime], meter: Meter) -> Snapshot:
    waits: dict[str, WaitInfo] = {}
    by_node = {domain.home.node: domain for domain in domains}
    for domain in domains:
        waits.update((info.call_id, info) for info in _local_waits(domain))
    for domain in domains:  # the caller's side knows who waits, so it has the last word
        for call in domain.outbound.calls.values():
            callee = by_node.get(call.peer)
            arrived = callee.inbound.vertex(call.key) if callee is not None else None
            if call.is_open():
                away: WaitState = "quota" if is_reserving(call.kind, call.method) else "sent"
                waits[call.key] = _info(domain, call, _state(arrived) if arrived else away)
    recoveries = [
        RecoveryInfo(
            domain.name,
            tuple(step.address for step in case.cycle()),
            case.ticket,
            case.phase or ("escalated" if case.escalation else "detected"),
            case.waiting_for,
            case.opened,
        )
        for domain in domains
        if not domain.home.halted
        for case in domain.watcher.detector.recoveries()
    ]
    executors = [
        ExecutorInfo(
            address,
            executor.envelope.publish(domain.home.time()),
            executor.capacity(None, domain.home.time()),
        )
        for domain in domains
        for address, executor in domain.admission.executors().items()
    ]
    quotas = [each for domain in domains for each in domain.admission.quotas()]
    knotted = {address for recovery in recoveries for address in recovery.cycle}
    activity = *meter.read(domains), *long_turns(domains, knotted), stores(domains)
    return Snapshot(
        list(waits.values()),
        recoveries,
        count(domains),
        executors,
        *activity,
        nodes(domains),
        quotas,
        failed=failed_actors(domains),
    )


def failed_actors(domains: list[DomainRuntime]) -> list[FailedActor]:
    """An actor whose address has moved to another node has been started afresh there."""
    found = (
        FailedActor(address, *failure)
        for domain in domains
        for address, failure in domain.directory.failed.items()
        if not domain.home.halted and domain.placement.owns(address)
    )
    return sorted(found, key=lambda each: each.since)


def nodes(domains: list[DomainRuntime]) -> list[NodeInfo]:
    found = []
    for domain in domains:
        shares = domain.placement.shares
        for index, member in enumerate(() if domain.home.halted else shares.members):
            share = shares.owners.count(index), member.node == domain.home.node, shares.version
            found.append(NodeInfo(domain.name, member.node, member.state, *share))
    return found


def count(domains: list[DomainRuntime]) -> Counters:
    tally = sum((domain.home.events.counts for domain in domains), Counter[str]())
    live = [domain for domain in domains if not domain.home.halted]
    return Counters(
        actors=sum(len(domain.directory) for domain in domains),
        completed=sum(domain.directory.turns_completed() for domain in domains),
        queued=sum(domain.directory.calls_queued() for domain in domains),
        pins=sum(domain.watcher.detector.mode.pin_count() for domain in live),
        deadlocks_broken=tally["deadlock.broken"],
        escalations=tally["recovery.escalated"],
        calls_lost=tally["call.lost"],
        messages_refused=tally["messages_refused"],
        repeats_dropped=tally["repeats_dropped"],
        control_messages=tally["control_messages"],
        control_bytes=tally["control_bytes"],
    )


def _local_waits(domain: DomainRuntime) -> Iterator[WaitInfo]:
    for trip in domain.outside.waits:
        if trip.owner is not None and trip.is_open():
            caller, certain = trip.owner.address or domain.name, _is_certain(domain, trip)
            yield WaitInfo(trip.key, caller, trip.label, "call", "outside", certain)
    for reply in domain.inbound.replies():
        if reply.held is not None:
            yield _info(domain, reply.held, "held")
    for mailbox in domain.directory.mailboxes():
        if mailbox.is_idle():
            continue
        for call in (*mailbox.turns(), *mailbox.waiting(), *mailbox.parked()):
            if call.is_open() and not isinstance(call.reply, SharedCall):
                yield _info(domain, call, _state(call))
            for wait in call.waits or ():
                if isinstance(wait, LockWait) and wait.is_open():
                    yield _lock_info(domain, call, wait)


def _state(call: Call | HeldCall) -> WaitState:
    if isinstance(call, HeldCall):
        return "held"
    if call.parking is not None:
        return cast(WaitState, call.parking.status)
    return "queued" if call.state is QUEUED else "no room" if call.state is BLOCKED else "running"


def _info(domain: DomainRuntime, call: Call | RemoteCall | HeldCall, state: WaitState) -> WaitInfo:
    key = domain.view.key_of(call)
    caller = (call.owner and call.owner.address) or domain_of(key.partition(":")[0])
    return WaitInfo(key, caller, call.address, call.method, state, _is_certain(domain, call))


def _lock_info(domain: DomainRuntime, turn: Call, wait: LockWait) -> WaitInfo:
    holders = (part.owner.address for part in wait.lock.holders if part.owner is not None)
    holder = next(holders, "") or domain.name
    key = domain.view.key_of(wait)
    return WaitInfo(key, turn.address, holder, wait.method, "lock", _is_certain(domain, wait))


def _is_certain(domain: DomainRuntime, wait: Wait) -> bool:
    turn = wait.owner
    if not isinstance(turn, Call):
        return not (isinstance(turn, CallBack) and turn.joined_at)
    return domain.view.is_certain(wait, turn)
