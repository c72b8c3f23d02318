"""Which wait gives way.

These are pure functions. Only a wait that has not started is chosen. It is from the youngest chain
of the lowest priority, so the oldest chain gets through every knot and some job always finishes.
"""

from collections.abc import Iterable
from itertools import islice
from math import inf

from msgspec import Struct

from unknot.core.recovery import MAX_CLOCK_DIFFERENCE, ChainId, Node, NodeId, Step, Verdict
from unknot.policies.recovery.graph import (
    Knot,
    core_of,
    cycle_through,
    reduce,
    successors,
    way_round,
)

ROUNDS_BEFORE_ANOTHER = 3
"""A chain that has given way this often, and rebuilt the knot each time, is passed over."""
ROUNDS_BEFORE_THE_OLDEST = 64
"""After this many rounds even the oldest chain gives way, since nothing could finish otherwise."""

_MAX_TRIALS = 8
"""Each trial reduces the whole knot, so trying every wait of a large one would be quadratic."""

_Rank = tuple[int, float, str, int]
"""The priority, and then a value that grows with the chain's age. The lowest gives way."""


class Choice(Struct, frozen=True):
    """The victim that was chosen, and whether withdrawing it is futile."""

    verdict: Verdict
    futile: bool
    """The victim's chain has given way again and again, and called straight back."""


def choose_victim(knot: Knot) -> Choice | None:
    """Choose the wait to withdraw.

    Among the waits of the chain that gives way, prefer one whose removal dissolves the knot.
    """
    knot = core_of(knot)
    for node_id, node in knot.nodes.items():
        if node.kind == "held":  # it is let in, which costs nobody anything
            return Choice(verdict_on(knot, node_id), futile=False)
    nodes, ranks = knot.nodes, _ranks(knot)
    if not ranks:
        return None
    willing = _willing(knot, ranks)
    lowest = min(ranks[node_id] for node_id in willing or ranks)
    tied = [node_id for node_id in willing or ranks if ranks[node_id] == lowest]
    tied.sort(key=lambda node_id: -nodes[node_id].hops)  # the deeper a call, the less it undoes
    tied = _calls_from_outside(knot, tied) or tied
    trials = islice(_could_dissolve(knot, tied), _MAX_TRIALS) if len(tied) > 1 else ()
    victim = next((node_id for node_id in trials if _dissolves(knot, node_id)), tied[0])
    return Choice(verdict_on(knot, victim), futile=not willing)


def verdict_on(knot: Knot, victim: NodeId) -> Verdict:
    """The verdict that withdraws `victim` from this knot."""
    node = knot.nodes[victim]
    return Verdict(
        victim=victim,
        target=Step(node.address, node.method),
        cycle=cycle_through(knot, victim),
        retryable=len({each.chain for each in knot.nodes.values() if each.chain}) > 1,
    )


def _willing(knot: Knot, ranks: dict[NodeId, _Rank]) -> list[NodeId]:
    """The candidates that are left when the chains that keep calling back are passed over."""
    nodes = knot.nodes
    retrying = [node for node in nodes.values() if node.gave_way >= ROUNDS_BEFORE_ANOTHER]
    stubborn = {node.chain for node in retrying}
    willing = [node_id for node_id in ranks if nodes[node_id].chain not in stubborn]
    if not retrying or any(node.gave_way >= ROUNDS_BEFORE_THE_OLDEST for node in retrying):
        return willing
    oldest = {rank[0]: rank for rank in sorted(ranks.values())}
    contested = {nodes[node_id].priority for node_id in ranks if nodes[node_id].chain in stubborn}
    spared = {oldest[priority] for priority in contested}
    return [node_id for node_id in willing if ranks[node_id] not in spared]


def _ranks(knot: Knot) -> dict[NodeId, _Rank]:
    """The rank of each wait that has not started."""
    chained = [node for node in knot.nodes.values() if node.chain is not None]
    ages = _ages_by_clock(chained) or _ages_as_read(chained)
    return {
        node_id: (node.priority, -inf, "", 0)
        if node.chain is None
        else (node.priority, ages[node.chain], node.chain[0], -node.chain[1])
        for node_id, node in knot.nodes.items()
        if node.kind in ("queued", "lock")
    }


def _ages_by_clock(nodes: list[Node]) -> dict[ChainId | None, float] | None:
    """None if the domains' clocks disagree, or if a chain has no date."""
    ages: dict[ChainId | None, float] = {}
    clocks = []
    for node in nodes:
        if node.began is None:
            return None
        clocks.append(node.began / 1e6 + node.chain_age)
        # A request that was long on its way makes its chain look younger from there on.
        ages[node.chain] = max(-node.began, ages.get(node.chain, -inf))
    return ages if clocks and max(clocks) - min(clocks) <= MAX_CLOCK_DIFFERENCE else None


def _ages_as_read(nodes: Iterable[Node]) -> dict[ChainId | None, float]:
    """Ages are read at different times, so where one domain began two chains, its order decides."""
    by_age = sorted(nodes, key=lambda node: node.chain_age)
    read = {node.chain: node.chain_age for node in by_age if node.chain is not None}
    ages: dict[ChainId | None, float] = {}
    at_least: dict[str, float] = {}
    for origin, number in sorted(read, reverse=True):
        at_least[origin] = max(at_least.get(origin, 0.0), read[origin, number])
        ages[origin, number] = at_least[origin]
    return ages


def _calls_from_outside(knot: Knot, tied: list[NodeId]) -> list[NodeId]:
    """An outside party can be told why its call back failed, and answer without it."""
    nodes = knot.nodes
    links = (link for node in nodes.values() if node.is_outside for link in successors(node))
    calls = {call for link in links for call in successors(nodes[link])}
    return [node_id for node_id in tied if node_id in calls]


def _could_dissolve(knot: Knot, tied: list[NodeId]) -> list[NodeId]:
    """Unless a pool gives a waiter a choice, only a wait that is on every cycle can."""
    if any(node.kind == "slots" and len(node.edges) > 1 for node in knot.nodes.values()):
        return tied
    on_one_cycle = set(way_round(knot, tied[0]))
    return [node_id for node_id in tied if node_id in on_one_cycle]


def _dissolves(knot: Knot, victim: NodeId) -> bool:
    rest = {node_id: node for node_id, node in knot.nodes.items() if node_id != victim}
    return not reduce(rest, presumed=True)
