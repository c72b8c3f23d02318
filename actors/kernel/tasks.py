"""The tasks in which turns and background work run. Only the scheduler makes them.

Making a task costs more than the rest of a call, so one task may run turn after turn. No turn can
tell: the task is used again only while `is_unused` finds it as good as new.
"""

import asyncio
import sys
from collections.abc import Callable, Collection, Coroutine
from contextvars import Context, ContextVar
from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

from msgspec import Struct

from unknot.actors.kernel.wait import Activity, Wait, current_activity


class TaskRecord(Struct):
    """What the scheduler knows of one of its tasks."""

    serial: int
    context: Context
    inherited: tuple[tuple[ContextVar[Any], object], ...]
    is_shielded: Callable[[asyncio.Task[Any]], bool]
    traces_when_new: int = 0
    touched: bool = False
    open_at_cancel: Collection[Wait] = ()
    """Its activity's waits when the task was last cancelled."""


def _touches(method: Callable[..., Any]) -> Any:
    def touching(task: "OwnedTask", /, *args: Any, **kwargs: Any) -> Any:
        task.record.touched = True
        return method(task, *args, **kwargs)

    return touching


class OwnedTask(asyncio.Task[Any]):
    """A task that records whether anything was done to it."""

    __slots__ = ("record",)
    record: TaskRecord

    def __init__(
        self, work: Coroutine[Any, Any, Any], loop: asyncio.AbstractEventLoop, record: TaskRecord
    ) -> None:
        object.__setattr__(self, "record", record)
        # Not through `create_task`: an eager task factory would run a turn inside its caller.
        super().__init__(work, loop=loop, context=record.context)

    def __hash__(self) -> int:
        return self.record.serial  # so that a set of tasks has one order in each simulated run

    @property
    def activity(self) -> Activity | None:
        """The turn or background work that it runs, or ran last."""
        return self.record.context.get(current_activity)

    def is_unused(self) -> bool:
        """Whether nothing refers to the task or has changed it, or its context, since it began.

        Call this from one place only, since the count of references depends on the caller.
        """
        record = self.record
        # None of the three can fall below what it was, so their sum shows a rise in any.
        traces = getrefcount(self) + getweakrefcount(self) + len(record.context)
        if not record.traces_when_new:
            record.traces_when_new = traces
            return True
        if record.inherited:
            for variable, value in record.inherited:
                if record.context.get(variable, record) is not value:
                    return False
        return traces == record.traces_when_new and not record.touched

    def cancel_waits(self) -> None:
        """Its activity has failed: cancel the waits that are open, except those under a shield."""
        for wait in self._unshielded_waits():
            # Another task that began to wait after the cancellation was shielded from it.
            if not self.cancelling() or wait in self.record.open_at_cancel or wait.task is self:
                wait.cancel()

    @_touches
    def cancel(self, msg: Any = None) -> bool:
        # Look now, since a shield that has been cancelled leaves no sign of itself.
        self.record.open_at_cancel = set(self._unshielded_waits())
        return super().cancel(msg)

    def _unshielded_waits(self) -> list[Wait]:
        waits = (self.activity and self.activity.waits) or ()
        for wait in waits:
            if not wait.shielded and wait.task is not None and self.record.is_shielded(wait.task):
                wait.mark_shielded()
        return [wait for wait in waits if not wait.shielded]

    __setattr__ = _touches(asyncio.Task.__setattr__)
    add_done_callback = _touches(asyncio.Task.add_done_callback)
    get_coro = _touches(asyncio.Task.get_coro)
    get_name = _touches(asyncio.Task.get_name)
    set_name = _touches(asyncio.Task.set_name)
    if sys.version_info >= (3, 12):
        get_context = _touches(asyncio.Task.get_context)
