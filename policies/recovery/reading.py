"""Reading one domain's waits, with no more work than the question needs.

These functions own nothing. Leaving a node or an edge out of what is read can hide a knot, but can
never show a false one, since what is missing from a graph counts as able to finish.
"""

from collections.abc import Callable, Iterable

from unknot.core.recovery import PRESUMED, Node, NodeId, Window
from unknot.policies.recovery.effects import WaitView
from unknot.policies.recovery.graph import successors


def fragment(
    view: WaitView,
    domain: str,
    keys: Iterable[str],
    seen: set[NodeId],
    window: Window | None,
    stop_at: Callable[[str], bool] | None = None,
) -> list[Node]:
    """The nodes of one domain that `keys` reach without leaving it, less those `seen`."""
    nodes = []
    frontier = [(domain, key) for key in keys]
    for node_id in frontier:
        if node_id in seen:
            continue
        seen.add(node_id)
        if stop_at is not None and stop_at(node_id[1]):
            continue
        if (node := view.node(node_id[1], window)) is not None:
            nodes.append(node)
            frontier += [target for target in successors(node) if target[0] == domain]
    return nodes


def is_partial(nodes: Iterable[Node], window: Window | None) -> bool:
    """Whether the window may have left out an edge of one of these nodes."""
    return window is not None and any(
        node.kind != "slots" and len(node.edges) >= window.width for node in nodes
    )


def stands(view: WaitView, quoted: Node, *, epochs: bool = True) -> bool:
    """Whether the quoted waits have held without a break since they were read.

    Only the quoted edges count: a turn in a knot may be busy with other calls all the while.
    """
    current = view.reread(quoted)
    if current is None or current.kind != quoted.kind:
        return False
    if quoted.kind == "slots" and len(current.edges) != len(quoted.edges):
        return False
    found = {(edge.domain, edge.key): edge.epoch for edge in current.edges}
    return all(
        (epoch := found.get((edge.domain, edge.key))) is not None
        and (epoch == edge.epoch or edge.epoch == PRESUMED or not epochs)
        for edge in quoted.edges
    )
