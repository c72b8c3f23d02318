"""Collecting the part of the wait graph that a domain's suspects can reach.

The prober owns the searches in progress. A domain is believed only about its own waits. However a
peer answers, it cannot keep a search's findings from being reviewed, or a suspect from being
searched again.

Three things keep a search small:

- It first follows only one holder of each large pool, and starts again if anything looks stuck.
- After a knot has been broken, it reads a window of each turn's calls, and widens it if in vain.
- Once it has passed through several domains, it hands over to the next domain of a higher rank, so
  that the domains of a long ring do not each walk all of it.

A search that starts from `MAX_ROOTS` suspects is *full*. If a peer is slow to answer it, the next
search starts beside it. If the event loop is busy, the next one waits, since it would add load.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import blake2b
from itertools import islice

from unknot.core.recovery import ANY_WIDTH, Fragment, Node, NodeId, Probe, Window
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.graph import reduce, successors
from unknot.policies.recovery.reading import fragment, is_partial
from unknot.policies.recovery.resend import Resender
from unknot.policies.recovery.trigger import Suspect, Trigger

MAX_SEARCHES = 64
MAX_ROOTS = 512
"""How many suspects one search starts from. With more, it would hold the event loop for so long
that its probes timed out."""
MAX_NODES = 1_000_000
"""How many nodes a search takes from one domain, so that a flood leaves room for the others."""
FIRST_WIDTH = 8

_OVERLOADED_WHEN_LATE_BY = 0.02
"""A timer that fires this many seconds late shows that the event loop has too much to do."""
_WIDENING = 8
_ASK_ALL_AT_ROUND = 4
"""A path that keeps crossing borders costs a round trip for each step. In this round, ask about
all the domain's outgoing calls at once."""
_HAND_OVER_AFTER_DOMAINS = 4

Review = Callable[["Search", bool], None]
"""Is given a search when it ends (with True), and before that whenever it is kept waiting."""


class Search:
    """One walk of the wait graph, and what it has learned so far."""

    def __init__(self, search_id: int, now: float, review: Review, window: Window | None) -> None:
        self.id = search_id
        self.began = now
        self.review = review
        self.window = window
        self.roots: list[Suspect] = []
        self.graph: dict[NodeId, Node] = {}
        self.asked: set[NodeId] = set()
        self.sizes: Counter[str] = Counter()
        self.round = 0
        self.unanswered: dict[tuple[str, int], tuple[str, ...]] = {}
        self.found_knot = False
        self.partial = False
        """The window has left out some edge."""
        self.sampled = False
        self.may_hand_over = False
        self.handed_over = False
        self.reviewed_size = 0
        self.resender: Resender | None = None
        self.timer: TimerEntry | None = None

    def silent(self) -> list[str]:
        return list(dict.fromkeys(peer for peer, _ in self.unanswered))

    def is_full(self) -> bool:
        return len(self.roots) >= MAX_ROOTS

    def must_widen(self) -> bool:
        """A peer can always fill a window, so the widening has an end."""
        can_widen = self.window is not None and self.window.width < MAX_NODES
        return can_widen and self.partial and not self.found_knot and not self.unanswered

    def is_complete(self) -> bool:
        """Whether a knot that this search did not see is really gone."""
        return not (self.unanswered or self.partial or self.handed_over)


class Prober:
    """Runs a domain's searches, and answers other domains' probes."""

    def __init__(self, env: Environment, trigger: Trigger, review: Review) -> None:
        self._env = env
        self._trigger = trigger
        self._review = review
        self._shares_searches = env.settings.mode in ("ticketed", "coordinated")
        self._due: dict[Suspect, float] = {}
        """The suspects that wait for a search, and since when."""
        self._launch: TimerEntry | None = None
        self._next_launch_at = float("-inf")
        self._leading: Search | None = None
        self._searches: dict[int, Search] = {}
        self._look_ups: dict[int, Search] = {}

    def request(self, suspect: Suspect) -> None:
        self._due[suspect] = self._env.now
        self._plan_launch()

    def look_up(self, leads: list[NodeId], window: Window | None, review: Review) -> None:
        """Search from `leads` at once. The caller bounds how many of these it has running."""
        env = self._env
        search = Search(next(env.ids), env.now, review, window)
        self._look_ups[search.id] = search
        self._begin(search, leads)

    def stop(self, search: Search) -> None:
        """End a search with no further review."""
        self._searches.pop(search.id, None)
        self._look_ups.pop(search.id, None)
        self._env.timers.cancel(search.timer)
        if search.resender is not None:
            search.resender.stop()

    def answer(self, sender: str, probe: Probe) -> None:
        env, taken = self._env, []

        def take_over(key: str) -> bool:
            if probe.stood is not None and self._trigger.take_over(key, probe.stood):
                taken.append(key)
                return True
            return False

        offered = probe.stood is not None and self._shares_searches
        stop_at = take_over if offered and _rank(env.domain) > _rank(sender) else None
        nodes = tuple(fragment(env.view, env.domain, probe.keys, set(), probe.window, stop_at))
        env.send(sender, Fragment(probe.id, probe.round, nodes, probe.stamp, bool(taken)))

    def collect(self, sender: str, answer: Fragment) -> None:
        self._env.measure(sender, self._env.now - answer.stamp)
        search = self._searches.get(answer.id) or self._look_ups.get(answer.id)
        if search is None or search.unanswered.pop((sender, answer.round), None) is None:
            return
        search.handed_over |= answer.taken_over and search.may_hand_over
        self._explore(search, self._absorb(search, sender, answer.nodes))
        if not search.unanswered:
            self._finish(search)

    def _plan_launch(self) -> None:
        """Suspects that fall due while a probe is out wait for it, and then share the next."""
        env = self._env
        if self._due and self._launch is None and self._leading is None:
            when = max(env.now, self._next_launch_at)
            self._launch = env.timers.at(when, self._launch_due)

    def _launch_due(self) -> None:
        roots = list(islice(self._take_due(list(self._due)), MAX_ROOTS))
        self._launch = None
        if roots:
            self._next_launch_at = self._env.now + self._env.settings.probe_after / 2
            narrow = all(map(self._trigger.may_search_narrowly, roots))
            self._search_from(roots, FIRST_WIDTH if narrow else ANY_WIDTH, samples=True)

    def _take_due(self, suspects: list[Suspect]) -> Iterator[Suspect]:
        """Take them off the queue one at a time, and yield those that still need a search."""
        for suspect in suspects:
            del self._due[suspect]
            if self._trigger.still_due(suspect):
                yield suspect

    def _search_from(self, roots: list[Suspect], width: int, *, samples: bool) -> None:
        env = self._env
        if len(self._searches) >= MAX_SEARCHES:
            self._abandon(max(self._searches.values(), key=lambda search: search.round))
        search_id = next(env.ids)
        # Each search looks through another window, so calls that are not stuck cannot fill it.
        window = Window(width, _scatter(search_id) if width < ANY_WIDTH else 0, samples)
        search = Search(search_id, env.now, self._review, window)
        search.roots = roots
        search.may_hand_over = self._shares_searches and all(
            map(self._trigger.may_hand_over, roots)
        )
        self._leading = self._searches[search.id] = search
        self._begin(search, [(env.domain, suspect.key) for suspect in roots])

    def _begin(self, search: Search, leads: list[NodeId]) -> None:
        self._explore(search, leads)
        if search.unanswered:
            self._set_timer(search)
            self._review_so_far(search)  # a knot inside this domain need not wait for answers
        else:
            self._finish(search)

    def _absorb(self, search: Search, domain: str, nodes: Sequence[Node]) -> list[NodeId]:
        """Add one domain's nodes, and return where they lead in other domains."""
        leads: list[NodeId] = []
        size = search.sizes[domain]
        for node in nodes:
            if (domain, node.key) not in search.graph and size < MAX_NODES:
                size += 1
                search.graph[domain, node.key] = node
                search.asked.add((domain, node.key))
                leads += [target for target in successors(node) if target[0] != domain]
        search.sizes[domain] = size
        search.partial |= is_partial(nodes, search.window)
        if search.window is not None and search.window.samples:
            search.sampled |= any(node.sampled for node in nodes)
        return leads

    def _explore(self, search: Search, leads: list[NodeId]) -> None:
        env = self._env
        if own := [key for domain, key in leads if domain == env.domain]:
            nodes = fragment(env.view, env.domain, own, search.asked, search.window)
            leads = leads + self._absorb(search, env.domain, nodes)
        if all(lead in search.asked for lead in leads):
            return
        search.round += 1
        if search.round == _ASK_ALL_AT_ROUND and search.roots and not search.partial:
            leads += env.view.outbound()
        questions: dict[str, list[str]] = {}
        for lead in leads:
            if lead not in search.asked:
                search.asked.add(lead)
                questions.setdefault(lead[0], []).append(lead[1])
        for peer, keys in questions.items():
            search.unanswered[peer, search.round] = tuple(keys)
            self._ask(search, peer, search.round)
        if search.resender is not None:
            search.resender.stop()
        resend, give_up = partial(self._resend, search), partial(self._finish, search)
        search.resender = Resender(env, search.silent(), resend, give_up)

    def _ask(self, search: Search, peer: str, round_number: int) -> None:
        env, stood = self._env, None
        if search.roots and search.may_hand_over and len(search.sizes) >= _HAND_OVER_AFTER_DOMAINS:
            stood = env.now - max(suspect.changed_at for suspect in search.roots)
            # This takes time to get there, and the peer's search took time to get here.
            stood += min(env.round_trip([each]) for each in search.sizes if each != env.domain)
        keys = search.unanswered[peer, round_number]
        env.send(peer, Probe(search.id, round_number, keys, env.now, search.window, stood))

    def _resend(self, search: Search) -> None:
        for peer, round_number in search.unanswered:
            self._ask(search, peer, round_number)
        if not search.is_full():
            self._let_next_start(search)
        self._review_so_far(search)

    def _set_timer(self, search: Search) -> None:
        gap = self._env.settings.scan_interval / 2
        search.timer = self._env.after(gap, partial(self._taking_long, search))

    def _taking_long(self, search: Search) -> None:
        """A peer that answers at once, and always with new leads, causes no resend."""
        env = self._env
        late = env.now - search.timer.when if search.timer is not None else 0.0
        if not search.is_full() or late <= _OVERLOADED_WHEN_LATE_BY:
            self._let_next_start(search)
        if env.now - search.began < env.timeout(search.sizes if not search.roots else ()):
            self._set_timer(search)
            self._review_so_far(search)
        elif search.id in self._look_ups:
            self._finish(search)
        else:  # the path may really be that long, so the search goes on, but holds nobody up
            self._let_next_start(search)
            self._free_roots(search)

    def _free_roots(self, search: Search) -> None:
        for suspect in search.roots:
            self._trigger.probed(suspect, self._env.now - search.began, wasted=False)

    def _abandon(self, search: Search) -> None:
        self.stop(search)
        self._free_roots(search)

    def _review_so_far(self, search: Search) -> None:
        if len(search.graph) > search.reviewed_size and not self._restart_unsampled(search):
            search.reviewed_size = len(search.graph)
            search.review(search, False)

    def _let_next_start(self, search: Search) -> None:
        if self._leading is search:
            self._leading = None
        self._plan_launch()

    def _finish(self, search: Search) -> None:
        if self._restart_unsampled(search):
            return
        self.stop(search)
        if search.is_full():
            self._adopt_left_over(search)
            self._rest_after(search)
        search.review(search, True)
        if search.roots and search.window is not None and search.must_widen():
            self._search_from(search.roots, _WIDENING * search.window.width, samples=True)
        self._let_next_start(search)

    def _adopt_left_over(self, search: Search) -> None:
        """Count as roots the suspects that did not fit in this search, but that it has reached."""
        if search.is_complete():
            reached = [
                suspect
                for suspect, since in self._due.items()
                if since <= search.began and (self._env.domain, suspect.key) in search.graph
            ]
            search.roots += self._take_due(reached)

    def _rest_after(self, search: Search) -> None:
        """Pause for as long as the search took, so that attempts and turns get their share."""
        env = self._env
        if search is self._leading:  # if not, it took long and the next was allowed to start
            rest = min(env.now - search.began, env.settings.timeout)
            self._next_launch_at = max(self._next_launch_at, env.now + rest)

    def _restart_unsampled(self, search: Search) -> bool:
        """A pool that looks stuck may have another holder that is not."""
        if search.window is None or not search.sampled or not reduce(search.graph, presumed=True):
            return False
        self.stop(search)
        self._search_from(search.roots, search.window.width, samples=False)
        return True


def _rank(domain: str) -> bytes:
    """An order of domains that is unrelated to their order in a ring, whatever their names."""
    return blake2b(domain.encode(), digest_size=8).digest()


def _scatter(number: int) -> int:
    return number * 2654435761 % 2**32  # Knuth's multiplicative hash
