"""What one domain knows of its scheduled calls, for snapshots and events.

It owns the counts and the first dead letters that were last read from the store, and the tallies
of what this process has delivered, cancelled and failed to deliver.
"""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Iterable
from typing import Final

from unknot.actors.durable.listing import DeadLetter, letter_of, run_id_of
from unknot.actors.kernel.wait import Home
from unknot.core.address import parse
from unknot.core.errors import StoreError
from unknot.core.events import Event, ScheduleCancelled, ScheduleDelivered, ScheduleFailed
from unknot.storage.rows import RUNS, Backlog, Change, ScheduledCall
from unknot.storage.store import Store

MAX_LETTERS: Final = 20
MAX_EVENTS: Final = 10
"""How many events of each kind are emitted in `EVENT_PERIOD`. The tallies count the rest too."""
EVENT_PERIOD: Final = 10.0
_LEAST_GAP: Final = 0.1
_LONGEST_GAP: Final = 1.0
"""The longest between two readings. Another process may change the calls, and tells nobody."""
_LETTERS_GAP: Final = 5.0
_NONE: Final = Backlog(0, 0)


class Census:
    """A domain's counts of its scheduled calls.

    `is_empty` says that the domain can have none until `forget` is called.
    """

    def __init__(self, home: Home, *, is_empty: bool) -> None:
        self.letters: tuple[DeadLetter, ...] = ()
        self.tallies: Counter[type[Event]] = Counter()
        self._home = home
        self._backlog: dict[str, Backlog] | None = {} if is_empty else None
        """By the kind of the sender."""
        self._grown: dict[tuple[str, bool], int] = {}
        """For a kind's pending or dead calls, the first reading that will have their latest."""
        self._readings = 0
        self._changed = asyncio.Event()
        self._letters_due = -math.inf
        self._period_ends = -math.inf
        self._announced: Counter[type[Event]] = Counter()
        self._unannounced: Counter[type[Event]] = Counter()
        self._has_run: dict[str, bool] = {}
        """By id, the calls that are on their way. It is false of one that was passed over."""

    # The counts.

    def counts(self, kind: str | None = None) -> tuple[int | None, int | None]:
        """The pending and the dead calls of a kind, or of all.

        A count is None until it has been read, and so is a 0 that a commit has since outdated.
        """
        if self._backlog is None:
            return None, None
        parts = self._backlog.values() if kind is None else [self._backlog.get(kind, _NONE)]
        grown = {is_dead for each, is_dead in self._grown if kind in (None, each)}
        pending, dead = sum(each.pending for each in parts), sum(each.dead for each in parts)
        return pending or (None if False in grown else 0), dead or (None if True in grown else 0)

    def forget(self) -> None:
        """A new incarnation cannot know what others have done since the last."""
        self._backlog, self.letters = None, ()

    def on_written(self, changes: Iterable[Change]) -> None:
        """These have been committed, or may have been."""
        for change in changes:
            if change.schedule:
                self._on_grown(change.address, is_dead=False)
            elif change.finish or change.unschedule or change.forget:
                self._changed.set()
            if change.update is not None and change.update.dead:
                self._on_grown(change.address, is_dead=True)

    def on_letter_gone(self, sender: str, *, is_pending: bool) -> None:
        self._letters_due = -math.inf
        self._changed.set()
        if is_pending:
            self._on_grown(sender, is_dead=False)

    def _on_grown(self, sender: str, *, is_dead: bool) -> None:
        self._grown[parse(sender).kind, is_dead] = self._readings + 1
        if is_dead:
            self._letters_due = -math.inf
        self._changed.set()

    async def keep_reading(self, store: Store) -> None:
        while True:
            await self.read(store)
            await asyncio.sleep(_LEAST_GAP)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_GAP - _LEAST_GAP):
                    await self._changed.wait()

    async def read(self, store: Store) -> None:
        self._changed.clear()
        reading = self._readings = self._readings + 1
        with contextlib.suppress(StoreError):
            backlog = await store.backlog(self._home.name)
            dead, now = sum(each.dead for each in backlog.values()), self._home.time()
            if not dead:
                self.letters = ()
            elif dead != self.counts()[1] or now >= self._letters_due:
                self._letters_due = now + _LETTERS_GAP
                self.letters = await self._first_letters(store)
            self._backlog = backlog
            self._grown = {each: at for each, at in self._grown.items() if at > reading}

    async def _first_letters(self, store: Store) -> tuple[DeadLetter, ...]:
        runs, letters = {each.id: each.run for each in self.letters}, []
        for call in await store.dead_letters(self._home.name, MAX_LETTERS):
            if call.target == RUNS and call.id not in runs:
                if (whole := await store.call(call.id)) is None:
                    continue
                runs[call.id] = run_id_of(whole)
            letters.append(letter_of(call, runs.get(call.id)))
        return tuple(letters)

    # What becomes of each call.

    def on_sending(self, call_id: str) -> None:
        self._has_run[call_id] = True

    def on_passed_over(self, call_id: str) -> None:
        """It was unscheduled while it waited in a mailbox, so its answer is no delivery."""
        if call_id in self._has_run:
            self._has_run[call_id] = False

    def on_answered(self, call: ScheduledCall) -> None:
        if self._has_run[call.id]:
            self._count(ScheduleDelivered, call, attempts=call.attempts)

    def on_sent(self, call_id: str) -> None:
        """Its attempt is over, however it ended."""
        del self._has_run[call_id]

    def on_failed(self, call: ScheduledCall) -> None:
        if call.dead:  # `schedule.dead` announces it
            self.tallies[ScheduleFailed] += 1
        else:
            self._count(ScheduleFailed, call, error=call.error)

    def on_cancelled(self, call: ScheduledCall) -> None:
        self._count(ScheduleCancelled, call)

    def _count(self, event: type[Event], call: ScheduledCall, **fields: object) -> None:
        self.tallies[event] += 1
        if (now := self._home.time()) >= self._period_ends:
            self._period_ends = now + EVENT_PERIOD
            self._announced.clear()
        if self._announced[event] >= MAX_EVENTS:
            self._unannounced[event] += 1
            return
        self._announced[event] += 1
        self._home.events.emit(
            event,
            id=call.id,
            sender=call.sender,
            address=call.target,
            method=call.method,
            omitted=self._unannounced.pop(event, 0),
            **fields,
        )
