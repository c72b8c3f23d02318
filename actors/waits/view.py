"""A domain's waits as nodes of the wait graph, read from the live objects only when asked.

It knows no kind of wait: each describes itself. It reads the key of a vertex in another domain, but
never gives it one.

A key may end in a *side*, which begins with `#`, `@` or `!`, and names one aspect of its vertex.
"""

from collections.abc import Callable, Collection, Iterable

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.history import History
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Activity, Home, Task, Vertex, Wait
from unknot.actors.waits.edges import Edges
from unknot.core.recovery import MAX_SECONDS, Edge, Node, NodeId, NodeKind, Window
from unknot.policies.recovery.settings import DEFAULT_GRACE, Recovery

_LARGE_POOL = 8
_FEW_WAITS = 8


class View:
    def __init__(
        self,
        home: Home,
        find_crossing: Callable[[str, str], Wait | None],
        outbound: Callable[[], Iterable[NodeId]],
        completed: Callable[[str], int],
        history: History,
        settings: Recovery,
    ) -> None:
        """`find_crossing` finds a call between nodes by its key and side. `outbound` gives what
        this domain waits for in others, and `completed` counts the ended turns at an address."""
        self.home = home
        self.history = history
        self.outbound = outbound
        self.completed = completed
        self._find_crossing = find_crossing
        self.key_of = home.vertices.publish
        self._stall_after = settings.grace or DEFAULT_GRACE
        self._edges = Edges(self, self.find, self._stall_after)
        self._certain: dict[Call, set[Wait]] = {}

    def find(self, key: str) -> Vertex | None:
        """What a key names, whatever its side."""
        return self._find(self._split(key)[0])

    def node(self, key: str, window: Window | None = None) -> Node | None:
        name, side = self._split(key)
        if (vertex := self._find(name, side)) is None:
            return None
        self._edges.window = window
        try:
            return vertex.describe(key, side, self)
        finally:
            self._edges.window = None

    def reread(self, quoted: Node) -> Node | None:
        self._edges.quoted = quoted
        try:
            return self.node(quoted.key)
        finally:
            self._edges.quoted = None

    def is_blocked(self, key: str) -> bool:
        vertex = self._find(key)
        if isinstance(vertex, Call) and vertex.parking is not None:
            # A run holds its actor's only slot, so while it is at work, no wait for it is a knot.
            return _idle_holder(turn for turn in vertex.mailbox.running if turn.is_run) is None
        return not isinstance(vertex, Mailbox) or _idle_holder(vertex.running) is None

    def keep_readings(self, keep: bool) -> None:
        """Drop what has been read. With `keep`, nothing changes until the next call of this."""
        self._edges.trees = {} if keep else None

    def progress(self, key: str) -> int | None:
        vertex = self.find(key)
        return None if vertex is None else vertex.progress()

    def locate(self, vertex: Vertex) -> NodeId | None:
        """Code that is handed another domain's lock or `Domain` can wait there with no message."""
        home = vertex.home
        if home is self.home or home is None:
            return self.home.node, self.key_of(vertex)
        if vertex.key and home.federation is self.home.federation:
            return home.node, vertex.key
        return None

    def edges_to(self, vertices: Iterable[Vertex]) -> tuple[Edge, ...]:
        return tuple(Edge(*place) for place in map(self.locate, vertices) if place is not None)

    def any_of(self, key: str, address: str, holders: Collection[Activity]) -> Node:
        if len(holders) > 1 and (idle := _idle_holder(holders)) is not None:
            return Node(key, "slots", self.edges_to([idle]), address)
        window = self._edges.window
        if window is not None and window.samples and len(holders) > _LARGE_POOL:
            return Node(key, "slots", self.edges_to([next(iter(holders))]), address, sampled=True)
        return Node(key, "slots", self.edges_to(holders), address)

    def is_certain(self, wait: Wait, turn: Call) -> bool:
        """For a snapshot, which asks about each of a turn's waits in one pass of the loop."""
        if not wait.is_open() or wait.target(self) is None:
            return True
        if len(turn.waits or ()) <= _FEW_WAITS:
            return wait in self._edges.certain_waits(turn)
        if turn not in self._certain:
            self._certain[turn] = set(self._edges.certain_waits(turn))
            self.home.loop.call_soon(self._certain.pop, turn)
        return wait in self._certain[turn]

    def waits_of(
        self, activity: Activity, task: Task | None, *, whole_turn: bool, ignoring: object = None
    ) -> tuple[Edge, ...]:
        return self._edges.of_task(activity, task, whole_turn=whole_turn, ignoring=ignoring)

    def node_for(
        self,
        key: str,
        kind: NodeKind,
        edges: tuple[Edge, ...],
        activity: Activity,
        method: str = "",
    ) -> Node:
        home, chain = self.home, activity.chain
        address, method = activity.address or f"{home.name}/(outside)", method or activity.method
        gave_way = 0
        if activity.gave_way is not None:
            gave_way = max((wait.repeats for wait in self._edges.selected(activity)), default=0)
        if chain is None:
            return Node(key, kind, edges, address, method, gave_way=gave_way)
        now, running, usual = home.time(), None, 0.0
        if isinstance(activity, Call) and activity.runner is not None:
            running = activity.age(now)
            usual = self.history.usual(activity) if running >= self._stall_after else 0.0
            usual = MAX_SECONDS if activity.waits_as_expected() else usual
        return Node(
            key,
            kind,
            edges,
            address,
            method,
            (chain.origin, chain.id),
            chain.priority,
            # A caller may claim the greatest age that a message can hold, and it then grows.
            min(max(0.0, now - chain.born), MAX_SECONDS),
            gave_way,
            home.clock.stamp(chain.born),
            running,
            usual,
            hops=activity.hops,
        )

    def _find(self, key: str, side: str = "") -> Vertex | None:
        vertex = self._find_crossing(key, side) or self.home.vertices.find(key)
        return vertex if vertex is not None and vertex.key == key else None

    def _split(self, key: str) -> tuple[str, str]:
        if "#" not in key and "@" not in key and "!" not in key:  # most keys: saves the search
            return key, ""
        if self._find(key) is not None:  # a caller chooses its ids, and may put a mark in one
            return key, ""
        at = max(map(key.rfind, "#@!"))
        return key[:at], key[at:]


def _idle_holder(holders: Iterable[Activity]) -> Activity | None:
    """While one holder waits for nothing that is known, its actor's queue is in no knot."""
    for holder in holders:
        if not holder.waits:
            return holder
    return None
