"""The background tasks and the timers of one instance of an actor. `ActorWork` owns both lists."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from unknot.actors.kernel.background import Work
from unknot.actors.kernel.call import Body, Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.wait import Task


class ActorWork:
    __slots__ = ("_mailbox", "_timers", "tasks")

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self.tasks: dict[Task, None] = {}
        self._timers: list[_Ticker] = []

    def start_soon(self, fn: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> Task:
        mailbox = self._mailbox
        task = mailbox.scheduler.start_background(
            mailbox.home, mailbox.address, _name(fn), partial(fn, *args), site=mailbox.site
        )
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def every(self, seconds: float, fn: Work) -> None:
        self._timers.append(_Ticker(self._mailbox, seconds, fn))

    def stop_timers(self) -> None:
        timers, self._timers = self._timers, []
        for timer in timers:
            timer.cancel()

    def cancel(self) -> None:
        self.stop_timers()
        for task in self.tasks:
            if not task.cancelling():
                task.cancel()

    async def finish(self, seconds: float) -> None:
        """Cancel it all, and give the tasks this long to unwind."""
        self.cancel()
        if self.tasks:
            await asyncio.wait(self.tasks, timeout=seconds)


def new_hook(mailbox: Mailbox, name: str, body: Body) -> Call:
    """A turn that the runtime starts itself, on a new chain."""
    home = mailbox.home
    return Call(None, None, home, home.new_chain(), 0, name, mailbox, "hook", (), {}, body)


class _Ticker:
    def __init__(self, mailbox: Mailbox, seconds: float, fn: Work) -> None:
        self._mailbox = mailbox
        self._seconds = seconds
        self._fn = fn
        self._tick: Call | None = None
        self._due = mailbox.home.time()
        self._arm()

    def cancel(self) -> None:
        self._handle.cancel()
        if self._tick is not None and not self._tick.started:
            self._tick.cancel()

    def _arm(self) -> None:
        home = self._mailbox.home
        self._due += self._seconds
        if self._due <= home.time():
            self._due = home.time() + self._seconds
        self._handle = home.loop.call_at(self._due, self._ring, context=contextvars.Context())

    def _ring(self) -> None:
        self._arm()
        if self._tick is None or self._tick.is_done():
            self._tick = new_hook(self._mailbox, _name(self._fn), self._fn)
            self._mailbox.post(self._tick, False)


def _name(fn: object) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__))
