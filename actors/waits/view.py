"""A domain's waits as nodes of the wait graph, read from the live objects only when asked.

It owns the keys of its domain's vertices, and the epochs of their edges. It knows no kind of wait:
each describes itself. It reads the key of a vertex in another domain, but never gives it one.

A key may end in a *side*, which begins with `#`, `@` or `!`, and names one aspect of its vertex.
"""

import itertools
from collections.abc import Collection, Iterable
from typing import Protocol
from weakref import WeakValueDictionary

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.wait import Activity, Home, Task, Vertex, Wait
from unknot.actors.waits.history import History
from unknot.actors.waits.joins import is_abandoned, joiners
from unknot.policies.recovery.settings import Recovery
from unknot.transport.recovery import FIXED, MAX_SECONDS, PRESUMED, Edge, Node, NodeId, NodeKind


class CrossingCalls(Protocol):
    """The calls that are open between this domain and others. They have keys from the start."""

    def find(self, key: str) -> Wait | None: ...

    def awaited(self) -> Iterable[NodeId]:
        """What this domain's activities wait for in other domains."""


class TurnCounts(Protocol):
    def completed_at(self, address: str) -> int: ...


class View:
    def __init__(
        self,
        home: Home,
        crossing: CrossingCalls,
        counts: TurnCounts,
        history: History,
        settings: Recovery,
    ) -> None:
        self.home = home
        self._history = history
        self._settings = settings
        self.outbound = crossing.awaited
        self.completed = counts.completed_at
        self._crossing = crossing
        self._known: WeakValueDictionary[str, Vertex] = WeakValueDictionary()
        self._epochs = itertools.count(FIXED + 1)

    def key_of(self, vertex: Vertex) -> str:
        if not vertex.key:
            vertex.key = self.home.new_key()
        if self._known.get(vertex.key) is not vertex:  # saves making a weak reference each time
            self._known[vertex.key] = vertex
        return vertex.key

    def find(self, key: str) -> Vertex | None:
        """What a key names, whatever its side."""
        return self._find(self._split(key)[0])

    def node(self, key: str) -> Node | None:
        name, side = self._split(key)
        vertex = self._find(name)
        return None if vertex is None else vertex.describe(key, side, self)

    def progress(self, key: str) -> int | None:
        vertex = self.find(key)
        return None if vertex is None else vertex.progress()

    def locate(self, vertex: Vertex) -> NodeId | None:
        """Code that is handed another domain's lock or `Domain` can wait there with no message."""
        home = vertex.home
        if home is self.home or home is None:
            return self.home.name, self.key_of(vertex)
        if vertex.key and home.federation is self.home.federation:
            return home.name, vertex.key
        return None

    def edges_to(self, vertices: Iterable[Vertex]) -> tuple[Edge, ...]:
        return tuple(Edge(*place) for place in map(self.locate, vertices) if place is not None)

    def any_of(self, key: str, address: str, holders: Collection[Activity]) -> Node:
        return Node(key, "slots", self.edges_to(holders), address)

    def is_certain(self, wait: Wait, turn: Call) -> bool:
        edge = self.edge(wait, turn.runner, turn, whole_turn=True)
        return edge is None or edge.epoch != PRESUMED

    def waits_of(
        self, activity: Activity, task: Task | None, *, whole_turn: bool, ignoring: object = None
    ) -> tuple[Edge, ...]:
        edges = (
            self.edge(wait, task, activity, whole_turn=whole_turn)
            for wait in activity.waits or ()
            if ignoring is None or not wait.is_for(ignoring)
        )
        return tuple(edge for edge in edges if edge is not None)

    def edge(
        self, wait: Wait, task: Task | None, activity: Activity, *, whole_turn: bool
    ) -> Edge | None:
        """The edge that `wait` gives to `task`, or to the whole turn that `task` runs."""
        if not wait.is_open() or (target := wait.target(self)) is None:
            return None
        if wait.task is task or (wait.joined and whole_turn and not is_abandoned(wait.task)):
            return Edge(*target)
        join = joiners(wait.task).get(task)
        # A task can release a lock, or yield, before it reaches the end of its task group.
        if join is not None and join.certain and (join.blocking or whole_turn):
            return Edge(*target, self._epoch(wait, task, join.path))
        runs_the_turn = isinstance(activity, Call) and activity.runner is task
        if whole_turn or join is not None or (wait.joined and runs_the_turn):
            return Edge(*target, PRESUMED)
        return None

    def node_for(
        self,
        key: str,
        kind: NodeKind,
        edges: tuple[Edge, ...],
        activity: Activity,
        method: str = "",
    ) -> Node:
        address = activity.address or f"{self.home.name}/(outside)"
        method = method or activity.method
        gave_way = max((wait.repeats for wait in activity.waits or ()), default=0)
        if (chain := activity.chain) is None:
            return Node(key, kind, edges, address, method, gave_way=gave_way)
        # A caller may claim the greatest age that a message can hold, and it then grows.
        age = min(max(0.0, self.home.time() - chain.born), MAX_SECONDS)
        name = (chain.origin, chain.id)
        return Node(key, kind, edges, address, method, name, chain.priority, age, gave_way)

    def _find(self, key: str) -> Vertex | None:
        vertex = self._crossing.find(key) or self._known.get(key)
        return vertex if vertex is not None and vertex.key == key else None

    def _split(self, key: str) -> tuple[str, str]:
        if "#" not in key and "@" not in key and "!" not in key:  # most keys: saves the search
            return key, ""
        if self._find(key) is not None:  # a caller chooses its ids, and may put a mark in one
            return key, ""
        at = max(map(key.rfind, "#@!"))
        return key[:at], key[at:]

    def _epoch(self, wait: Wait, task: Task | None, path: tuple[object, ...]) -> int:
        """A number that stays the same only while `task` has been waiting without a break."""
        if wait.epochs is None:
            wait.epochs = {}
        known = wait.epochs.get(task)
        if known is None or known[0] != path:
            known = wait.epochs[task] = (path, next(self._epochs))
        return known[1]
