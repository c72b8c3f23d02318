"""Which tasks wait for a given task. It adapts to asyncio and anyio, and reads their private names.

It walks up from a task through done-callbacks. A callback that it does not recognise leads
nowhere, which makes the wait presumed: slower to break, but never broken wrongly.
"""

import asyncio
import functools
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

_MAX_FUTURES = 10_000
_SHIELD_CALLBACK = "shield.<locals>._inner_done_callback"


class Join(Struct, frozen=True):
    certain: bool = True
    """The waiter cannot finish before the task does, unless it is cancelled."""
    blocking: bool = True
    """The waiter is suspended on it right now. A task group's body may still be running."""
    path: tuple[object, ...] = ()
    """The futures in between. They differ each time that the waiter starts to wait anew."""


def joiners(task: "asyncio.Task[Any] | None") -> dict[object, Join]:
    """`task` itself, and every task or future that waits for it."""
    found: dict[object, Join] = {task: Join()}
    frontier: list[Any] = [task] if task is not None else []
    for future in frontier:
        below = found[future]
        for waiter, step in _waiters(future):
            if waiter is None or waiter.done() or len(frontier) >= _MAX_FUTURES:
                continue
            join = Join(
                below.certain and step.certain,
                below.blocking and step.blocking,
                (*below.path, future),
            )
            known = found.get(waiter)
            if known is None or (join.certain, join.blocking) > (known.certain, known.blocking):
                found[waiter] = join
                frontier.append(waiter)
    return found


def is_plainly_awaited(task: "asyncio.Task[Any] | None", by: object) -> bool:
    join = joiners(task).get(by)
    return join is not None and join.certain


def is_abandoned(task: "asyncio.Task[Any] | None") -> bool:
    """Whether something that had to wait for `task` has ended first, as a failed `gather` does."""
    return any(
        step.certain and waiter is not None and waiter.done()
        for future in joiners(task)
        for waiter, step in _waiters(future)
    )


def is_shielded(task: "asyncio.Task[Any]") -> bool:
    """Whether `task`, or anything that waits for it, is inside an `asyncio.shield`."""
    return any(map(is_shielded_itself, joiners(task)))


def is_shielded_itself(future: object) -> bool:
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "") == _SHIELD_CALLBACK:
            return True
    return False


def _waiters(future: Any) -> Iterator[tuple[Any, Join]]:
    for callback, _ in getattr(future, "_callbacks", None) or ():
        owner = getattr(callback, "__self__", None)
        if isinstance(owner, asyncio.Task):
            if getattr(owner, "_fut_waiter", None) is future:
                yield owner, Join()
        elif isinstance(owner, asyncio.TaskGroup):
            yield _group_host(owner, getattr(owner, "_parent_task", None))
        elif isinstance(callback, functools.partial):
            if getattr(callback.func, "__name__", "") == "_release_waiter":  # wait_for, in 3.11
                yield callback.args[0], Join()
        else:
            yield from _from_closure(callback)


def _from_closure(callback: Any) -> Iterator[tuple[Any, Join]]:
    match getattr(callback, "__module__", ""), getattr(callback, "__qualname__", ""):
        case (
            "asyncio.tasks",
            "gather.<locals>._done_callback" | "shield.<locals>._inner_done_callback",
        ):
            yield _enclosed(callback, "outer"), Join()
        case "asyncio.tasks", "_wait.<locals>._on_completion":
            for_all = _enclosed(callback, "return_when") != asyncio.FIRST_COMPLETED
            yield _enclosed(callback, "waiter"), Join(certain=for_all)
        case "anyio._backends._asyncio", "TaskGroup._spawn.<locals>.task_done":
            group = _enclosed(callback, "self")
            scope = getattr(group, "cancel_scope", None)
            yield _group_host(group, getattr(scope, "_host_task", None))


def _group_host(group: object, host: object) -> tuple[Any, Join]:
    exit_future = getattr(group, "_on_completed_fut", None)
    at_exit = exit_future is not None and getattr(host, "_fut_waiter", None) is exit_future
    return host, Join(blocking=at_exit)


def _enclosed(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)].cell_contents if name in names else None
