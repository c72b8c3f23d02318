"""Works out all that the page shows of one situation."""

from collections import defaultdict
from collections.abc import Container, Iterable

from msgspec.structs import asdict, replace

from unknot.actors.api.activity import KindInfo, TurnInfo
from unknot.actors.api.snapshot import ExecutorInfo, WaitInfo
from unknot.core.address import parse
from unknot.core.terms import PublishedEnvelope, ResidualCapacity
from unknot.dashboard import bystanders, owed, verdicts
from unknot.dashboard.graph import draw
from unknot.dashboard.situation import Cycle, Pair, Situation, pairs
from unknot.dashboard.view import Executor, Moment, Requests
from unknot.events import DeadlockBroken, DeadlockDetected, RecoveryEscalated
from unknot.journal.phrases import counted
from unknot.journal.status import Knot, Part, Row, Turn

KnotEvent = DeadlockBroken | DeadlockDetected | RecoveryEscalated

MAX_EXECUTORS = 6
MAX_KNOTS = 10
MAX_STUCK = 20
_MAX_CALLS_OF_A_KNOT = 24
_MAX_METHODS = 6
_MAX_WAITS_BESIDE_A_KNOT = 100


def describe(
    situation: Situation, number: int, drawn: Container[str] = (), about: KnotEvent | None = None
) -> Moment:
    """One moment of the page.

    With `about`, that event's knot is drawn first, even if no sample caught it.
    """
    waits = situation.waits()
    knots, victim = situation.knots(waits), None
    if about is not None:
        knots = [knot for knot in knots if set(knot) != set(about.cycle)]
        if not isinstance(about, DeadlockBroken):
            knots.insert(0, about.cycle)
    found = verdicts.judge(situation, knots, len(waits))
    standing = _standing(situation, knots[:MAX_KNOTS], waits)
    own, behind = bystanders.stuck_turns(situation)
    stuck = [aged(turn, situation.now) for turn in own]
    stuck += [replace(aged(turn, situation.now), is_bystander=True) for turn in behind]
    cut = (len(knots) - MAX_KNOTS, "more knot"), (len(stuck) - MAX_STUCK, "more stuck turn")
    if isinstance(about, DeadlockBroken):
        found = [verdicts.of_break(about, len(knots)), *verdicts.troubles(situation, [])]
        knots, victim = [about.cycle, *knots], (about.cycle[-1], about.cycle[0])
    executors = _busiest(situation.executors())
    caveats = verdicts.caveats(situation, found[0].headline, len(executors))
    caveats += [f"Not listed: {counted(*each)}." for each in cut if each[0] > 0]
    table = _table(situation, bystanders.parts(((it.caller, it.callee) for it in waits), knots))
    if about is not None and len(waits) > _MAX_WAITS_BESIDE_A_KNOT:
        members = set(about.cycle)
        waits = [wait for wait in waits if wait.callee in members]
        caveats.append("Only the waits for this knot are drawn.")
    return Moment(
        id=number,
        time=situation.now,
        tone=found[0].tone,
        headline=found[0].headline,
        sentence=found[0].sentence,
        also=found[1:],
        caveats=caveats,
        graph=draw(situation, waits, knots, victim, drawn),
        actors=sum(sample.counters.actors for sample in situation.samples()),
        knots=len(knots),
        recoveries=situation.recovery_count(),
        broken=situation.broken,
        completed=situation.completed,
        standing=standing,
        stuck=stuck[:MAX_STUCK],
        slow=[aged(turn, now) for sample, now in situation.sampled() for turn in sample.slow],
        table=table,
        nodes=situation.nodes(),
        stores=owed.stores(situation),
        quotas=owed.quotas(situation),
        quotas_omitted=sum(sample.quotas_omitted for sample in situation.samples()),
        executors=executors,
    )


def _standing(situation: Situation, knots: list[Cycle], waits: list[WaitInfo]) -> list[Knot]:
    if not knots:
        return []
    between: dict[Pair, list[WaitInfo]] = defaultdict(list)
    for wait in waits:
        between[wait.caller, wait.callee].append(wait)
    began: dict[frozenset[str], float] = {}
    for recovery in sorted(situation.recoveries(), key=lambda each: each.since):
        began.setdefault(frozenset(recovery.cycle), recovery.since)

    def calls(caller: str, callee: str) -> list[WaitInfo]:
        """A callee's process knows only the caller's domain. It may hold bystanders' calls too."""
        nameless = [
            wait for wait in between[parse(caller).domain, callee] if wait.state != "running"
        ]
        if between[caller, callee] or len(nameless) != 1:
            return between[caller, callee]
        return [replace(nameless[0], caller=caller)]

    def standing(knot: Cycle) -> Knot:
        """Each step of the circle gets its share of the list, which one pool's calls could fill."""
        steps = dict.fromkeys(pairs(knot))
        share = max(1, _MAX_CALLS_OF_A_KNOT // len(steps))
        listed = [wait for step in steps for wait in calls(*step)[:share]][:_MAX_CALLS_OF_A_KNOT]
        age = situation.now - began.get(frozenset(knot), situation.now)
        return Knot(knot, age, listed, sum(len(calls(*step)) for step in steps) - len(listed))

    return list(map(standing, knots))


def aged(turn: TurnInfo, now: float) -> Turn:
    """The turn as an operator is told of it."""
    fields = asdict(turn)
    return Turn(age=now - fields.pop("since"), **fields)


def _table(situation: Situation, parts: dict[str, Part]) -> list[Row]:
    """Those in knots come first, then the most backed-up, then the busiest."""
    actors: dict[str, Row] = {}  # one that has just moved may be in two nodes' samples
    kinds: dict[str, list[tuple[KindInfo, float]]] = defaultdict(list)
    for sample, now in situation.stalest_first():
        for actor in sample.actors:
            age = None if actor.since is None else round(now - actor.since, 3)
            load = actor.turns_per_second, actor.running, actor.queued, age
            actors[actor.address] = Row(
                actor.address, *load, slots=actor.slots, part=parts.get(actor.address)
            )
        for kind in sample.kinds:
            kinds[kind.address].append((kind, now))
    rows = [*actors.values(), *map(_row_of_kind, kinds.values())]
    return sorted(
        rows, key=lambda row: (row.part != "knot", -row.queued, -row.turns_per_second, row.address)
    )


def _row_of_kind(parts: list[tuple[KindInfo, float]]) -> Row:
    """Nodes' loads add up, but each node counts the scheduled calls of the whole domain."""
    ages = [round(now - kind.since, 3) for kind, now in parts if kind.since is not None]
    newest = parts[-1][0]
    return Row(
        newest.address,
        turns_per_second=round(sum(kind.turns_per_second for kind, _ in parts), 3),
        running=sum(kind.running for kind, _ in parts),
        queued=sum(kind.queued for kind, _ in parts),
        oldest_turn=max(ages, default=None),
        active=sum(kind.active for kind, _ in parts),
        pending=owed.agreed([kind.pending for kind, _ in parts]),
        dead=newest.dead,
    )


def _busiest(executors: Iterable[ExecutorInfo]) -> list[Executor]:
    def trouble(info: ExecutorInfo) -> tuple[int, int, int]:
        account = info.capacity.account
        return account.missed, account.refused, account.accepted

    shown = sorted(executors, key=trouble, reverse=True)[:MAX_EXECUTORS]
    return list(map(executor_of, sorted(shown, key=lambda info: info.address)))


def executor_of(info: ExecutorInfo) -> Executor:
    """An executor's figures as the page shows them."""
    account = info.capacity.account
    # An account counts a request whose counter-offer was taken both as refused and as accepted.
    counts = account.accepted, account.refused - account.taken, account.taken, account.missed
    requests = Requests(
        *counts, account.on_time, account.failed, account.cancelled, account.evicted
    )
    return shown_executor(info.address, info.envelope, info.capacity, requests)


def shown_executor(
    address: str, envelope: PublishedEnvelope, capacity: ResidualCapacity | None, requests: Requests
) -> Executor:
    """An executor with only the slowest methods of its envelope."""
    slowest = sorted(envelope.methods.items(), key=lambda each: -each[1].p99)
    envelope = replace(envelope, methods=dict(slowest[:_MAX_METHODS]))
    return Executor(address, envelope, capacity, requests, None, len(slowest[_MAX_METHODS:]))
