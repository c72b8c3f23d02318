"""What a task certainly needs before it can go on, worked out from how its activity's tasks join.

A task needs all that it awaits, directly or through `gather` and its like. Two kinds of join can
end in more than one way, and each is a `Race`, which is stuck only while all its branches are:

- a wait for the first of several tasks;
- a task group, since any of its tasks that can still run may cancel the others.

A `JoinTree` is a reading of one moment, and is never kept across a pass of the event loop.
"""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from unknot.actors.kernel.wait import Wait
from unknot.actors.waits.joins import Group, Join, groups_around, joins_of, timeout_of


class Branch(NamedTuple):
    """What a task or future waits for, leaving aside the outermost `inside` of its groups."""

    future: Any
    inside: int = 0


class Race(NamedTuple):
    among: Any
    """A `Group`, or the future that is done when the first of several is."""


Path = tuple[object, ...]
"""The futures in between. They differ each time that a waiter starts to wait anew."""


class Need(NamedTuple):
    what: Wait | Race
    path: Path
    own: Branch | None = None
    """If the waiter is itself in the race, its own branch."""


class JoinTree:
    """A wait that a timer will end before `horizon`, and that cancels nothing, is no need."""

    def __init__(self, waits: Iterable[Wait], horizon: float) -> None:
        self._horizon = horizon
        self._direct: dict[Any, list[Wait]] = {}
        self._below: dict[Any, list[tuple[Any, Join]]] = {}
        for wait in waits:
            self._direct.setdefault(wait.task, []).append(wait)
        frontier = list(self._direct)
        self._places = {task: place for place, task in enumerate(frontier)}
        for future in frontier:
            for join in joins_of(future):
                if join.waiter is None or join.waiter.done():
                    continue
                if join.kind != "group" or join.at_exit:
                    self._below.setdefault(join.waiter, []).append((future, join))
                if join.waiter not in self._places:
                    self._places[join.waiter] = len(frontier)
                    frontier.append(join.waiter)

    def needs(self, start: Branch) -> Iterator[Need]:
        frontier: list[tuple[Any, int, Path]] = [(start.future, start.inside, ())]
        seen = {start.future}
        for future, inside, path in frontier:
            groups = groups_around(future) if isinstance(future, asyncio.Task) else ()
            if inside < len(groups):
                yield Need(Race(groups[inside]), path, Branch(future, inside + 1))
                continue
            for wait in self._direct.get(future, ()):
                yield Need(wait, path)
            for child, join in self._below.get(future, ()):
                if self._ends_by_itself(join, (start.future, *path)):
                    continue
                if join.kind in ("first", "group"):
                    yield Need(Race(join.group or future), path)
                    break
                if child not in seen:
                    seen.add(child)
                    frontier.append((child, 0, (*path, child)))

    def branches(self, race: Race) -> list[Branch]:
        """None at all if one of them waits for nothing that is known, and so may end the race."""
        if isinstance(race.among, Group):
            return self._members(race.among)
        below = self._below.get(race.among, [])
        if not below or len(below) < below[0][1].rivals:
            return []
        return [Branch(child) for child, _ in below]

    def _members(self, group: Group) -> list[Branch]:
        if not all(child in self._places for child in group.children()):
            return []
        children = sorted(group.children(), key=self._places.__getitem__)
        if not children:  # the group may have ended, and then it has no host either
            return []
        around_host = groups_around(group.host)
        place = around_host.index(group) if group in around_host else -1
        # At the group's exit its body needs only this race, which adds no way out.
        members = [*(Branch(child, 1) for child in children), Branch(group.host, place + 1)]
        if place > 0:  # the groups further out can cancel this one
            members.append(Branch(group.host))
        return members

    def _ends_by_itself(self, join: Join, above: Path) -> bool:
        if join.kind != "shield":
            return join.ends_at <= self._horizon
        tasks = (each for each in above if isinstance(each, asyncio.Task))
        return any(timeout_of(task) <= self._horizon for task in tasks)
