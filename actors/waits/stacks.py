"""Where a suspended turn awaits, as files, lines and function names. It never reads a value."""

import asyncio
import gc
import heapq
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from types import FrameType

from msgspec import Struct
from msgspec.structs import replace

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Activity, Task, Vertex
from unknot.actors.waits.frames import suspended_in
from unknot.actors.waits.joins import groups_around, joins_of, waiters_of
from unknot.actors.waits.parts import TaskPart
from unknot.actors.waits.view import View
from unknot.core.events import TurnStalled
from unknot.core.log import LIBRARY_PATHS, place

MAX_FRAMES = 40
_MAX_TASKS = 64
"""How many of a turn's tasks are looked into."""
_MAX_SIBLINGS = 8
_PLUMBING = ("anyio.", "asyncio.", "unknot.actors.", "unknot.otel.")
_JOINERS = ("asyncio.tasks", "asyncio.taskgroups")


class AwaitStack(Struct, frozen=True):
    """Where one turn awaits."""

    awaits_at: str
    """The innermost line of the app's own code. Empty if the turn is in none, as in a commit."""
    stack: tuple[str, ...]
    """From the handler inwards, without the frames of asyncio, anyio and the runtime."""
    is_in_store: bool = False


def activity_behind(vertex: Vertex | None) -> tuple[Activity | None, Task | None]:
    """A stall is reported of a turn, or of one task of an activity, such as a lock's holder."""
    if isinstance(vertex, TaskPart):
        return vertex.owner, vertex.task
    return (vertex, vertex.runner) if isinstance(vertex, Call) else (None, None)


def with_stack(event: TurnStalled, views: Iterable[View]) -> TurnStalled:
    """`event.call_id` is the key of what has stalled. It may be in another process."""
    for view in views:
        activity, task = activity_behind(view.find(event.call_id))
        if activity is not None:
            where = trace(task)
            event = replace(event, awaits_at=where.awaits_at, stack=where.stack)
            if isinstance(activity, Call) and isinstance(mailbox := activity.mailbox, Mailbox):
                queued = sum(1 for _ in mailbox.waiting())
                event = replace(event, call_id=view.key_of(activity), queued=queued)
            break
    return event


def trace(task: Task | None) -> AwaitStack:
    """Of several tasks that a turn waits for, it shows the one that is deepest in the app."""
    if task is None:
        return AwaitStack("", ())
    branches = _branches(task, [], set())
    frames = max(branches, key=lambda each: (len(_own(each)), len(each)))
    own = _own(frames)
    is_in_store = any(_is_in_store(frame) for _, frame in suspended_in(task))
    if (omitted := len(frames) - MAX_FRAMES) > 0:
        del frames[MAX_FRAMES // 2 : -MAX_FRAMES // 2]
    stack = list(map(place, frames))
    if omitted > 0:
        stack.insert(MAX_FRAMES // 2, f"({omitted:,} more here)")
    return AwaitStack(place(own[-1]) if own else "", tuple(stack), is_in_store)


def _branches(task: Task, above: list[FrameType], seen: set[Task]) -> Iterator[list[FrameType]]:
    """The stack of `task`, and that stack continued into each task that it waits for."""
    seen.add(task)
    # `suspended_in` runs on into a task that is awaited directly, whose frames may thus be above.
    frames = list(dict.fromkeys([*above, *_frames(task)]))
    yield frames
    children = {*_joined(task), *_in_anyio_groups(task)} - seen
    for child in heapq.nsmallest(_MAX_SIBLINGS, children, key=_order_of_creation):
        if len(seen) < _MAX_TASKS and child not in seen and task in waiters_of(child):
            yield from _branches(child, frames, seen)


def _order_of_creation(task: Task) -> tuple[int, str]:
    """asyncio names its tasks "Task-9", "Task-10" and so on."""
    return len(task.get_name()), task.get_name()


def _joined(task: Task) -> Iterator[Task]:
    """Unfinished tasks that `task` may be waiting for, in `gather`, `wait` or a task group.

    asyncio has no way to ask for them, so they are sought in what its waiting coroutines hold.
    """
    held: list[object] = []
    for coroutine, frame in suspended_in(task):
        awaited = getattr(coroutine, "cr_await", None) or getattr(coroutine, "ag_await", None)
        if _module(frame) in _JOINERS:
            held += gc.get_referents(coroutine)
        elif not asyncio.iscoroutine(awaited):  # the iterator of a future, such as a `gather`
            held += filter(asyncio.isfuture, gc.get_referents(awaited))
    opened: set[int] = set()
    for thing in held:  # it grows as the loop goes
        if id(thing) in opened or (isinstance(thing, asyncio.Future) and thing.done()):
            continue
        opened.add(id(thing))
        if isinstance(thing, asyncio.Task):
            yield thing
        elif isinstance(thing, asyncio.Future | asyncio.TaskGroup | dict | list | set):
            held += gc.get_referents(thing)


def _in_anyio_groups(task: Task) -> Iterator[Task]:
    """Until a group's exit, its tasks may be bystanders, such as a heartbeat.

    But if `task` awaits in a library, a task that a library started is followed even so. That is
    how agent libraries run tools.
    """
    awaits_a_library = any(map(_is_in_a_library, _frames(task)[-1:]))
    for group in groups_around(task):
        for child in islice(group.children(), _MAX_TASKS) if group.opener is task else ():
            at_exit = any(join.at_exit for join in joins_of(child))
            if at_exit or (awaits_a_library and any(map(_is_in_a_library, _frames(child)[:1]))):
                yield child


def _frames(task: Task) -> list[FrameType]:
    return [frame for _, frame in suspended_in(task) if not _module(frame).startswith(_PLUMBING)]


def _own(frames: list[FrameType]) -> list[FrameType]:
    """An app that is installed among the libraries is known by its handler's package."""
    frames = list(takewhile(lambda frame: not _is_in_store(frame), frames))
    packages = [_module(frame).partition(".")[0] for frame in frames]
    return [
        frame
        for frame, package in zip(frames, packages, strict=True)
        if package == packages[0] or not _is_in_a_library(frame)
    ]


def _is_in_store(frame: FrameType) -> bool:
    return _module(frame).startswith(("unknot.storage.", "unknot.actors.durable.transactions"))


def _is_in_a_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(LIBRARY_PATHS)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
