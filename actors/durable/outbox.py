"""Sends one domain's scheduled calls. It owns the window of those that are on their way.

Pending calls stay in the store, and only those in the window are in memory. From one sender to one
target only one call is on its way, and the next is not read until its outcome has been committed.
That keeps them in order, through retries and crashes too.
"""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final, Protocol

from msgspec.structs import replace

from unknot.actors.durable import scheduled
from unknot.actors.durable.window import SLOW_SECONDS, SendWindow
from unknot.actors.kernel.log import log
from unknot.actors.kernel.outcome import text_of
from unknot.actors.kernel.wait import Home
from unknot.policies.events import ScheduleDead
from unknot.storage.ownership import Ownership
from unknot.storage.rows import Change, ScheduledCall
from unknot.transport.errors import StoreError

POLL_SECONDS: Final = 1.0
"""The longest between two looks at the store, where another process may have resent a call."""
_LEAST_PAUSE: Final = 1e-6
_LOG_SECONDS: Final = {True: 10.0, False: 3600.0}
"""The least time between two logged failures, by whether the call is dead."""


class Closing(Protocol):
    begun: bool


class Outbox:
    """A store that nobody polls gives `after_look`, to do its upkeep after each look for due calls.

    Every change to the scheduled calls then causes a look.
    """

    def __init__(
        self,
        home: Home,
        ownership: Ownership,
        closing: Closing,
        send: Callable[[ScheduledCall], Awaitable[None]],
        after_look: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self._home = home
        self._ownership = ownership
        self._store = ownership.store
        self._closing = closing
        self._send = send
        self._window = SendWindow(home.name)
        self._woken = asyncio.Event()
        self._serials = itertools.count(1)
        self._latest = float("-inf")
        self._quiet_until = dict.fromkeys(_LOG_SECONDS, float("-inf"))
        self._after_look = after_look
        self._next_look = math.inf
        """When the loop will next read the store. It is infinite during a read."""

    def now(self) -> float:
        """It never runs backwards, which would reorder one actor's calls."""
        self._latest = max(self._latest, self._store.now())
        return self._latest

    def new_id(self) -> str:
        """Ids sort in the order in which they were made. The token keeps a new or restored store
        from making an id that a receiver already remembers."""
        ownership = self._ownership
        return f"{ownership.lease.epoch:08x}-{next(self._serials):010x}-{ownership.token}"

    def expect(self, due: float) -> None:
        """A commit has changed the scheduled calls. `due` is the earliest time of its new ones."""
        if due < self._next_look or self._after_look is not None:
            self._woken.set()

    async def run(self) -> None:
        poll = POLL_SECONDS if self._store.is_shared else math.inf
        while self._may_send():
            self._woken.clear()
            self._next_look = math.inf
            try:
                later = await self._start_what_is_due()
            except StoreError:
                later = self.now() + POLL_SECONDS
            if self._after_look is not None:
                await self._after_look()
            now = self.now()
            self._next_look = min(now + poll, math.inf if later is None else later)
            # The least pause keeps a clock that rounds down from making this spin.
            pause = max(self._next_look - now, _LEAST_PAUSE)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if pause == math.inf else pause):
                    await self._woken.wait()

    def _may_send(self) -> bool:
        return not self._closing.begun and self._ownership.lost is None

    async def _start_what_is_due(self) -> float | None:
        """Returns when the next call falls due."""
        window = self._window
        calls, later = await self._store.due(
            self._home.name, self.now(), window.room(), frozenset(window.queues)
        )
        now, start = self.now(), self._home.background.start
        for call in calls if self._may_send() else ():
            if window.start(call, now):
                work = partial(self._attempt, call)
            elif (send_at := window.put_off(call, now)) is not None:
                work = partial(self._put_off, replace(call, send_at=send_at))
            else:
                later = min(now + SLOW_SECONDS, math.inf if later is None else later)
                continue
            task = start(call.sender, "schedule", work, awaited=True)
            task.add_done_callback(partial(self._ended, call))
        return later

    def _ended(self, call: ScheduledCall, task: object) -> None:
        self._window.end(call)
        self._woken.set()

    async def _put_off(self, call: ScheduledCall) -> None:
        await self._record(Change(call.sender, update=call))

    async def _attempt(self, call: ScheduledCall) -> None:
        if call.first_sent is None:
            # On disk first, since how long it may be resent counts from here.
            call = replace(call, first_sent=self.now())
            if not await self._record(Change(call.sender, update=call)):
                return
        after = await self._outcome_of(call)
        finish = call.id if after is None else None
        recorded = await self._record(Change(call.sender, update=after, finish=finish))
        if recorded and after is not None and after.dead:
            await self._report_dead(after)

    async def _outcome_of(self, call: ScheduledCall) -> ScheduledCall | None:
        """Send the call, and return what is left of it."""
        if scheduled.is_too_old(call, self.now()):
            return scheduled.given_up_as_too_old(call)
        try:
            await self._ownership.confirm()
            await self._send(call)
        except Exception as error:
            failed = scheduled.after_failure(call, error, text_of(error), self.now())
            self._log_failure(failed, error)
            return failed
        return scheduled.after_success(call, self.now())

    def _log_failure(self, call: ScheduledCall, error: Exception) -> None:
        """Log now and then, since a dead letter has no traceback and may take a week to come."""
        now = self._home.time()
        if call.attempts > scheduled.HANDLER_RETRIES and now >= self._quiet_until[call.dead]:
            self._quiet_until[call.dead] = now + _LOG_SECONDS[call.dead]
            log.warning(
                "the call to %s.%s that %s scheduled has failed %d times",
                *(call.target, call.method, call.sender, call.attempts),
                exc_info=error,
            )

    async def _record(self, change: Change) -> bool:
        """Try until it is committed. False if that is left to the domain's next owner."""
        for tries in itertools.count():
            if await self._ownership.commit(change) is None:
                return True
            if not self._may_send():
                break
            await asyncio.sleep(min(scheduled.backoff(tries), POLL_SECONDS))
        return False

    async def _report_dead(self, call: ScheduledCall) -> None:
        with contextlib.suppress(StoreError):
            if await self._store.call(call.id) is None:  # it was unscheduled during its last try
                return
        self._home.events.emit(
            ScheduleDead,
            id=call.id,
            sender=call.sender,
            address=call.target,
            method=call.method,
            attempts=call.attempts,
            error=call.error,
        )
