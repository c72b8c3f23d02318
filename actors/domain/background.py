"""Work that nobody calls for: background tasks, compensations and ticks.

`Background` starts such tasks for a domain, and reports the errors that they end in. `ActorWork`
owns the list of those that belong to one instance of an actor, and of its timers.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, cast

from unknot.actors.kernel.call import Body, Call
from unknot.actors.kernel.mailbox import Mailbox
from unknot.actors.kernel.patience import PATIENCE_SECONDS, next_pause
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.tasks import OwnedTask
from unknot.actors.kernel.wait import Activity, Home, Task
from unknot.transport.errors import (
    ActorNotFound,
    ActorStopped,
    CallDenied,
    DeadlockError,
    DomainUnreachable,
    StoreError,
)

Work = Callable[[], Awaitable[object]]

_MAY_PASS = (ActorNotFound, ActorStopped, CallDenied, DomainUnreachable, StoreError)
_LAST_SECONDS = 0.5
"""How long a compensation is kept once a shutdown has begun."""
_LONGEST_PAUSE = 2.0
"""A shutdown waits out a compensation's pause, so that it gets a last try."""


class BackgroundActivity(Activity):
    works_for: str

    @property
    def address(self) -> str:
        return self.works_for


class Background:
    def __init__(self, home: Home, scheduler: Scheduler) -> None:
        self._home = home
        self._scheduler = scheduler

    def start(self, address: str, name: str, work: Work, *, awaited: bool = False) -> Task:
        home = self._home
        activity = BackgroundActivity(None, None, home, home.new_chain(), 0, name, address)
        run = partial(self._run, activity, work)
        return self._scheduler.start_background(activity, run, awaited=awaited)

    def compensate(self, address: str, calls: list[Callable[[], Awaitable[Any]]]) -> None:
        if not self._home.halted:
            self.start(address, "compensate", partial(self._undo, address, calls), awaited=True)

    async def _run(self, activity: Activity, work: Work) -> None:
        task = cast(OwnedTask, asyncio.current_task())
        try:
            await work()
        except (asyncio.CancelledError, Exception) as error:
            task.cancel_waits()
            if isinstance(error, asyncio.CancelledError):
                raise
            self._home.events.report_lost(activity.address, activity.method, error)

    async def _undo(self, address: str, calls: list[Callable[[], Awaitable[Any]]]) -> None:
        """Newest first. One that cannot start yet holds up those before it."""
        home, left = self._home, list(calls)
        since: float | None = None
        try:
            while left:
                try:
                    await left[-1]()
                except Exception as error:
                    since = home.time() if since is None else since
                    waited = home.time() - since
                    patience = _LAST_SECONDS if home.router.is_closing() else PATIENCE_SECONDS
                    if _may_start_later(error) and waited < patience:
                        await asyncio.sleep(next_pause(waited, _LONGEST_PAUSE))
                        continue
                    home.events.report_lost(address, "compensate", error)
                left.pop()
                if not home.router.is_closing():  # in a shutdown they share their last seconds
                    since = None
        except asyncio.CancelledError:
            cut = f"the domain shut down before {len(left)} of a turn's compensations had ended"
            home.events.report_lost(address, "compensate", ActorStopped(cut, started=None))
            raise


def _may_start_later(error: Exception) -> bool:
    if isinstance(error, DeadlockError):
        return error.started is False and error.retryable
    return isinstance(error, _MAY_PASS) and error.started is False


class ActorWork:
    __slots__ = ("_mailbox", "_timers", "tasks")

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self.tasks: dict[Task, None] = {}
        self._timers: list[_Ticker] = []

    def start_soon(self, fn: Callable[..., Awaitable[object]], args: tuple[Any, ...]) -> Task:
        mailbox = self._mailbox
        task = mailbox.home.background.start(mailbox.address, _name(fn), partial(fn, *args))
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
