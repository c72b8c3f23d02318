"""Turns that keep calls queued for unusually long, behind a wait that cannot be seen into.

This module owns the stalls that have been reported and have not ended. Each is reported once, and
its end once. Nothing is ever aborted on account of a stall.
"""

from msgspec import Struct

from unknot.core.events import TurnStalled, TurnStallEnded
from unknot.core.recovery import Node, NodeId
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.graph import Graph, reachable, successors
from unknot.policies.recovery.probe import Prober, Search

TIMES_USUAL = 3
"""A turn is stalled only once it has run this many times as long as is usual for its method."""

_MAX_STALLS = 10_000


class _Stall(Struct, frozen=True):
    """One turn that holds a queue up, and since when."""

    node: Node
    since: float
    queue: str


class Stalls:
    """A domain's stalled turns, each of which is reported when it begins and ends."""

    def __init__(self, env: Environment, prober: Prober) -> None:
        self._env = env
        self._prober = prober
        self._reported: dict[NodeId, _Stall] = {}
        self._next_look: TimerEntry | None = None
        self._looking = False

    def review(self, search: Search) -> None:
        """Report what the overdue suspects wait behind, and set when each is next overdue."""
        env = self._env
        overdue = [suspect for suspect in search.roots if suspect.overdue]
        seen: set[NodeId] = set()
        next_in = env.stall_after
        for suspect in overdue:
            stood = env.now - suspect.standing_since
            for node_id in reachable(search.graph, (env.domain, suspect.key), seen):
                node = search.graph[node_id]
                if not _is_opaque(search.graph, node_id) or node_id in self._reported:
                    continue
                running = stood if node.running is None else node.running
                if (left := max(env.stall_after, TIMES_USUAL * node.usual) - running) > 0:
                    next_in = min(next_in, left)
                elif len(self._reported) < _MAX_STALLS:
                    self._reported[node_id] = _Stall(node, suspect.standing_since, suspect.key)
                    outside = tuple(search.graph[each].address for each in successors(node))
                    env.emit(
                        TurnStalled,
                        address=node.address,
                        method=node.method,
                        seconds=stood,
                        outside=outside,
                        call_id=node_id[1],
                    )
        for suspect in overdue:
            suspect.overdue, suspect.overdue_at = False, env.now + next_in
        self._watch()

    def queue_emptied(self, key: str) -> None:
        """If a stalled turn held this queue up, it has probably ended: do not wait for the scan."""
        if self._next_look is not None and any(
            each.queue == key for each in self._reported.values()
        ):
            self._env.timers.cancel(self._next_look)
            self._next_look = self._env.after(0, self._look_again)

    def turns(self) -> list[NodeId]:
        return list(self._reported)

    def _watch(self) -> None:
        if self._reported and not self._looking and self._next_look is None:
            self._next_look = self._env.after(self._env.settings.scan_interval, self._look_again)

    def _look_again(self) -> None:
        self._next_look, self._looking = None, True
        asked = list(self._reported)

        def review(search: Search, final: bool) -> None:
            if final:
                self._end_stalls(asked, search)

        self._prober.look_up(asked, None, review)

    def _end_stalls(self, asked: list[NodeId], search: Search) -> None:
        env = self._env
        for node_id in asked:
            if not _is_opaque(search.graph, node_id):
                stall = self._reported.pop(node_id)
                address, method = stall.node.address, stall.node.method
                seconds = env.now - stall.since
                env.emit(TurnStallEnded, address=address, method=method, seconds=seconds)
        self._looking = False
        self._watch()


def _is_opaque(graph: Graph, node_id: NodeId) -> bool:
    """Whether it is a turn that waits for nothing known, or only for outside parties."""
    node = graph.get(node_id)
    if node is None or node.kind not in ("turn", "task") or node.is_outside:
        return False
    return all(target in graph and graph[target].is_outside for target in successors(node))
