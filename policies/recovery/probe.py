"""Collecting the part of the wait graph that a domain's suspects can reach."""

from collections.abc import Callable, Iterable
from functools import partial

from unknot.policies.recovery.desk import Desk, Resender
from unknot.policies.recovery.effects import WaitView
from unknot.policies.recovery.graph import successors
from unknot.policies.recovery.trigger import Suspect
from unknot.policies.timers import TimerEntry
from unknot.transport.recovery import Fragment, Node, NodeId, Probe

MAX_SURVEYS = 64
MAX_NODES = 1_000_000

_WIDEN_AT_ROUND = 4
"""A path that keeps crossing borders costs a round trip for each step. From this round on, ask
about all the domain's outgoing calls at once."""


class Survey:
    """One probe: all the suspects that were due, and what has been learned from them so far."""

    def __init__(self, survey_id: int, roots: list[Suspect], now: float) -> None:
        self.id = survey_id
        self.roots = roots
        self.began = now
        self.graph: dict[NodeId, Node] = {}
        self.asked: set[NodeId] = set()
        self.round = 0
        self.unanswered: dict[tuple[str, int], tuple[str, ...]] = {}
        self.found_knot = False
        self.reviewed_size = 0
        self.resender: Resender | None = None

    def silent(self) -> list[str]:
        return list(dict.fromkeys(peer for peer, _ in self.unanswered))


def fragment(view: WaitView, domain: str, keys: Iterable[str], seen: set[NodeId]) -> list[Node]:
    """The nodes of one domain that `keys` reach without leaving it, less those `seen`."""
    nodes = []
    frontier = [(domain, key) for key in keys]
    for node_id in frontier:
        if node_id not in seen:
            seen.add(node_id)
            if (node := view.node(node_id[1])) is not None:
                nodes.append(node)
                frontier += [target for target in successors(node) if target[0] == domain]
    return nodes


class Prober:
    """`review` is given each survey when it ends, and before that whenever it is kept waiting."""

    def __init__(
        self,
        desk: Desk,
        review: Callable[[Survey, bool], None],
        still_due: Callable[[Suspect], bool],
    ) -> None:
        self._still_due = still_due
        self._desk = desk
        self._review = review
        self._due: dict[Suspect, None] = {}
        self._launch: TimerEntry | None = None
        self._launched_at = float("-inf")
        self._leading: Survey | None = None
        self.surveys: dict[int, Survey] = {}

    def request(self, suspect: Suspect) -> None:
        self._due[suspect] = None
        self._plan_launch()

    def answer(self, sender: str, probe: Probe) -> None:
        nodes = fragment(self._desk.view, self._desk.domain, probe.keys, set())
        self._desk.send(sender, Fragment(probe.id, probe.round, tuple(nodes), probe.stamp))

    def collect(self, sender: str, answer: Fragment) -> None:
        self._desk.measure(sender, self._desk.now - answer.stamp)
        survey = self.surveys.get(answer.id)
        if survey is None or survey.unanswered.pop((sender, answer.round), None) is None:
            return
        self._explore(survey, self._absorb(survey, sender, answer.nodes))
        if not survey.unanswered:
            self._finish(survey)

    def _plan_launch(self) -> None:
        """Suspects that fall due while a probe is out wait for it, and then share the next."""
        desk = self._desk
        busy = self._leading is not None or len(self.surveys) >= MAX_SURVEYS
        if self._due and self._launch is None and not busy:
            when = max(desk.now, self._launched_at + desk.settings.probe_after / 2)
            self._launch = desk.timers.at(when, self._start)

    def _start(self) -> None:
        desk = self._desk
        roots = list(filter(self._still_due, self._due))
        self._due.clear()
        self._launch = None
        if not roots:
            return
        survey = Survey(next(desk.ids), roots, desk.now)
        self._launched_at = desk.now
        self._leading = self.surveys[survey.id] = survey
        self._explore(survey, [(desk.domain, suspect.key) for suspect in survey.roots])
        if survey.unanswered:
            self._review_so_far(survey)  # a knot inside this domain need not wait for answers
        else:
            self._finish(survey)

    def _absorb(self, survey: Survey, domain: str, nodes: Iterable[Node]) -> list[NodeId]:
        """Add one domain's nodes, and return where they lead in other domains."""
        leads: list[NodeId] = []
        for node in nodes:
            if (domain, node.key) not in survey.graph and len(survey.graph) < MAX_NODES:
                survey.graph[domain, node.key] = node
                survey.asked.add((domain, node.key))
                leads += [target for target in successors(node) if target[0] != domain]
        return leads

    def _explore(self, survey: Survey, leads: list[NodeId]) -> None:
        desk = self._desk
        own = [key for domain, key in leads if domain == desk.domain]
        leads += self._absorb(
            survey, desk.domain, fragment(desk.view, desk.domain, own, survey.asked)
        )
        if all(lead in survey.asked for lead in leads):
            return
        survey.round += 1
        if survey.round == _WIDEN_AT_ROUND:
            leads += desk.view.outbound()
        questions: dict[str, list[str]] = {}
        for lead in leads:
            if lead not in survey.asked:
                survey.asked.add(lead)
                questions.setdefault(lead[0], []).append(lead[1])
        for peer, keys in questions.items():
            survey.unanswered[peer, survey.round] = tuple(keys)
            desk.send(peer, Probe(survey.id, survey.round, tuple(keys), desk.now))
        if survey.resender is not None:
            survey.resender.stop()
        survey.resender = Resender(
            desk, desk.timeout, partial(self._resend, survey), partial(self._finish, survey)
        )

    def _resend(self, survey: Survey) -> None:
        for (peer, round_number), keys in survey.unanswered.items():
            self._desk.send(peer, Probe(survey.id, round_number, keys, self._desk.now))
        self._review_so_far(survey)
        self._step_aside(survey)

    def _review_so_far(self, survey: Survey) -> None:
        if len(survey.graph) > survey.reviewed_size:
            survey.reviewed_size = len(survey.graph)
            self._review(survey, False)

    def _step_aside(self, survey: Survey) -> None:
        if self._leading is survey:
            self._leading = None
        self._plan_launch()

    def _finish(self, survey: Survey) -> None:
        del self.surveys[survey.id]
        if survey.resender is not None:
            survey.resender.stop()
        self._review(survey, True)
        self._step_aside(survey)
