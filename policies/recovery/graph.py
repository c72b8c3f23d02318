"""The wait graph: which waits can never finish, and which of them form knots.

These are pure functions. A `slots` node waits for any one of its edges, and every other node for
all of them, so a cycle alone proves nothing. The deadlocked waits are those that remain after
everything that can finish is struck out.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from unknot.core.recovery import PRESUMED, Edge, Node, NodeId, Step

Graph = Mapping[NodeId, Node]

_PART_SIZE = 32
_LARGE_KNOT = 128


class Knot(Struct, frozen=True):
    """Waits that all reach each other and are deadlocked by themselves, with their edges."""

    nodes: dict[NodeId, Node]
    certain: bool

    def domains(self) -> list[str]:
        return list(dict.fromkeys(domain for domain, _ in self.nodes))


def successors(node: Node) -> Iterator[NodeId]:
    """The nodes that `node` waits for."""
    return ((edge.domain, edge.key) for edge in node.edges)


def reduce(graph: Graph, *, presumed: bool) -> dict[NodeId, Node]:
    """What can never finish. A node that is not in the graph counts as able to finish."""
    missing: dict[NodeId, int] = {}
    waiters: dict[NodeId, list[NodeId]] = {}
    finished = []
    for node_id, node in graph.items():
        blockers = _blockers(node, graph, presumed)
        if not blockers or (node.kind == "slots" and len(blockers) < len(node.edges)):
            finished.append(node_id)
            continue
        missing[node_id] = 1 if node.kind == "slots" else len(blockers)
        for blocker in blockers:
            waiters.setdefault(blocker, []).append(node_id)
    while finished:
        for waiter in waiters.get(finished.pop(), ()):
            missing[waiter] -= 1
            if missing[waiter] == 0:
                finished.append(waiter)
    standing = {node_id: graph[node_id] for node_id, count in missing.items() if count > 0}
    return _induced(standing, presumed)


def find_knots(graph: Graph) -> list[Knot]:
    """The graph's knots: first those of certain waits, then those that need a presumed one."""
    knots = [Knot(nodes, certain=True) for nodes in _knots(graph, presumed=False)]
    if any(edge.epoch == PRESUMED for node in graph.values() for edge in node.edges):
        taken = {node_id for knot in knots for node_id in knot.nodes}
        rest = {node_id: node for node_id, node in graph.items() if node_id not in taken}
        knots += [Knot(nodes, certain=False) for nodes in _knots(rest, presumed=True)]
    return knots


def core_of(knot: Knot) -> Knot:
    """The knot without the calls that are in it only since their tasks could cancel a member.

    Those merely queue behind it. Failing one frees nobody, unless its task then raises.
    """
    if not any(edge.branch for node in knot.nodes.values() for edge in node.edges):
        return knot

    def to_own_branch(edge: Edge) -> Edge:
        is_known = (edge.domain, edge.branch) in knot.nodes
        return Edge(edge.domain, edge.branch, edge.epoch) if edge.branch and is_known else edge

    needs = {
        node_id: replace(node, edges=tuple(map(to_own_branch, node.edges)))
        for node_id, node in knot.nodes.items()
    }
    parts = _knots(needs, presumed=True)
    return Knot({node_id: part[node_id] for part in parts for node_id in part}, knot.certain)


def split(knot: Knot) -> list[Knot]:
    """Small knots inside a large one that share no wait, and so can be broken side by side."""
    if len(knot.nodes) <= _LARGE_KNOT:
        return [knot]
    parts: list[Knot] = []
    size = _PART_SIZE
    while not parts and size < len(knot.nodes):
        seen: set[NodeId] = set()
        for start in knot.nodes:
            nearby = islice(reachable(knot.nodes, start, seen), size)
            if part := {node_id: knot.nodes[node_id] for node_id in nearby}:
                parts += find_knots(part)
        size *= 8
    return parts or [knot]


def reachable(graph: Graph, root: NodeId, seen: set[NodeId]) -> Iterator[NodeId]:
    """What `root` leads to, nearest first. It skips what is `seen`, and adds what it yields."""
    frontier = deque([root])
    while frontier:
        if (node_id := frontier.popleft()) not in seen and node_id in graph:
            seen.add(node_id)
            yield node_id
            frontier += successors(graph[node_id])


def way_round(knot: Knot, start: NodeId) -> list[NodeId]:
    """The shortest way from `start` back to itself."""
    came_from: dict[NodeId, NodeId] = {}
    frontier = deque([start])
    while start not in came_from:
        current = frontier.popleft()
        for target in successors(knot.nodes[current]):
            if target not in came_from:
                came_from[target] = current
                frontier.append(target)
    path = [came_from[start]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    return path[::-1]


def cycle_through(knot: Knot, start: NodeId) -> tuple[Step, ...]:
    """The actors and methods on the shortest way from `start` back to itself."""
    nodes = (knot.nodes[node_id] for node_id in way_round(knot, start))
    return tuple(Step(node.address, node.method) for node in nodes if node.kind in ("turn", "task"))


def _blockers(node: Node, graph: Graph, presumed: bool) -> list[NodeId]:
    return [
        target
        for edge in node.edges
        if (target := (edge.domain, edge.key)) in graph and (presumed or edge.epoch != PRESUMED)
    ]


def _induced(graph: Graph, presumed: bool) -> dict[NodeId, Node]:
    """The same nodes, without the edges that leave them."""
    induced = {}
    for node_id, node in graph.items():
        edges = tuple(
            edge
            for edge in node.edges
            if (edge.domain, edge.key) in graph and (presumed or edge.epoch != PRESUMED)
        )
        induced[node_id] = node if len(edges) == len(node.edges) else replace(node, edges=edges)
    return induced


def _knots(graph: Graph, presumed: bool) -> Iterator[dict[NodeId, Node]]:
    """A cycle that needs no other knot to stay stuck does not wait for that one to be broken."""
    pending = [reduce(graph, presumed=presumed)]
    for stuck in pending:
        for component in _components(stuck):
            if len(component) == 1 and component[0] not in successors(stuck[component[0]]):
                continue
            if len(component) == len(stuck):
                yield stuck
            else:
                alone = {node_id: stuck[node_id] for node_id in component}
                pending.append(reduce(alone, presumed=presumed))


def _components(graph: Graph) -> Iterator[list[NodeId]]:
    """Tarjan's strongly connected components, without recursion: a ring may be long."""
    order: dict[NodeId, int] = {}
    low: dict[NodeId, int] = {}  # holds only the nodes that are on the stack
    stack: list[NodeId] = []
    walk: list[tuple[NodeId, Iterator[NodeId], int]] = []

    def enter(node_id: NodeId) -> None:
        order[node_id] = low[node_id] = len(order)
        walk.append((node_id, successors(graph[node_id]), len(stack)))
        stack.append(node_id)

    for root in graph:
        if root not in order:
            enter(root)
        while walk:
            current, targets, depth = walk[-1]
            for target in targets:
                if target not in order:
                    enter(target)
                    break
                if target in low:
                    low[current] = min(low[current], order[target])
            else:
                walk.pop()
                if low[current] < order[current]:
                    parent = walk[-1][0]
                    low[parent] = min(low[parent], low[current])
                    continue
                component = stack[depth:]
                del stack[depth:]
                for member in component:
                    del low[member]
                yield component
