"""A domain's deadlines, under one loop timer. A timer for each call would halve the throughput.

It owns each watched call's `expiry`. While nothing is watched, no timer is set.
"""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Protocol

from unknot.core.timers import TimerEntry, TimerQueue


class Expiring(Protocol):
    """Something with a deadline, such as a call."""

    expiry: TimerEntry | None

    def is_done(self) -> bool: ...

    def expire(self) -> None: ...


class Timer:
    """Calls `ring(now)` no later than the earliest time that it has been set to."""

    def __init__(self, loop: asyncio.AbstractEventLoop, ring: Callable[[float], None]) -> None:
        self._loop = loop
        self._ring = ring
        self._context = contextvars.Context()
        self._handle: asyncio.Handle | None = None
        self._when = 0.0

    def set(self, when: float | None) -> None:
        if self._handle is not None:
            if when is not None and self._when <= when:
                return
            self._handle.cancel()
            self._handle = None
        if when is not None:
            self._when = when
            self._handle = self._loop.call_at(when, self._fire, context=self._context)

    def _fire(self) -> None:
        self._handle = None
        # uvloop rounds to a millisecond, and so may ring just before the time.
        self._ring(max(self._when, self._loop.time()))


class Deadlines:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timers = TimerQueue()
        self._timer = Timer(loop, self._ring)

    def watch(self, call: Expiring, deadline: float) -> None:
        """Expire the call at `deadline`, unless it already has an earlier one."""
        if not call.is_done() and (call.expiry is None or deadline < call.expiry.when):
            self._timers.cancel(call.expiry)
            call.expiry = self._timers.at(deadline, call.expire)
            self._timer.set(deadline)

    def forget(self, call: Expiring) -> None:
        if call.expiry is not None:
            self._timers.cancel(call.expiry)
            call.expiry = None
            self._timer.set(self._timers.next_time())

    def pending(self) -> bool:
        return self._timers.next_time() is not None

    def _ring(self, now: float) -> None:
        self._timers.run_due(now)
        self._timer.set(self._timers.next_time())
