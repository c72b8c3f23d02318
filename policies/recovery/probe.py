"""Collecting the part of the wait graph that a domain's suspects can reach.

The prober owns the searches in progress. Each domain is asked only about its own waits, and every
search ends: with all its answers, or after the timeout.
"""

from collections.abc import Callable, Iterable
from functools import partial

from unknot.policies.recovery.effects import WaitView
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.graph import successors
from unknot.policies.recovery.resend import Resender
from unknot.policies.recovery.trigger import Suspect
from unknot.policies.timers import TimerEntry
from unknot.transport.recovery import Fragment, Node, NodeId, Probe

MAX_SEARCHES = 64
MAX_NODES = 1_000_000

_WIDEN_AT_ROUND = 4
"""A path that keeps crossing borders costs a round trip for each step. From this round on, ask
about all the domain's outgoing calls at once."""


class Search:
    """One probe: all the suspects that were due, and what has been learned from them so far."""

    def __init__(self, search_id: int, roots: list[Suspect], now: float) -> None:
        self.id = search_id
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
    """`review` is given each search when it ends, and before that whenever it is kept waiting."""

    def __init__(
        self,
        env: Environment,
        review: Callable[[Search, bool], None],
        still_due: Callable[[Suspect], bool],
    ) -> None:
        self._still_due = still_due
        self._env = env
        self._review = review
        self._due: dict[Suspect, None] = {}
        self._launch: TimerEntry | None = None
        self._launched_at = float("-inf")
        self._leading: Search | None = None
        self.searches: dict[int, Search] = {}

    def request(self, suspect: Suspect) -> None:
        self._due[suspect] = None
        self._plan_launch()

    def answer(self, sender: str, probe: Probe) -> None:
        nodes = fragment(self._env.view, self._env.domain, probe.keys, set())
        self._env.send(sender, Fragment(probe.id, probe.round, tuple(nodes), probe.stamp))

    def collect(self, sender: str, answer: Fragment) -> None:
        self._env.measure(sender, self._env.now - answer.stamp)
        search = self.searches.get(answer.id)
        if search is None or search.unanswered.pop((sender, answer.round), None) is None:
            return
        self._explore(search, self._absorb(search, sender, answer.nodes))
        if not search.unanswered:
            self._finish(search)

    def _plan_launch(self) -> None:
        """Suspects that fall due while a probe is out wait for it, and then share the next."""
        env = self._env
        busy = self._leading is not None or len(self.searches) >= MAX_SEARCHES
        if self._due and self._launch is None and not busy:
            when = max(env.now, self._launched_at + env.settings.probe_after / 2)
            self._launch = env.timers.at(when, self._start)

    def _start(self) -> None:
        env = self._env
        roots = list(filter(self._still_due, self._due))
        self._due.clear()
        self._launch = None
        if not roots:
            return
        search = Search(next(env.ids), roots, env.now)
        self._launched_at = env.now
        self._leading = self.searches[search.id] = search
        self._explore(search, [(env.domain, suspect.key) for suspect in search.roots])
        if search.unanswered:
            self._review_so_far(search)  # a knot inside this domain need not wait for answers
        else:
            self._finish(search)

    def _absorb(self, search: Search, domain: str, nodes: Iterable[Node]) -> list[NodeId]:
        """Add one domain's nodes, and return where they lead in other domains."""
        leads: list[NodeId] = []
        for node in nodes:
            if (domain, node.key) not in search.graph and len(search.graph) < MAX_NODES:
                search.graph[domain, node.key] = node
                search.asked.add((domain, node.key))
                leads += [target for target in successors(node) if target[0] != domain]
        return leads

    def _explore(self, search: Search, leads: list[NodeId]) -> None:
        env = self._env
        own = [key for domain, key in leads if domain == env.domain]
        leads += self._absorb(search, env.domain, fragment(env.view, env.domain, own, search.asked))
        if all(lead in search.asked for lead in leads):
            return
        search.round += 1
        if search.round == _WIDEN_AT_ROUND:
            leads += env.view.outbound()
        questions: dict[str, list[str]] = {}
        for lead in leads:
            if lead not in search.asked:
                search.asked.add(lead)
                questions.setdefault(lead[0], []).append(lead[1])
        for peer, keys in questions.items():
            search.unanswered[peer, search.round] = tuple(keys)
            env.send(peer, Probe(search.id, search.round, tuple(keys), env.now))
        if search.resender is not None:
            search.resender.stop()
        search.resender = Resender(
            env, env.timeout, partial(self._resend, search), partial(self._finish, search)
        )

    def _resend(self, search: Search) -> None:
        for (peer, round_number), keys in search.unanswered.items():
            self._env.send(peer, Probe(search.id, round_number, keys, self._env.now))
        self._review_so_far(search)
        self._let_next_start(search)

    def _review_so_far(self, search: Search) -> None:
        if len(search.graph) > search.reviewed_size:
            search.reviewed_size = len(search.graph)
            self._review(search, False)

    def _let_next_start(self, search: Search) -> None:
        if self._leading is search:
            self._leading = None
        self._plan_launch()

    def _finish(self, search: Search) -> None:
        del self.searches[search.id]
        if search.resender is not None:
            search.resender.stop()
        self._review(search, True)
        self._let_next_start(search)
