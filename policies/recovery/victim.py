"""Which wait gives way."""

from collections.abc import Iterable
from itertools import islice

from msgspec import Struct

from unknot.policies.recovery.graph import Knot, cycle_through, reduce, way_round
from unknot.transport.recovery import ChainId, Node, NodeId, Step, Verdict

ROUNDS_BEFORE_ANOTHER = 3
"""A chain that has given way this often, and rebuilt the knot each time, is passed over."""

_MAX_TRIALS = 32
"""Each trial reduces the whole knot, so trying every wait of a large one would be quadratic."""


class Choice(Struct, frozen=True):
    verdict: Verdict
    futile: bool
    """Every candidate has given way again and again, and called straight back."""


def choose_victim(knot: Knot) -> Choice | None:
    """Prefer a wait whose removal dissolves the knot, then low priority, then a young chain."""
    nodes = knot.nodes
    candidates = [node_id for node_id, node in nodes.items() if node.kind in ("queued", "lock")]
    if not candidates:
        return None
    stubborn = {node.chain for node in nodes.values() if node.gave_way >= ROUNDS_BEFORE_ANOTHER}
    willing = [node_id for node_id in candidates if nodes[node_id].chain not in stubborn]
    ages = _chain_ages(nodes.values())
    ranked = sorted(
        willing or candidates,
        key=lambda node_id: (nodes[node_id].priority, ages[nodes[node_id].chain], node_id),
    )
    trials = islice(_could_dissolve(knot, ranked), _MAX_TRIALS)
    victim = next((node_id for node_id in trials if _dissolves(knot, node_id)), ranked[0])
    verdict = Verdict(
        victim=victim,
        target=Step(nodes[victim].address, nodes[victim].method),
        cycle=cycle_through(knot, victim),
        retryable=len({node.chain for node in nodes.values() if node.chain}) > 1,
    )
    return Choice(verdict, futile=not willing)


def _chain_ages(nodes: Iterable[Node]) -> dict[ChainId | None, tuple[float, int]]:
    """Ages are read at different times, so where one domain began two chains, its order decides."""
    read = {node.chain: node.chain_age for node in nodes if node.chain is not None}
    ages: dict[ChainId | None, tuple[float, int]] = {None: (0.0, 0)}
    at_least: dict[str, float] = {}
    for origin, number in sorted(read, reverse=True):
        at_least[origin] = max(at_least.get(origin, 0.0), read[origin, number])
        ages[origin, number] = (at_least[origin], -number)
    return ages


def _could_dissolve(knot: Knot, ranked: list[NodeId]) -> list[NodeId]:
    """Unless a pool gives a waiter a choice, only a wait that is on every cycle can."""
    if any(node.kind == "slots" and len(node.edges) > 1 for node in knot.nodes.values()):
        return ranked
    on_one_cycle = set(way_round(knot, ranked[0]))
    return [node_id for node_id in ranked if node_id in on_one_cycle]


def _dissolves(knot: Knot, victim: NodeId) -> bool:
    rest = {node_id: node for node_id, node in knot.nodes.items() if node_id != victim}
    return not reduce(rest, presumed=True)
