"""A domain's waits as nodes of the wait graph, read from the live objects only when asked.

A key names an object. With a suffix it names one side of it:

    call#n     the stream's next item, after the reader has received n
    call@n     the stream's reader, after it has acknowledged n
    wait!h     the holders of the lock that `wait` is for; wait!w, its waiting writers
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from unknot.actors.border.outbound import RemoteCall
from unknot.actors.call import (
    AT_DOOR,
    AWAITING_STOP,
    DONE,
    FOLLOWING,
    QUEUED,
    Call,
    Task,
    Turn,
    Wait,
    chain_of,
)
from unknot.actors.cell import Cell
from unknot.actors.lock import Hold, LockWait
from unknot.actors.streams import Inlet, ItemWait, RoomWait
from unknot.actors.waits.joins import is_abandoned, joiners
from unknot.transport.recovery import FIXED, MAX_SECONDS, PRESUMED, Edge, Node, NodeId, NodeKind

if TYPE_CHECKING:
    from unknot.actors.core import Core


class View:
    def __init__(self, domain: "Core") -> None:
        self._domain = domain
        self._known: WeakValueDictionary[str, Wait | Cell] = WeakValueDictionary()
        self._epochs = itertools.count(FIXED + 1)

    def key_of(self, thing: Wait | Cell) -> str:
        if not thing.key:
            thing.key = self._domain.new_call_id()
        if self._known.get(thing.key) is not thing:  # saves making a weak reference each time
            self._known[thing.key] = thing
        return thing.key

    def find(self, key: str) -> Wait | Cell | None:
        """What a key names, whatever its suffix."""
        return self._find(self._split(key)[0])

    def _find(self, key: str) -> Wait | Cell | None:
        domain = self._domain
        thing = domain.inbound.find(key) or domain.outbound.calls.get(key) or self._known.get(key)
        return thing if thing is not None and thing.key == key else None

    def _split(self, key: str) -> tuple[str, str, str]:
        if "#" not in key and "@" not in key and "!" not in key:  # most keys: saves the search
            return key, "", ""
        if self._find(key) is not None:  # a caller chooses its ids, and may put a mark in one
            return key, "", ""
        at = max(map(key.rfind, "#@!"))
        return key[:at], key[at], key[at + 1 :]

    def node(self, key: str) -> Node | None:
        name, side, detail = self._split(key)
        match self._find(name), side:
            case Cell() as cell, "":
                return self._slots(key, cell)
            case Call() as call, "":
                return self._call(key, call)
            case Call() as call, "#":
                return self._next_item(key, call, detail)
            case (Call() | RemoteCall()) as stream, "@":
                return self._reader(key, stream, detail)
            case LockWait() as wait, "":
                return self._lock_wait(key, wait)
            case LockWait() as wait, "!":
                return self._lock_group(key, wait, detail)
            case Hold(owner=owner, task=task), "" if owner is not None:
                return self._task(key, owner, task)
        return None

    def progress(self, key: str) -> int | None:
        match self.find(key):
            case Cell() as cell if cell.has_waiting():
                return cell.completed
            case Wait() as wait if wait.is_open():
                return 0
        return None

    def completed(self, address: str) -> int:
        cell = self._domain.cells.get(address)
        return cell.completed if cell is not None else 0

    def outbound(self) -> Iterator[NodeId]:
        for call in self._domain.outbound.calls.values():
            if call.owner is not None:
                inlet = call.reply
                suffix = f"#{inlet.received}" if isinstance(inlet, Inlet) else ""
                yield call.peer, call.key + suffix

    def edge(self, wait: Wait, task: Task | None, turn: Turn, *, whole_turn: bool) -> Edge | None:
        """The edge that `wait` gives to `task`, or to the whole turn that `task` runs."""
        if not wait.is_open() or (target := self._target(wait)) is None:
            return None
        if wait.task is task or (wait.joined and whole_turn and not is_abandoned(wait.task)):
            return Edge(*target)
        join = joiners(wait.task).get(task)
        # A task can release a lock, or yield, before it reaches the end of its task group.
        if join is not None and join.certain and (join.blocking or whole_turn):
            return Edge(*target, self._epoch(wait, task, join.path))
        if whole_turn or join is not None or (wait.joined and _runs(turn, task)):
            return Edge(*target, PRESUMED)
        return None

    def _slots(self, key: str, cell: Cell) -> Node:
        return Node(key, "slots", self._edges_to(cell.running), cell.address)

    def _call(self, key: str, call: Call) -> Node | None:
        if call.state == DONE:
            return None
        if (leader := call.leader) is not None and leader.state not in (QUEUED, AT_DOOR):
            return Node(key, "group", self._edges_to([leader]))
        if call.state in (QUEUED, AT_DOOR, FOLLOWING):
            if not call.is_open():
                return None
            return self._describe(key, "queued", self._edges_to([call.cell]), call)
        if call.state == AWAITING_STOP:
            return self._describe(key, "stop", self._edges_to(call.cell.turns()), call)
        return self._describe(key, "turn", self._waits(call, call.runner, whole_turn=True), call)

    def _next_item(self, key: str, call: Call, received: str) -> Node | None:
        if call.outlet is None or str(call.outlet.sent) != received or not call.is_open():
            return None
        if call.state in (QUEUED, AT_DOOR):
            return self._call(key, call)
        return self._task(key, call, call.runner)

    def _reader(self, key: str, stream: Call | RemoteCall, acknowledged: str) -> Node | None:
        inlet = stream.reply
        if not isinstance(inlet, Inlet) or inlet.done() or str(inlet.acknowledged) != acknowledged:
            return None
        turn, task = inlet.reader
        if turn is None or inlet.iterator() is None:
            return None
        return self._task(key, turn, task, ignoring=inlet)

    def _lock_wait(self, key: str, wait: LockWait) -> Node | None:
        if not wait.is_open() or wait.owner is None:
            return None
        # Waiters share their group nodes, so that the edges do not grow as readers × writers.
        first = next((writer for writer in wait.lock._writers if writer.is_open()), wait)
        domain, group = self._locate(first)
        behind_writers = not wait.writes and not wait.lock._lock.writer.locked
        edges = (Edge(domain, f"{group}!{'w' if behind_writers else 'h'}"),)
        method = "lock.write" if wait.writes else "lock.read"
        return self._describe(key, "lock", edges, wait.owner, method)

    def _lock_group(self, key: str, wait: LockWait, which: str) -> Node | None:
        if not wait.is_open():
            return None
        lock = wait.lock
        writers = (writer for writer in lock._writers if writer.is_open())
        return Node(key, "group", self._edges_to(lock._holds if which == "h" else writers))

    def _task(self, key: str, turn: Turn, task: Task | None, ignoring: Inlet | None = None) -> Node:
        edges = self._waits(turn, task, whole_turn=False, ignoring=ignoring)
        return self._describe(key, "task", edges, turn)

    def _waits(
        self, turn: Turn, task: Task | None, *, whole_turn: bool, ignoring: Inlet | None = None
    ) -> tuple[Edge, ...]:
        edges = (
            self.edge(wait, task, turn, whole_turn=whole_turn)
            for wait in turn.waits or ()
            # A reader that waits for this very stream has its items on the way.
            if not (isinstance(wait, ItemWait) and wait.inlet is ignoring)
        )
        return tuple(edge for edge in edges if edge is not None)

    def _target(self, wait: Wait) -> NodeId | None:
        match wait:
            case Call() | RemoteCall() if wait.domain.hub is not self._domain.hub:
                return None
            case Call(kind="stream") | RemoteCall(kind="stream"):
                return None  # an open stream is no wait; its ends wait for items and for room
            case ItemWait(inlet=inlet) if inlet.source.domain.hub is self._domain.hub:
                domain, key = self._locate(inlet.source)
                return domain, f"{key}#{inlet.received}"
            case RoomWait(stream=stream) if stream.outlet is not None and stream.is_open():
                key = self.key_of(stream)
                reader = self._domain.name if isinstance(stream.reply, Inlet) else key.split(":")[0]
                return reader, f"{key}@{stream.outlet.acknowledged}"
            case Call() | RemoteCall() | LockWait():
                return self._locate(wait)
        return None

    def _locate(self, thing: Wait | Cell) -> NodeId:
        """Code that is handed another domain's lock or `Domain` can wait there with no message."""
        if isinstance(thing, RemoteCall):
            return thing.peer, thing.key
        if isinstance(thing, Call | Cell):
            home = thing.domain
        else:
            home = (thing.owner and thing.owner.domain) or self._domain
        if home.hub is not self._domain.hub:
            home = self._domain
        return home.name, home.view.key_of(thing)

    def _edges_to(self, things: Iterable[Wait | Cell]) -> tuple[Edge, ...]:
        return tuple(Edge(*self._locate(thing)) for thing in things)

    def _epoch(self, wait: Wait, task: Task | None, path: tuple[object, ...]) -> int:
        """A number that stays the same only while `task` has been waiting without a break."""
        if wait.epochs is None:
            wait.epochs = {}
        known = wait.epochs.get(task)
        if known is None or known[0] != path:
            known = wait.epochs[task] = (path, next(self._epochs))
        return known[1]

    def _describe(
        self, key: str, kind: NodeKind, edges: tuple[Edge, ...], turn: Turn, method: str = ""
    ) -> Node:
        address = turn.address or f"{self._domain.name}/(outside)"
        method = method or turn.method
        if (chain := chain_of(turn)) is None:
            return Node(key, kind, edges, address, method, gave_way=turn.gave_way)
        # A caller may give the greatest age that a message holds, and then time passes.
        age = min(max(0.0, self._domain.time() - chain.born), MAX_SECONDS)
        name = (chain.origin, chain.id)
        return Node(key, kind, edges, address, method, name, chain.priority, age, turn.gave_way)


def _runs(turn: Turn, task: Task | None) -> bool:
    return isinstance(turn, Call) and turn.runner is task
