"""When the `grace` of a presumed knot began, so that it is paid once and not for each victim.

Each victim ends a case, and what is left of the knot opens a new one. This memory links them. It
owns entries for the presumed waits of recent knots, and each lapses a lease after its last use.
"""

from collections import OrderedDict
from collections.abc import Iterator
from math import inf

from unknot.core.recovery import PRESUMED, NodeId
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.graph import Knot, successors
from unknot.policies.recovery.probe import FIRST_WIDTH

_MAX_ENTRIES = 65_536

_Key = NodeId | tuple[NodeId, NodeId]
"""One presumed edge, or a waiter, which stands for all its presumed edges."""


class GraceMemory:
    """The times at which presumed knots' graces began."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self._entries: OrderedDict[_Key, tuple[float, float]] = OrderedDict()
        """When the grace began, and when the entry lapses, in order of the latter."""

    def began(self, knot: Knot) -> float:
        """When each of the knot's presumed waits had been seen in a knot. It is now, if not yet."""
        edges = _presumed_edges(knot)
        times = (min(self._recall(edge), self._recall(edge[0])) for edge in edges)
        return max(times, default=self._env.now)

    def ends(self, knot: Knot, began: float) -> float:
        """A knot has the longest grace of any of its presumed waits."""
        if (default := self._env.settings.grace) is None:
            return inf
        pairs = ([knot.nodes[end].grace for end in edge] for edge in _presumed_edges(knot))
        graces = ([each for each in pair if each is not None] or [default] for pair in pairs)
        return began + max(map(max, graces), default=default)

    def remember(self, knot: Knot, began: float) -> None:
        """Once a waiter's grace is over, it is over for the calls that it goes on to make too."""
        is_over = self._env.now >= self.ends(knot, began)
        for edge in _presumed_edges(knot):
            self._store(edge[0] if is_over else edge, began)

    def waive_for_wide_joins(self, knot: Knot) -> None:
        """A turn that was certainly stuck on the first of many calls gets no grace for the rest.

        To be certain again, all of them would have to be read again for each victim.
        """
        wide = {
            node_id
            for node_id, node in knot.nodes.items()
            if node.kind == "slots" and len(node.edges) > FIRST_WIDTH
        }
        for node_id, node in knot.nodes.items() if wide else ():
            if node.kind in ("turn", "task") and not wide.isdisjoint(successors(node)):
                self._store(node_id, -inf)

    def _recall(self, key: _Key) -> float:
        now = self._env.now
        began, lapses = self._entries.get(key, (now, now))
        return began if now < lapses else now

    def _store(self, key: _Key, began: float) -> None:
        entries, now = self._entries, self._env.now
        entries.pop(key, None)
        while entries and (len(entries) >= _MAX_ENTRIES or next(iter(entries.values()))[1] <= now):
            entries.popitem(last=False)
        entries[key] = (began, now + self._env.lease)


def _presumed_edges(knot: Knot) -> Iterator[tuple[NodeId, NodeId]]:
    for node_id, node in knot.nodes.items() if not knot.certain else ():
        for edge in node.edges:
            if edge.epoch == PRESUMED:
                yield node_id, (edge.domain, edge.key)
