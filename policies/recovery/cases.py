"""The knots that a domain is part of, from first sight until they are gone."""

from unknot.policies.events import DeadlockDetected, RecoveryEscalated
from unknot.policies.recovery.desk import Desk
from unknot.policies.recovery.graph import Knot, cycle_through
from unknot.policies.recovery.pins import stands
from unknot.policies.recovery.probe import Survey
from unknot.policies.recovery.trigger import Suspect
from unknot.transport.recovery import Phases, Step, Ticket


class Case:
    """One knot, as one domain follows it. Its anchors are its unstarted waits in that domain."""

    knot: Knot
    anchors: list[str]
    roots: list[str]
    last_seen: float

    def __init__(self, case_id: int, now: float, waiting: float, probing: float) -> None:
        self.id = case_id
        self.opened = now
        self.waiting = waiting
        self.probing = probing
        self.ticket: Ticket | None = None
        """Kept from one attempt to the next, so that the case grows older than its rivals."""
        self.confirmed = False
        """Seen unchanged twice: fragments read at different times can show a false knot."""
        self.reported = False
        self.escalation = ""
        self.phase = ""
        """What the running attempt is doing, if there is one."""
        self.waiting_for: tuple[str, ...] = ()

    def cycle(self) -> tuple[Step, ...]:
        nodes = self.knot.nodes
        start = min(node_id for node_id in nodes if nodes[node_id].kind in _ANCHOR_KINDS)
        return cycle_through(self.knot, start)

    def phases(self, now: float) -> Phases:
        return Phases(self.waiting, self.probing, now - self.opened)


_ANCHOR_KINDS = ("queued", "lock", "stop")


class Casebook:
    def __init__(self, desk: Desk, suspects: dict[str, Suspect]) -> None:
        self._desk = desk
        self._suspects = suspects
        self.closed = 0
        self.cases: dict[int, Case] = {}
        self._by_anchor: dict[str, Case] = {}
        self._by_root: dict[str, dict[Case, None]] = {}

    def record(self, knot: Knot, survey: Survey) -> Case | None:
        """None for a knot that this domain only waits behind, or is already acting on."""
        desk = self._desk
        own = [node for (domain, _), node in knot.nodes.items() if domain == desk.domain]
        anchors = [node.key for node in own if node.kind in _ANCHOR_KINDS]
        roots = [node.key for node in own if node.key in self._suspects]
        if not anchors or not roots:
            return None
        case = next((self._by_anchor[key] for key in anchors if key in self._by_anchor), None)
        if case is None:
            changed_at = max(self._suspects[key].changed_at for key in roots)
            waiting = max(0.0, survey.began - changed_at)
            case = Case(next(desk.ids), desk.now, waiting, desk.now - survey.began)
            self.cases[case.id] = case
        elif case.phase:
            case.last_seen = desk.now
            return None
        else:
            if survey.began >= case.last_seen:
                case.confirmed = knot.nodes.keys() == case.knot.nodes.keys() and (
                    not knot.certain or _same_edges(knot, case.knot)
                )
            self._unindex(case)
        case.confirmed |= len(own) == len(knot.nodes)
        case.knot, case.anchors, case.roots, case.last_seen = knot, anchors, roots, desk.now
        self._index(case)
        return case

    def rooted_at(self, key: str) -> list[Case]:
        return list(self._by_root.get(key, ()))

    def still_stands(self, case: Case) -> bool:
        """Whether this domain's own part of the knot is as it was."""
        desk = self._desk
        return all(
            stands(desk.view, node, epochs=False)
            for (domain, _), node in case.knot.nodes.items()
            if domain == desk.domain
        )

    def standing(self) -> list[Case]:
        """The knots that still stand, and those whose abort is not yet acknowledged."""
        cases = self.cases.values()
        return [case for case in cases if case.phase == "aborting" or self.still_stands(case)]

    def close(self, case: Case) -> None:
        if self.cases.pop(case.id, None) is not None:
            self._unindex(case)
            self.closed += 1

    def report(self, case: Case) -> None:
        if not case.reported:
            case.reported = True
            cycle = case.cycle()
            self._desk.emit(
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
            self._desk.emit(RecoveryEscalated, cycle=cycle, reason=reason)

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
