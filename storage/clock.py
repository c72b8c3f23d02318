"""A domain's own time, by which its calls fall due and its receipts expire.

It is the wall clock plus a lead, and the lead absorbs each step of the wall clock. So the time
never runs backwards or stands still, within a process or from one owner to the next.
"""

from datetime import datetime
from typing import Final

from unknot.storage.store import Store

_LEAST_STEP: Final = 0.25
"""A smaller difference between the two clocks may be only a pause between reading them."""
_BELIEVED_AFTER: Final = 60.0
"""A wall clock that stays ahead for this long is followed, as it must be after a suspend."""


class DomainClock:
    def __init__(self, store: Store, not_before: float = 0.0) -> None:
        self._store = store
        wall = store.now()
        self._stepped_at = store.elapsed()
        self._gap = wall - self._stepped_at
        self._latest = max(wall, not_before)
        self._lead = self._latest - wall

    def now(self) -> float:
        wall, elapsed = self._store.now(), self._store.elapsed()
        step, self._gap = wall - elapsed - self._gap, wall - elapsed
        if abs(step) > _LEAST_STEP:
            self._lead, self._stepped_at = self._lead - step, elapsed
        elif self._lead < 0 and elapsed - self._stepped_at > _BELIEVED_AFTER:
            self._lead = 0.0
        self._latest = max(self._latest, wall + self._lead)
        return self._latest

    def catch_up(self, time: float) -> None:
        """Another node's clock has shown this time."""
        self._lead += max(0.0, time - self.now())

    def calendar_lead(self) -> float:
        """How far the domain's time is ahead of the calendar's.

        That is the wall clock's, except for a jump forward that has not been followed yet.
        """
        self.now()
        return max(self._lead, 0.0) - self._store.calendar_start

    def time_of(self, moment: datetime) -> float:
        """The domain's time at which the wall clock, as it is set now, will show `moment`."""
        self.now()
        return self._store.time_of(moment) + self._lead
