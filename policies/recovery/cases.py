"""The knots that a domain is part of, from when it finds them until they are gone.

The table owns the cases and their indexes. A knot that is found again keeps its case, and a case's
knot is not replaced while an attempt on it runs.
"""

from enum import StrEnum
from functools import partial
from math import inf

from msgspec.structs import replace

from unknot.core.events import DeadlockDetected, RecoveryEscalated
from unknot.core.recovery import Phases, Step, Ticket, Window
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.grace import GraceMemory
from unknot.policies.recovery.graph import Knot, cycle_through
from unknot.policies.recovery.probe import Search
from unknot.policies.recovery.reading import stands
from unknot.policies.recovery.trigger import Trigger


class Phase(StrEnum):
    """What the attempt to break a knot is doing."""

    IDLE = ""
    """No attempt is running."""
    QUEUED = "queued"
    """It waits for a turn of the domain actor (autonomous mode)."""
    DEFERRED = "deferred"
    """It waits for one of many other attempts to end (ticketed mode)."""
    ASKING = "asking"
    """It waits for the coordinator's token (coordinated mode)."""
    CLAIMING = "claiming"
    ABORTING = "aborting"


class Case:
    """One knot, as one domain follows it.

    `anchors` are the keys of its unstarted waits in that domain, by which it is recognised again.
    `roots` are the keys of its suspects, from which it is probed.
    """

    knot: Knot
    anchors: list[str]
    roots: list[str]
    last_seen: float
    window: Window | None
    """The window through which the knot was read."""

    def __init__(self, case_id: int, now: float, waiting: float, probing: float) -> None:
        self.id = case_id
        self.opened = now
        self.grace_began = now
        self.grace_ends = inf
        self.grace_timer: TimerEntry | None = None
        self.waiting = waiting
        self.probing = probing
        self.ticket: Ticket | None = None
        """Kept from one attempt to the next, so that the case grows older than its rivals."""
        self.confirmed = False
        """True once it is seen twice unchanged. One search can show a knot that never was."""
        self.reported = False
        self.escalation = ""
        self.phase = Phase.IDLE
        self.waiting_for: tuple[str, ...] = ()

    def cycle(self) -> tuple[Step, ...]:
        nodes = self.knot.nodes
        anchors = (node_id for node_id in nodes if nodes[node_id].kind in _ANCHOR_KINDS)
        start = min(anchors, key=lambda node_id: nodes[node_id].address)
        return cycle_through(self.knot, start)

    def phases(self, now: float) -> Phases:
        return Phases(self.waiting, self.probing, now - self.opened)


_ANCHOR_KINDS = ("queued", "held", "lock", "stop")


class CaseTable:
    """A domain's open cases."""

    def __init__(self, env: Environment, trigger: Trigger) -> None:
        self._env = env
        self._trigger = trigger
        self._suspects = trigger.suspects
        self._grace = GraceMemory(env)
        self.closed = 0
        self.by_id: dict[int, Case] = {}
        self._by_anchor: dict[str, Case] = {}
        self._by_root: dict[str, dict[Case, None]] = {}

    def record(self, knot: Knot, search: Search) -> Case | None:
        """None for a knot that this domain only waits behind, or is already acting on."""
        env = self._env
        own = [node for (domain, _), node in knot.nodes.items() if domain == env.domain]
        anchors = [node.key for node in own if node.kind in _ANCHOR_KINDS]
        roots = [node.key for node in own if node.key in self._suspects]
        if not anchors or not roots:
            return None
        case = next((self._by_anchor[key] for key in anchors if key in self._by_anchor), None)
        if case is None:
            changed_at = max(self._suspects[key].changed_at for key in roots)
            waiting = max(0.0, search.began - changed_at)
            case = Case(next(env.ids), env.now, waiting, env.now - search.began)
            self.by_id[case.id] = case
        elif case.phase:
            case.last_seen = env.now
            return None
        else:
            if search.began >= case.last_seen:
                case.confirmed = knot.nodes.keys() == case.knot.nodes.keys() and (
                    not knot.certain or _same_edges(knot, case.knot)
                )
            self._unindex(case)
        case.confirmed |= len(own) == len(knot.nodes)
        case.knot, case.anchors, case.roots, case.last_seen = knot, anchors, roots, env.now
        case.window = search.window and replace(search.window, samples=False)
        self._count_grace(case)
        self._index(case)
        return case

    def is_past_grace(self, case: Case) -> bool:
        return self._env.now >= case.grace_ends

    def has_had_grace(self, knot: Knot) -> bool:
        """Whether this domain has itself watched these presumed waits for `grace`."""
        own = (key for domain, key in knot.nodes if domain == self._env.domain)
        cases = (self._by_anchor[key] for key in own if key in self._by_anchor)
        began = min([self._grace.began(knot), *(case.grace_began for case in cases)])
        self._grace.remember(knot, began)
        return self._env.now >= self._grace.ends(knot, began)

    def note_broken(self, knot: Knot) -> None:
        if knot.certain:
            self._grace.waive_for_wide_joins(knot)

    def recovering_since(self, case: Case) -> float:
        """When the attempts on this knot began. It outlasts a case that is closed in vain."""
        suspects = [self._suspects[key] for key in case.roots if key in self._suspects]
        for suspect in suspects:
            if suspect.recovering_since is None:
                suspect.recovering_since = self._env.now
        return min((each.recovering_since or 0.0 for each in suspects), default=self._env.now)

    def rooted_at(self, key: str) -> list[Case]:
        return list(self._by_root.get(key, ()))

    def still_stands(self, case: Case) -> bool:
        """Whether this domain's own part of the knot is as it was."""
        env = self._env
        # The anchors are the quickest to read, and the likeliest to have gone.
        return all(env.view.node(key) is not None for key in case.anchors) and all(
            stands(env.view, node, epochs=False)
            for (domain, _), node in case.knot.nodes.items()
            if domain == env.domain
        )

    def standing(self) -> list[Case]:
        """The knots that still stand, and those whose abort is not yet acknowledged."""
        cases = self.by_id.values()
        return [case for case in cases if case.phase == Phase.ABORTING or self.still_stands(case)]

    def close(self, case: Case) -> None:
        if self.by_id.pop(case.id, None) is not None:
            self._unindex(case)
            self._env.timers.cancel(case.grace_timer)
            self.closed += 1

    def report(self, case: Case) -> None:
        if not case.reported:
            case.reported = True
            cycle = case.cycle()
            self._env.emit(
                DeadlockDetected,
                cycle=tuple(step.address for step in cycle),
                methods=tuple(step.method for step in cycle),
                certain=case.knot.certain,
            )

    def escalate(self, case: Case, reason: str) -> None:
        self.report(case)
        if case.escalation != reason:
            case.escalation = reason
            cycle = tuple(step.address for step in case.cycle())
            self._env.emit(RecoveryEscalated, cycle=cycle, reason=reason)

    def _count_grace(self, case: Case) -> None:
        timers = self._env.timers
        case.grace_began = min(case.grace_began, self._grace.began(case.knot))
        case.grace_ends = self._grace.ends(case.knot, case.grace_began)
        self._grace.remember(case.knot, case.grace_began)
        timers.cancel(case.grace_timer)
        if not case.knot.certain and self._env.now < case.grace_ends < inf:
            probe = partial(self._trigger.probe_soon, case.roots[0])
            case.grace_timer = timers.at(case.grace_ends, probe)

    def _index(self, case: Case) -> None:
        self._by_anchor.update(dict.fromkeys(case.anchors, case))
        for key in case.roots:
            self._by_root.setdefault(key, {})[case] = None

    def _unindex(self, case: Case) -> None:
        for key in case.anchors:
            if self._by_anchor.get(key) is case:
                del self._by_anchor[key]
        for key in case.roots:
            del self._by_root[key][case]
            if not self._by_root[key]:
                del self._by_root[key]


def _same_edges(one: Knot, other: Knot) -> bool:
    return all(node.edges == other.nodes[node_id].edges for node_id, node in one.nodes.items())
