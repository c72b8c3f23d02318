"""Sends one domain's scheduled calls. It owns the window of those that are on their way.

Pending calls stay in the store, and only those in the window are in memory. From one sender to one
target only one call is on its way, and the next is not read until its outcome has been committed.
That keeps them in order, through retries and crashes too.
"""

import asyncio
import contextlib
import itertools
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final

from msgspec.structs import replace

from unknot.actors.border.failure_log import FailureLog
from unknot.actors.durable import scheduled
from unknot.actors.durable.census import Census
from unknot.actors.durable.delivery import Delivery
from unknot.actors.durable.window import SendWindow
from unknot.actors.kernel.placement import CLOSED, GONE, Phase, Placement
from unknot.actors.kernel.scheduler import Scheduler
from unknot.actors.kernel.wait import Activity, Home, ensure_activity
from unknot.core.backoff import backoff
from unknot.core.errors import StoreError
from unknot.core.events import ScheduleDead
from unknot.storage.rows import RUNS, Change, ScheduledCall
from unknot.storage.writer import Writer

POLL_SECONDS: Final = 1.0
"""The longest between two looks at the store, where another process may have resent a call."""
_LEAST_PAUSE: Final = 1e-6

Update = Callable[[ScheduledCall, float], ScheduledCall | None]
"""What becomes of a call at some time. None ends it."""


class _LeftToSuccessor(Exception):
    """Ends the wait for a call that is on its way, when its partition is closed for a move."""


def _leave_if_closed(attempt: Activity, phase: Phase) -> None:
    """A turn that has begun in this node is left to finish, like any other."""
    for wait in list(attempt.waits or ()) if phase is CLOSED else ():
        if not wait.started:
            wait.fail(_LeftToSuccessor())


class Outbox:
    """The loop that looks in the store for a domain's due calls, and sends them.

    A store that nobody polls gives `after_look`, to do its upkeep after each look. Every change to
    the scheduled calls then causes a look.
    """

    def __init__(
        self,
        home: Home,
        scheduler: Scheduler,
        writer: Writer,
        placement: Placement,
        delivery: Delivery,
        census: Census,
        after_look: Callable[[], Awaitable[None]] | None,
    ) -> None:
        self._home = home
        self._scheduler = scheduler
        self._writer = writer
        self._store = writer.store
        self._placement = placement
        self._arrived: frozenset[int] | None = frozenset() if placement.is_spread else None
        """The partitions whose runs are yet to be resumed. None stands for all."""
        self._delivery = delivery
        self._census = census
        self._window = SendWindow()
        self._woken = asyncio.Event()
        self._serials = itertools.count(1)
        self._failures = FailureLog()
        self._after_look = after_look
        self._next_look = math.inf
        """When the loop will next read the store. It is infinite during a read."""

    def now(self) -> float:
        return self._writer.lease.clock.now()

    def new_id(self, epoch: int) -> str:
        """Ids sort in the order in which they were made. The token keeps a new or restored store
        from making an id that a receiver already remembers."""
        return f"{epoch:08x}-{next(self._serials):010x}-{self._writer.lease.token}"

    def adopt(self, partitions: frozenset[int]) -> None:
        self._arrived = partitions.union(self._arrived or ())
        self._woken.set()

    def expect(self, due: float) -> None:
        """A commit has changed the scheduled calls. `due` is the earliest time of its new ones."""
        if due < self._next_look or self._after_look is not None:
            self._woken.set()

    async def run(self) -> None:
        await self._placement.until_set_up()  # until then, a call's receiver may not exist
        poll = POLL_SECONDS if self._store.is_shared else math.inf
        while self._writer.lease.lost is None:
            self._woken.clear()
            self._next_look = math.inf
            try:
                while (arrived := self._arrived) != frozenset():
                    await self._store.resume_runs(self._home.node, arrived)
                    self._arrived = (self._arrived or frozenset()).difference(arrived or ())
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

    def _may_send(self, call: ScheduledCall) -> bool:
        is_serving = self._placement.partition_of(call.sender).is_serving()
        return is_serving and self._writer.lease.lost is None

    async def _start_what_is_due(self) -> float | None:
        """Returns when the next call falls due."""
        placement, room = self._placement, self._window.room()
        if not (serving := [each.number for each in placement.owned.values() if each.is_serving()]):
            return None
        if placement.is_spread:
            room = replace(room, partitions=frozenset(serving))
        calls, later = await self._store.due(self._home.name, self.now(), room)
        for call in calls:
            if self._may_send(call) and self._window.start(call):
                work = partial(self._wake if call.target == RUNS else self._attempt, call)
                task = self._scheduler.start_background(
                    self._home, call.sender, "schedule", work, awaited=True
                )
                task.add_done_callback(partial(self._ended, call))
        return later

    def _ended(self, call: ScheduledCall, task: object) -> None:
        self._window.end(call)
        self._woken.set()

    async def _wake(self, call: ScheduledCall) -> None:
        """A run's actor changes the call itself, unless it cannot be activated."""
        if not self._may_send(call):
            return
        try:
            await self._delivery.wake(call)
        except Exception as error:
            if call.attempts:  # the first try may only have come before the actor did
                what = f"a run of {call.sender}.{call.method} could not be resumed"
                self._log(call, what, error)
            with contextlib.suppress(StoreError):
                if (stored := await self._store.call(call.id)) and stored.send_at <= self.now():
                    await self._record(stored, scheduled.not_woken)

    async def _attempt(self, call: ScheduledCall) -> None:
        partition = self._placement.partition_of(call.sender)
        instead = self._with_lead(scheduled.instead_of_attempt)
        if instead(call, self.now()) is not None:
            if (left := await self._record(call, instead)) is not None:
                await self._report(left, None)
            return
        # On disk first, so that an attempt counts even if it ends the process.
        if (begun := await self._record(call, scheduled.begun)) is None:
            return
        self._census.on_sending(call.id)
        try:
            await self._writer.lease.confirm()
            if partition.phase in (CLOSED, GONE):
                raise _LeftToSuccessor
            with partition.watched(partial(_leave_if_closed, ensure_activity())):
                await self._delivery.send(begun)
        except _LeftToSuccessor:
            await self._record(begun, scheduled.taken_back)
        except Exception as error:
            failed = self._with_lead(partial(scheduled.after_failure, error))
            if (left := await self._record(begun, failed)) is not None:
                self._census.on_failed(left)
            await self._report(left or begun, error)
        else:
            self._census.on_answered(begun)
            await self._record(begun, self._with_lead(scheduled.after_success))
        finally:
            self._census.on_sent(call.id)

    def _with_lead(
        self, update: Callable[[ScheduledCall, float, float], ScheduledCall | None]
    ) -> Update:
        return lambda call, now: update(call, now, self._writer.lease.clock.calendar_lead())

    async def _record(self, call: ScheduledCall, update: Update) -> ScheduledCall | None:
        """Commit what `update` makes of the call, and return that.

        It is None if the call is gone, or is left to the domain's next owner.
        """
        for tries in itertools.count():
            with contextlib.suppress(StoreError):
                if call.name is not None:  # its sender may have given its name to another call
                    if (stored := await self._store.call(call.id)) is None:
                        break
                    call = replace(call, name=stored.name, every=stored.every, cron=stored.cron)
                after = update(call, self.now())
                change = Change(call.sender, update=after, finish=None if after else call.id)
                if await self._writer.commit(change) is None:
                    return after
            if not self._may_send(call):
                break
            await asyncio.sleep(backoff(POLL_SECONDS / 4, POLL_SECONDS, doublings=tries))
        return None

    def _log(self, call: ScheduledCall, what: str, error: Exception | None) -> None:
        """A receiver that is not up yet gets one line, since no traceback would say more."""
        if scheduled.is_unavailable(error):
            what, error = f"{what}: {type(error).__name__}: {error}", None
        self._failures.record(self._home.time(), logging.WARNING, call.method, what, error)

    async def _report(self, call: ScheduledCall, error: Exception | None) -> None:
        """Log a failure, and announce a dead letter."""
        what = f"the call to {call.target}.{call.method} that {call.sender} scheduled"
        if call.attempts:
            what += f" has failed {'once' if call.attempts == 1 else f'{call.attempts} times'}"
        else:
            what += " has failed, and waits for its next tick"
        if error is None:
            what += f": {call.error}"
        self._log(call, what, error)
        if not call.dead:
            return
        with contextlib.suppress(StoreError):
            if await self._store.call(call.id) is None:  # it was forgotten during its last try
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
