"""Where a suspended turn awaits, as files, lines and function names. It never reads a value."""

import sysconfig
from collections.abc import Iterable
from types import FrameType

from msgspec import Struct
from msgspec.structs import replace

from unknot.actors.kernel.call import Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Activity, Task, Vertex
from unknot.actors.waits.joins import suspended_in
from unknot.actors.waits.parts import Part
from unknot.actors.waits.view import View
from unknot.policies.events import TurnStalled

MAX_FRAMES = 40
_RUNTIME = ("asyncio.", "unknot.actors.", "unknot.otel.")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Trace(Struct, frozen=True):
    awaits_at: str
    """The innermost line of the app's own code."""
    stack: tuple[str, ...]
    """From the handler inwards, without the frames of asyncio and of the runtime."""


def activity_behind(vertex: Vertex | None) -> tuple[Activity | None, Task | None]:
    """A stall is reported of a turn, or of one task of an activity, such as a lock's holder."""
    if isinstance(vertex, Part):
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


def trace(task: Task | None) -> Trace:
    frames = [frame for _, frame in suspended_in(task) if not _module(frame).startswith(_RUNTIME)]
    if not frames:
        return Trace("", ())
    # An app that is installed among the libraries is known by its handler's package.
    package = _module(frames[0]).partition(".")[0]
    own = [
        frame
        for frame in frames
        if not frame.f_code.co_filename.startswith(_LIBRARIES)
        or _module(frame).partition(".")[0] == package
    ]
    if len(frames) > MAX_FRAMES:
        del frames[MAX_FRAMES // 2 : -MAX_FRAMES // 2]
    return Trace(place(own[-1]), tuple(map(place, frames)))


def place(frame: FrameType) -> str:
    """It quotes no source, which could hold a value."""
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_qualname}"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
