"""Work that an actor owns: background tasks and timers."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from unknot.actors.call import DONE, Call, Task

if TYPE_CHECKING:
    from unknot.actors.cell import Cell


class Chores:
    __slots__ = ("_cell", "_timers", "tasks")

    def __init__(self, cell: "Cell") -> None:
        self._cell = cell
        self.tasks: dict[Task, None] = {}
        self._timers: list[_Timer] = []

    def start_soon(self, fn: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> None:
        cell = self._cell
        if cell.life().ended:
            cell.life().check_open()
        task = cell.domain.start_errand(cell.address, _name(fn), lambda: fn(*args))
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)

    def every(self, seconds: float, fn: Callable[[], Awaitable[object]]) -> None:
        if not self._cell.life().stopping and not self._cell.domain.hub.closing:
            self._timers.append(_Timer(self._cell, seconds, fn))

    def stop_timers(self) -> None:
        for timer in self._timers:
            timer.cancel()
        self._timers.clear()

    def cancel(self) -> None:
        self.stop_timers()
        for task in self.tasks:
            if not task.cancelling():
                task.cancel()

    async def finish(self) -> None:
        self.cancel()
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=self._cell.domain.hub.shutdown)


class _Timer:
    def __init__(self, cell: "Cell", seconds: float, fn: Callable[[], Awaitable[object]]) -> None:
        self._cell = cell
        self._seconds = seconds
        self._fn = fn
        self._tick: Call | None = None
        self._due = cell.domain.time()
        self._arm()

    def cancel(self) -> None:
        self._handle.cancel()
        if self._tick is not None and not self._tick.started:
            self._tick.cancel()

    def _arm(self) -> None:
        domain = self._cell.domain
        self._due += self._seconds
        if self._due <= domain.time():
            self._due = domain.time() + self._seconds
        self._handle = domain.loop.call_at(self._due, self._ring, context=contextvars.Context())

    def _ring(self) -> None:
        self._arm()
        if self._tick is None or self._tick.state == DONE:
            self._tick = self._cell.domain.internal_call(self._cell, _name(self._fn), self._fn)
            self._cell.post(self._tick, False)


def _name(fn: object) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))
