"""How tasks wait for each other. It adapts to asyncio and anyio, and reads their private names.

It owns nothing. It walks up from a task through done-callbacks. Whatever it cannot read makes a
wait presumed, which is slower to break but never broken wrongly:

- a callback that it does not recognise leads nowhere;
- a callback, group or cancel scope that lacks a name counts as a group with an unknown task in it;
- a timeout that cannot be ruled out counts as due.

So no private name has a default that could pass for "there is none".
"""

import asyncio
import functools
import gc
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf
from types import CellType, FrameType
from typing import Any, Literal

from msgspec import Struct

from unknot.actors.kernel.instance import Instance
from unknot.actors.waits.frames import UNREADABLE, are_readable, open_blocks, suspended_in

_MAX_FUTURES = 10_000
_MAX_HELD = 16
_HOLDERS = frozenset({list, tuple, set, dict})
_SHIELD_CALLBACK = "shield.<locals>._inner_done_callback"
_ANYIO = "anyio._backends._asyncio"

UNKNOWN_TASK = object()
"""Stands for the tasks of a group that cannot be read. It waits for nothing that is known."""


class Group(Struct, frozen=True):
    """A task group: an `asyncio.TaskGroup`, or the cancel scope of one of anyio's."""

    scope: Any

    @property
    def opener(self) -> Any:
        """The task that entered the group."""
        is_asyncio = isinstance(self.scope, asyncio.TaskGroup)
        return getattr(self.scope, "_parent_task" if is_asyncio else "_host_task", None)

    def children(self) -> Iterator[Any]:
        try:
            opener = self.opener
            yield from (task for task in self.scope._tasks if task is not opener)
            if not isinstance(self.scope, asyncio.TaskGroup):
                # anyio lists a child that is inside a cancel scope of its own under that scope.
                for inner in self.scope._child_scopes:
                    if inner._host_task is not opener:
                        yield inner._host_task
        except UNREADABLE:
            yield UNKNOWN_TASK


class Join(Struct, frozen=True):
    """One step from a future up to something that waits for it."""

    waiter: Any
    kind: Literal["all", "first", "group"] = "all"
    rivals: int = 0
    """For "first", how many futures can end the wait, this one included."""
    ends_at: float = inf
    """When the wait's own timeout ends it."""
    cancels: bool = True
    """Whether cancelling the waiter cancels the future too."""
    group: Group | None = None
    at_exit: bool = False
    """For "group", whether `waiter` is the future of the group's exit. If not, it is the opener."""


_UNKNOWN_GROUP = Group(None)
_UNKNOWN_JOIN = Join(None, "group", group=_UNKNOWN_GROUP)


def joins_of(future: Any) -> Iterator[Join]:
    if future is None:
        return
    try:
        for callback, _ in future._callbacks or ():
            owner = getattr(callback, "__self__", None)
            if isinstance(owner, asyncio.Task):
                if getattr(owner, "_fut_waiter", None) is future:
                    yield Join(owner)
            elif isinstance(owner, asyncio.TaskGroup):
                yield _group_join(owner, Group(owner))
            elif isinstance(callback, functools.partial):
                if getattr(callback.func, "__name__", "") == "_release_waiter":  # 3.11's wait_for
                    yield Join(callback.args[0])
            else:
                yield from _joins_by_name(callback, owner)
    except UNREADABLE:
        yield _UNKNOWN_JOIN


def waiters_of(task: "asyncio.Task[Any] | None") -> list[Any]:
    """`task` itself, and every task or future that waits for it in any way, nearest first."""
    found: dict[Any, None] = {task: None}
    frontier: list[Any] = [task]
    for future in frontier:
        for join in joins_of(future):
            waiter = join.waiter
            if waiter is None or waiter in found or waiter.done() or len(found) >= _MAX_FUTURES:
                continue
            found[waiter] = None
            frontier.append(waiter)
    return frontier


def groups_around(task: Any) -> list[Group]:
    """The groups whose other tasks can cancel what `task` awaits, outermost first.

    They are the group that started it, and the groups of anyio's whose body it is running.
    """
    groups = []
    started_by = [join.group for join in joins_of(task) if join.group is not None]
    try:
        for scope in _scopes_around(task):
            if scope._host_task is not task:
                started_by = started_by or [_UNKNOWN_GROUP]
                break
            if next(Group(scope).children(), None) is not None:
                groups.append(Group(scope))
    except UNREADABLE:
        return [_UNKNOWN_GROUP]
    groups += started_by
    return groups[::-1]


def given_up_at(join: Join) -> float:
    """When a timer will end the wait and leave the future running, on the loop's clock."""
    if not are_readable():  # then neither a timeout nor a task that could cancel it can be seen
        return -inf
    if join.cancels:
        return inf
    tasks = (each for each in waiters_of(join.waiter) if isinstance(each, asyncio.Task))
    try:
        return min([join.ends_at, *map(_timeout_of, tasks)])
    except UNREADABLE:
        return -inf


def _timeout_of(task: Any) -> float:
    """When a timeout around what `task` awaits will cancel it."""
    times = [inf, *(scope.deadline for scope in _scopes_around(task))]
    for coroutine, frame in suspended_in(task, to_the_end=True):
        if sys.version_info < (3, 12) and frame.f_code is asyncio.wait_for.__code__:
            times.append(_time_of(_timer_of_wait_for(frame)))
        times += [_time_of(b) for b in open_blocks(coroutine) if type(b) is asyncio.Timeout]
    return min(times)


def _timer_of_wait_for(frame: FrameType) -> object:
    variables = frame.f_locals
    return None if variables["timeout"] is None else variables["timeout_handle"]


def futures_held_by(task: Any) -> list[Any]:
    """The unfinished tasks and futures that `task`, or a callback on it, has at hand.

    Each is in a variable or an actor's attribute, or in a short collection or an open task group
    that is in one of those.
    """
    held: list[Any] = []
    for coroutine, _ in suspended_in(task):
        held += gc.get_referents(coroutine)
        for block in open_blocks(coroutine):
            if type(block) is asyncio.TaskGroup:
                held += islice(Group(block).children(), _MAX_HELD)
    for callback, _ in getattr(task, "_callbacks", None) or ():
        if not (getattr(callback, "__module__", None) or "").startswith(("asyncio", "anyio")):
            held += getattr(callback, "__closure__", None) or ()
    held += gc.get_referents(*(each for each in held if type(each) is CellType))
    actors = [each for each in held if issubclass(type(each), Instance)]  # a ref fools `isinstance`
    held += [value for actor in actors for value in getattr(actor, "__dict__", {}).values()]
    held += [each for thing in held if type(thing) in _HOLDERS for each in _contents(thing)]
    return [
        each
        for each in held
        if each is UNKNOWN_TASK or (isinstance(each, asyncio.Future) and not each.done())
    ]


def gathered_by(task: Any) -> Iterable[Any]:
    """The first few futures of the `gather` that `task` awaits."""
    return islice(getattr(getattr(task, "_fut_waiter", None), "_children", ()), _MAX_HELD)


def _contents(thing: Any) -> Iterable[Any]:
    return gc.get_referents(thing) if len(thing) <= _MAX_HELD else ()


def is_plainly_awaited(task: Any, by: Any) -> bool:
    """Whether `by` is `task`, or needs it in a way that no other task or timer can end."""
    frontier, seen = [task], {task}
    for future in frontier:
        if isinstance(future, asyncio.Task) and groups_around(future):
            continue
        if future is by:
            return True
        for join in joins_of(future):
            if join.kind == "all" and join.waiter not in seen and given_up_at(join) == inf:
                seen.add(join.waiter)
                frontier.append(join.waiter)
    return False


def is_abandoned(task: "asyncio.Task[Any] | None") -> bool:
    """Whether something that had to wait for `task` has ended first, as a failed `gather` does."""
    return any(
        join is _UNKNOWN_JOIN
        or (join.kind != "first" and join.waiter is not None and join.waiter.done())
        for future in waiters_of(task)
        for join in joins_of(future)
    )


def is_shielded_itself(future: object) -> bool:
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "") == _SHIELD_CALLBACK:
            return True
    return False


def _scopes_around(task: Any) -> Iterator[Any]:
    """anyio's cancel scopes, innermost first."""
    backend = sys.modules.get(_ANYIO)
    if backend is not None and task is not None and (states := backend._task_states):
        state = states.get(task)
        scope = state and state.cancel_scope
        while scope is not None:
            yield scope
            scope = scope._parent_scope


def _joins_by_name(callback: Any, owner: Any) -> Iterator[Join]:
    enclosed = functools.partial(_enclosed, callback)
    match getattr(callback, "__module__", ""), getattr(callback, "__qualname__", ""):
        case "asyncio.tasks", "gather.<locals>._done_callback":
            if enclosed("outer")._children:  # which `gathered_by` needs
                yield Join(enclosed("outer"))
        case "asyncio.tasks", "shield.<locals>._inner_done_callback":
            yield Join(enclosed("outer"), cancels=False)
        case "asyncio.tasks", "_wait.<locals>._on_completion":
            for_first = enclosed("return_when") == asyncio.FIRST_COMPLETED
            ends_at = _time_of(enclosed("timeout_handle"))
            waiter, rivals = enclosed("waiter"), enclosed("counter")
            yield Join(waiter, "first" if for_first else "all", rivals, ends_at, cancels=False)
        case "asyncio.tasks", "as_completed.<locals>._on_completion":  # before 3.13
            yield from _as_completed(enclosed("done"), enclosed("todo"), enclosed("timeout_handle"))
        case "asyncio.tasks", "_AsCompletedIterator._handle_completion":
            yield from _as_completed(owner._done, owner._todo, owner._timeout_handle)
        case "anyio._backends._asyncio", "TaskGroup._spawn.<locals>.task_done":
            group = enclosed("self")
            yield _group_join(group, Group(group.cancel_scope))


def _as_completed(done: Any, pending: Any, timer: object) -> Iterator[Join]:
    for getter in getattr(done, "_getters", ()):
        yield Join(getter, "first", len(pending), _time_of(timer), cancels=False)


def _group_join(task_group: object, group: Group) -> Join:
    exit_future = getattr(task_group, "_on_completed_fut", None)
    at_exit = exit_future is not None and getattr(group.opener, "_fut_waiter", None) is exit_future
    return Join(exit_future if at_exit else group.opener, "group", group=group, at_exit=at_exit)


def _time_of(timer: Any) -> float:
    if timer is None:
        return inf
    when = timer.when() if hasattr(timer, "when") else 0.0  # uvloop's, if it is due at once
    return inf if when is None else float(when)


def _enclosed(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
