"""The edges of a turn, or of one of its tasks.

It owns the epochs of edges, and the vertices that stand for races and their branches. An edge is
certain if the task needs the wait, and presumed if the wait is merely one of its turn's.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.wait import Activity, Graph, Task, Vertex, Wait
from unknot.actors.waits.joins import Group, groups_around, is_abandoned, waiters_of
from unknot.actors.waits.needs import Branch, JoinTree, Path, Race
from unknot.core.recovery import FIXED, PRESUMED, Edge, Node, Window

_FEW = 16


class JoinVertex:
    """A race or a branch of one, as a vertex. Its activity keeps it alive."""

    def __init__(self, edges: "Edges", activity: Activity, what: Race | Branch) -> None:
        self.key = ""
        self.home = activity.home
        self.epochs: dict[Any, tuple[Path, int]] | None = None
        self._edges = edges
        self._activity = activity
        self._what = what

    def describe(self, key: str, side: str, graph: Graph) -> Node | None:
        if side:
            return None
        if isinstance(self._what, Race):
            return Node(key, "slots", self._edges.of_race(self._activity, self._what))
        return Node(key, "group", tuple(self._edges.of_branch(self._activity, self._what).values()))

    def progress(self) -> None:
        """Nothing queues here."""

    def has_ended(self) -> bool:
        subject = self._what[0]
        return not any(subject.children()) if isinstance(subject, Group) else bool(subject.done())


class Edges:
    """Reads the edges of a domain's turns and tasks.

    `patience` is how long a wait that a timer will end is given to end by itself.
    """

    def __init__(self, graph: Graph, find: Callable[[str], Vertex | None], patience: float) -> None:
        self.window: Window | None = None
        self.quoted: Node | None = None
        """While one of these is set, only the waits that it asks for are read."""
        self.trees: dict[tuple[Activity, Window | None], JoinTree] | None = None
        """A dict while nothing can change the waits, so that a wide race is read only once."""
        self._graph = graph
        self._find = find
        self._patience = patience
        self._epochs = itertools.count(FIXED + 1)

    def selected(self, activity: Activity) -> Collection[Wait]:
        waits = activity.waits or {}
        if len(waits) > _FEW and self.quoted is not None:
            return self._behind(self.quoted, waits)
        if self.window is None or len(waits) <= self.window.width:
            return waits
        holding_up = (wait for wait in self.window.rotate(waits) if self._target(wait))
        return list(islice(holding_up, self.window.width))

    def of_task(
        self, activity: Activity, task: Task | None, *, whole_turn: bool, ignoring: object
    ) -> tuple[Edge, ...]:
        waits = self.selected(activity)
        if not waits:
            return ()
        is_plain = all(wait.task is task for wait in waits) and not groups_around(task)
        certain = {} if is_plain else self.of_branch(activity, Branch(task))
        runs_the_turn = isinstance(activity, Call) and activity.runner is task
        edges = [edge for need, edge in certain.items() if isinstance(need, JoinVertex)]
        for wait in waits:
            if (ignoring is not None and wait.is_for(ignoring)) or not (to := self._target(wait)):
                continue
            if is_plain or (wait.joined and whole_turn and not is_abandoned(wait.task)):
                edges.append(Edge(*to))
            elif wait in certain:
                edges.append(certain[wait])
            elif whole_turn or (wait.joined and runs_the_turn) or task in waiters_of(wait.task):
                edges.append(Edge(*to, PRESUMED))
        return tuple(edges)

    def of_branch(self, activity: Activity, branch: Branch) -> dict[Wait | JoinVertex, Edge]:
        tree = self._tree(activity)
        edges: dict[Wait | JoinVertex, Edge] = {}
        target: Wait | JoinVertex
        for need, path, own in tree.needs(branch):
            if isinstance(need, Wait):
                target, to = need, self._target(need)
            elif tree.branches(need):
                target = self._vertex(activity, need)
                to = self._graph.locate(target)
            else:
                continue
            if to is not None:
                is_direct = target is need and not path
                epoch = FIXED if is_direct else self._epoch(target, branch, path)
                place = own and self._graph.locate(self._vertex(activity, own))
                edges[target] = Edge(*to, epoch, place[1] if place else "")
        return edges

    def of_race(self, activity: Activity, race: Race) -> tuple[Edge, ...]:
        branches = self._tree(activity).branches(race)
        return self._graph.edges_to(self._vertex(activity, branch) for branch in branches)

    def certain_waits(self, turn: Call) -> Iterator[Wait]:
        """The waits that the turn needs, or that are in a race with no other way out."""
        tree = self._tree(turn)
        frontier = [Branch(turn.runner)]
        seen: set[Race] = set()
        for branch in frontier:
            for need, _, _ in tree.needs(branch):
                if isinstance(need, Wait):
                    yield need
                elif need not in seen:
                    seen.add(need)
                    members = tree.branches(need)
                    if all(next(tree.needs(member), None) for member in members):
                        frontier += members
        yield from (
            wait for wait in turn.waits or () if wait.joined and not is_abandoned(wait.task)
        )

    def _target(self, wait: Wait) -> tuple[str, str] | None:
        return wait.target(self._graph) if wait.is_open() else None

    def _behind(self, quoted: Node, waits: dict[Wait, None]) -> Collection[Wait]:
        """The waits that gave the quoted edges, or all of them if their keys do not tell."""
        own, found = f"{self._graph.home.node}:", []
        for edge in quoted.edges:
            vertex = self._find(edge.key)
            if isinstance(vertex, Wait) and vertex.key == edge.key:
                if vertex in waits:
                    found.append(vertex)
                elif vertex.is_open():
                    return waits
            elif vertex is not None or not edge.key.startswith(own):
                return waits
        return found

    def _tree(self, activity: Activity) -> JoinTree:
        waits = self.selected(activity)
        # The few waits of a quoted node are cheap to read, and serve no other reading.
        cache = self.trees if self.quoted is None or waits is activity.waits else None
        if cache is None or (tree := cache.get((activity, self.window))) is None:
            horizon = self._graph.home.time() + self._patience
            tree = JoinTree((wait for wait in waits if wait.is_open()), horizon)
            if cache is not None:
                cache[activity, self.window] = tree
        return tree

    def _vertex(self, activity: Activity, what: Race | Branch) -> JoinVertex:
        vertices: dict[object, JoinVertex] = activity.joins or {}
        if (vertex := vertices.get(what)) is None:
            # Each time that the table doubles, so that a long turn does not keep its ended tasks.
            if len(vertices) >= _FEW and len(vertices).bit_count() == 1:
                vertices = {key: each for key, each in vertices.items() if not each.has_ended()}
            vertex = vertices[what] = JoinVertex(self, activity, what)
            activity.joins = vertices
        return vertex

    def _epoch(self, target: Wait | JoinVertex, waiter: Branch, path: Path) -> int:
        """A number that stays the same only while `waiter` has been waiting without a break."""
        if target.epochs is None:
            target.epochs = {}
        known = target.epochs.get(waiter)
        if known is None or known[0] != path:
            known = target.epochs[waiter] = (path, next(self._epochs))
        return known[1]
