"""Turns any number of waits into a graph that a person can read.

Only actors in waits appear. Like waiters fold into crowds, and whatever is then past the limit
folds into one node for each domain. The knots that hold up the most calls are the last to fold.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from itertools import chain
from typing import Literal

import networkx as nx
from msgspec.structs import replace

from unknot.actors.api.activity import ActorInfo
from unknot.actors.api.snapshot import RecoveryInfo, WaitInfo
from unknot.core.address import domain_of, parse
from unknot.dashboard import bystanders
from unknot.dashboard.situation import Cycle, Pair, Situation, pairs
from unknot.dashboard.view import Graph, Link, Node, Role
from unknot.journal.phrases import clipped, counted, duration, listed

MAX_NODES = 24
MAX_LINKS = 80
MAX_DOMAINS = 6
_ROOM_FOR_KNOTS = 4
"""Actors in the knots after the first. The rest of the room is for those who wait behind."""
_ROOM_FOR_QUEUES = 18
"""The most awaited actors come before anyone's waiters, of whom one queue may have hundreds."""
_MAX_IDLE_DOMAINS = 4
_LEAST_CROWD = 3
_OTHER_DOMAINS = "other domains"
"""No name holds a space, so neither this nor the id of a folded node can be a user's."""

_ROLES: tuple[Role, ...] = ("plain", "bystander", "knot", "victim")
_DOING = {"aborting": "abort", "claiming": "claim", "asking": "token"}
_PHASES = (*_DOING, "escalated")


def draw(
    situation: Situation,
    waits: list[WaitInfo],
    knots: list[Cycle],
    victim: Pair | None,
    drawn: Container[str],
) -> Graph:
    """The picture of these waits.

    `drawn` has the actors of the picture before. They stay in it for as long as they wait.
    """
    # Recoveries wait for nodes, and the picture has one box for all the nodes of a domain.
    recoveries = [
        replace(each, waiting_for=tuple(map(domain_of, each.waiting_for)))
        for each in situation.recoveries()
    ]
    interlock = tuple(map(domain_of, situation.interlock()))
    web = _Web(waits, knots, victim, drawn)
    queues = {each.address: each for sample in situation.samples() for each in sample.actors}
    awaited = (name for each in recoveries for name in (each.domain, *each.waiting_for))
    # Beyond those in knots, domains go by name. Any order by load would change at each refresh.
    knotted = (parse(name).domain for name in chain(*knots, web.order[:1]))
    others = sorted({*(parse(name).domain for name in web.order), *awaited})
    involved = list(dict.fromkeys(chain(interlock, knotted, others)))
    shown = involved[:MAX_DOMAINS]
    if len(everyone := sorted({*involved, *situation.domains()})) <= _MAX_IDLE_DOMAINS:
        shown = everyone
    box = defaultdict(lambda: _OTHER_DOMAINS, {name: name for name in shown})
    groups = web.fold(box)
    nodes = [web.node(node_id, members, box, queues) for node_id, members in groups.items()]
    links = web.links({member: node_id for node_id, each in groups.items() for member in each})
    more_nodes, more_links = _recoveries(recoveries, interlock, situation, box)
    return Graph(
        domains=sorted({*shown, *(node.domain for node in nodes + more_nodes)}),
        nodes=nodes + more_nodes,
        links=links[:MAX_LINKS] + more_links,
        links_omitted=len(links[MAX_LINKS:]),
    )


class _Web:
    """Who waits for whom, actor by actor."""

    def __init__(
        self, waits: list[WaitInfo], knots: list[Cycle], victim: Pair | None, drawn: Container[str]
    ) -> None:
        self._victim = victim
        self._knotted = dict.fromkeys(pair for knot in knots for pair in pairs(knot))
        self._states: dict[str, Counter[str]] = defaultdict(Counter)
        # A knot's waits are drawn even if they are in another process, or no sample caught them.
        self._waits: dict[Pair, list[WaitInfo]] = {pair: [] for pair in self._knotted}
        for wait in waits:
            self._states[wait.callee][wait.state] += 1
            # Nearly every turn was begun from outside, so those arrows would only hide the rest.
            if "/" in wait.caller or wait.state != "running":
                self._waits.setdefault((wait.caller, wait.callee), []).append(wait)
        self._name_remote_callers()
        self._graph: nx.DiGraph[str] = nx.DiGraph(list(self._waits))
        self._roles: dict[str, Role] = {**bystanders.parts(self._waits, knots)}
        self._in_full = _drawn_in_full(knots)
        others = self._most_awaited_first(drawn)
        self.order = list(dict.fromkeys(chain(self._in_full, self._roles, others)))

    def _name_remote_callers(self) -> None:
        """A callee's process knows only the caller's domain. A knot says which actor it is."""
        for caller, callee in self._knotted:
            own, nameless = self._waits[caller, callee], (parse(caller).domain, callee)
            if not own and (caller, callee) != self._victim and nameless in self._waits:
                own.append(self._waits[nameless].pop())
                if not self._waits[nameless]:
                    del self._waits[nameless]

    def _most_awaited_first(self, drawn: Container[str]) -> Iterable[str]:
        """A newcomer needs twice the waiters to displace an actor, so near ties do not flicker."""
        graph = self._graph

        def rank(name: str) -> tuple[float, str]:
            return -graph.in_degree(name) * (2 if name in drawn else 1), name

        callees = sorted(graph, key=rank)
        yield from (name for name in callees[:_ROOM_FOR_QUEUES] if graph.in_degree(name) > 1)
        for callee in callees:
            yield callee
            yield from sorted(graph.predecessors(callee), key=lambda it: (it not in drawn, it))

    def fold(self, box: dict[str, str]) -> dict[str, list[str]]:
        """The members of each node."""
        likeness = {name: self._likeness(name) for name in self.order}
        alike = Counter(likeness.values())
        ids = {name: it if alike[it] >= _LEAST_CROWD else name for name, it in likeness.items()}
        # In a full picture each domain has an equal share, so that no box grows as another shrinks.
        homes = {box[parse(name).domain] for name in ids}
        share = MAX_NODES // len(homes) - 1 if len(set(ids.values())) > MAX_NODES else MAX_NODES
        used: Counter[str] = Counter()
        groups: dict[str, list[str]] = {}
        for name, node_id in ids.items():
            home = box[parse(name).domain]
            is_knotted = self._roles.get(name) == "knot"
            has_room = len(groups) < MAX_NODES and (name in self._roles or used[home] < share)
            fits = node_id in groups or has_room
            used[home] += fits and node_id not in groups
            if is_knotted and (home == _OTHER_DOMAINS or not fits or name not in self._in_full):
                node_id = f"{home} knotted rest"
            elif home == _OTHER_DOMAINS or not fits:
                node_id = f"{home} rest"
            groups.setdefault(node_id, []).append(name)
        return groups

    def _likeness(self, name: str) -> str:
        """Shared by a domain's actors that wait for the same few, while nobody waits for them."""
        if "/" not in name or self._graph.in_degree(name):
            return name
        return clipped(" ".join([parse(name).domain, "for", *sorted(self._graph.successors(name))]))

    def node(
        self, node_id: str, members: list[str], box: dict[str, str], queues: dict[str, ActorInfo]
    ) -> Node:
        first = members[0]
        role = _strongest(self._roles.get(name, "plain") for name in members)
        running = held = 0
        for name in members:
            if (info := queues.get(name)) is not None:  # it counts tells, which are in no wait
                running, held = running + info.running, held + info.queued
            else:
                states = self._states[name]
                running += states["running"]
                held += states["queued"] + states["no room"] + states["held"]
        if len(members) > 1:
            running = 0  # a sample has the turns of only some of a crowd
        load = [
            f"{count:,} {word}" for count, word in ((running, "busy"), (held, "queued")) if count
        ]
        detail = " · ".join(load)
        kind: Literal["actor", "crowd", "callers"] = "actor"
        label, hint = parse(first).name, first
        if node_id != first:
            kind, hint = "crowd", listed(members)
            is_rest = node_id.endswith(" rest")
            label = f"{len(members):,} more" if is_rest else counted(len(members), "actor")
        elif "/" not in first:
            kind, label, detail = "callers", "callers", "in no actor"
            hint = f"Code in {first} that is in no actor, or in a process that is not recorded here"
        return Node(node_id, box[parse(first).domain], kind, role, label, detail, clipped(hint))

    def links(self, node_of: dict[str, str]) -> list[Link]:
        """The most telling come first."""
        bundles: dict[Pair, list[Pair]] = defaultdict(list)
        for caller, callee in self._waits:
            bundles[node_of[caller], node_of[callee]].append((caller, callee))
        links = [self._link(*ends, bundle) for ends, bundle in bundles.items()]
        return sorted(links, key=lambda link: _ROLES[::-1].index(link.role))

    def _link(self, source: str, target: str, bundle: list[Pair]) -> Link:
        waits = [wait for pair in bundle for wait in self._waits[pair]]
        calls = Counter(f"{wait.method} ({wait.state})" for wait in waits)
        what = listed([f"{n:,} × {call}" if n > 1 else call for call, n in calls.most_common()])
        who = " waits for ".join(bundle[0]) if len(bundle) == 1 else counted(len(waits), "wait")
        role = _strongest(map(self._role, bundle))
        label = f"×{len(waits):,}" if len(waits) > 1 else ""
        if role == "victim":
            label, what = "gives way", "one call is withdrawn" + (what and f", leaving {what}")
        return Link(
            source,
            target,
            role,
            presumed=bool(waits) and not any(wait.certain for wait in waits),
            label=label,
            hint=clipped(f"{who}: {what or 'known from its knot'}"),
        )

    def _role(self, pair: Pair) -> Role:
        if pair == self._victim:
            return "victim"
        if pair in self._knotted:
            return "knot"
        return "bystander" if pair[1] in self._roles else "plain"


def _drawn_in_full(knots: list[Cycle]) -> dict[str, None]:
    members = dict.fromkeys(knots[0] if knots else ())
    room = len(members) + _ROOM_FOR_KNOTS
    for knot in knots[1:]:
        if len(members) + len(knot) <= room:
            members.update(dict.fromkeys(knot))
    return members


def _strongest(roles: Iterable[Role]) -> Role:
    return max(roles, key=_ROLES.index)


def _recoveries(
    recoveries: list[RecoveryInfo], interlock: Cycle, situation: Situation, box: dict[str, str]
) -> tuple[list[Node], list[Link]]:
    """A node for each domain's recoveries, and a link to each domain that they wait for."""
    own: dict[str, list[RecoveryInfo]] = defaultdict(list)
    phases: dict[Pair, str] = {}
    for recovery in recoveries:
        if situation.is_broken(recovery) and recovery.domain not in situation.stalled():
            recovery = replace(recovery, phase="ending", waiting_for=())
        own[box[recovery.domain]].append(recovery)
        for other in recovery.waiting_for:
            phases.setdefault((box[recovery.domain], box[other]), recovery.phase)
    circle = [(box[one], box[other]) for one, other in pairs(interlock)]
    phases.update(dict.fromkeys(circle, "aborting"))
    links = [
        Link(
            f"{one} recovery",
            f"{other} recovery",
            "interlock" if (one, other) in circle else "recovery",
            presumed=False,
            label=_DOING.get(phase, ""),
            hint=clipped(f"A recovery in {one} is {phase}, and waits for {other}"),
        )
        for (one, other), phase in phases.items()
        if one != other
    ]
    stalled = {box[name] for name in (*situation.stalled(), *interlock)}
    names = dict.fromkeys(chain(own, *phases))
    return [
        _recovery_node(name, own[name], name in stalled, situation.now) for name in names
    ], links


def _recovery_node(domain: str, own: list[RecoveryInfo], stalled: bool, now: float) -> Node:
    phases = Counter(recovery.phase for recovery in own)
    phase = next((phase for phase in _PHASES if phase in phases), next(iter(phases), "awaited"))
    detail = f"{phases[phase]:,} {phase}" if phases[phase] > 1 else phase
    hint = listed([f"{count:,} {phase}" for phase, count in phases.items()]) or "None of its own"
    if stalled:
        age = now - min((recovery.since for recovery in own), default=now)
        detail = f"stuck for {duration(age)}" if own else "stuck"
    role: Role = "knot" if stalled else "plain"
    return Node(f"{domain} recovery", domain, "recovery", role, "recovery", detail, clipped(hint))
