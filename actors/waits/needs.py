"""What a task certainly needs before it can go on, worked out from how its activity's tasks join.

A task needs all that it awaits, directly or through `gather` and its like. Some joins can end in
more than one way, and each is a `Race`, which is stuck only while all its branches are:

- a wait for the first of several tasks;
- a task group, since any of its tasks that can still run may cancel the others;
- a task that others beside it have at hand, since they may cancel it.

A `JoinTree` is a reading of one moment, and is never kept across a pass of the event loop.
"""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from unknot.actors.kernel.wait import Wait
from unknot.actors.waits.joins import (
    UNKNOWN_TASK,
    Group,
    Join,
    futures_held_by,
    gathered_by,
    given_up_at,
    groups_around,
    joins_of,
    waiters_of,
)


class Branch(NamedTuple):
    """What a task or future waits for, leaving aside the outermost `inside` races around it."""

    future: Any
    inside: int = 0


class Race(NamedTuple):
    """A join that can end in more than one way."""

    among: Any
    """A `Group`, a `Held`, or the future that is done when the first of several is."""


class Held(Struct, frozen=True):
    """A future that other tasks have at hand."""

    future: Any

    def done(self) -> bool:
        return bool(self.future.done())


Path = tuple[object, ...]
"""The futures in between. They differ each time that a waiter starts to wait anew."""


class Need(NamedTuple):
    """A wait or a race that must end before a task can go on."""

    what: Wait | Race
    path: Path
    own: Branch | None = None
    """If the waiter is itself in the race, its own branch."""


class JoinTree:
    """How the tasks of one activity wait for each other.

    A wait that a timer will end before `horizon`, and that cancels nothing, is no need.
    """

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
        self._holders = self._find_holders()

    def needs(self, start: Branch) -> Iterator[Need]:
        frontier: list[tuple[Any, int, Path]] = [(start.future, start.inside, ())]
        seen = {start.future}
        for future, inside, path in frontier:
            if inside < len(races := self._races_around(future)):
                yield Need(races[inside], path, Branch(future, inside + 1))
                continue
            for wait in self._direct.get(future, ()):
                yield Need(wait, path)
            below = self._below.get(future)
            if not below or given_up_at(below[0][1]) <= self._horizon:
                continue
            for child, join in below:
                if join.kind in ("first", "group"):
                    yield Need(Race(join.group or future), path)
                    break
                if child not in seen:
                    seen.add(child)
                    frontier.append((child, 0, (*path, child)))

    def branches(self, race: Race) -> list[Branch]:
        """The ways in which it can end. The list is empty if one of them waits for nothing
        known."""
        if isinstance(race.among, Group):
            return self._members(race.among)
        if isinstance(race.among, Held):
            future = race.among.future
            holders = self._holders.get(future, {})
            if not holders or not all(holder in self._places for holder in holders):
                return []
            return [Branch(future, len(self._races_around(future))), *map(Branch, holders)]
        below = self._below.get(race.among, [])
        if not below or len(below) < below[0][1].rivals:
            return []
        return [Branch(child) for child, _ in below]

    def _members(self, group: Group) -> list[Branch]:
        if not all(child in self._places for child in group.children()):
            return []
        children = sorted(group.children(), key=self._places.__getitem__)
        if not children:  # the group may have ended, and then it has no opener either
            return []
        around_opener = groups_around(group.opener)
        place = around_opener.index(group) if group in around_opener else -1
        # At the group's exit its body needs only this race, which adds no way out.
        members = [*(Branch(child, 1) for child in children), Branch(group.opener, place + 1)]
        if place > 0:  # the groups further out can cancel this one
            members.append(Branch(group.opener))
        return members

    def _races_around(self, future: Any) -> list[Race]:
        groups = groups_around(future) if isinstance(future, asyncio.Task) else ()
        races = [Race(group) for group in groups]
        return [*races, Race(Held(future))] if future in self._holders else races

    def _find_holders(self) -> dict[Any, dict[Any, None]]:
        """For each future, the tasks beside it that have it at hand and do not wait for it."""
        holders: dict[Any, dict[Any, None]] = {}
        nearby: list[Any] = []
        for waiter in self._below:
            held = futures_held_by(waiter) if isinstance(waiter, asyncio.Task) else []
            # A waiter that has none of its tasks at hand has given none to a task beside it.
            if any(each in self._places and each is not waiter for each in held):
                nearby += [*held, *gathered_by(waiter)]
            if UNKNOWN_TASK in held:
                holders |= {each: {UNKNOWN_TASK: None} for each in held if each is not waiter}
        for task in dict.fromkeys(nearby):
            for future in futures_held_by(task) if isinstance(task, asyncio.Task) else ():
                if future in self._places and task not in waiters_of(future):
                    holders.setdefault(future, {})[task] = None
        return holders
