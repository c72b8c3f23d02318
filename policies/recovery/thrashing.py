"""Noticing jobs that keep ending in `DeadlockError` while few of them finish.

A job is the first call of a chain. This module owns one tally. A failure adds one to it and a
finished job takes `RATIO` off, so it grows only while failures outnumber finished jobs by more than
that. It starts afresh when it is back at zero. Jobs that have nothing to do with the knots do not
count, or any healthy traffic would hide the trouble.
"""

from collections.abc import Iterable
from math import inf

RATIO = 20
ALARM_AT = 50
SETTLING = 5.0
"""A burst of jobs has many victims before the first finishes, so the alarm needs twice as many
for this long."""
REPEAT_AFTER = 10.0
FORGET_AFTER = 600.0
_MAX_INVOLVED = 65_536


class Thrashing:
    """Counts the jobs that fail against those that finish, and reports an excess."""

    def __init__(self) -> None:
        self.involved: set[str] = set()
        """The methods of the failed jobs, and the addresses in their knots."""
        self.victims = 0
        self.finished = 0
        self._began = self._failed_at = self._reported_at = -inf

    def job_failed(self, method: str, cycle: Iterable[str], now: float) -> bool:
        """Whether it is time to raise the alarm."""
        if now - self._failed_at > FORGET_AFTER:
            self._start_afresh()
        if len(self.involved) < _MAX_INVOLVED:
            self.involved.update((method, *cycle))
        if not self.victims:
            self._began = now
        self.victims += 1
        self._failed_at = now
        needed = 2 * ALARM_AT if now - self._began < SETTLING else ALARM_AT
        if self._excess() < needed or now - self._reported_at < REPEAT_AFTER:
            return False
        self._reported_at = now
        return True

    def job_finished(self, method: str, address: str) -> None:
        if method in self.involved or address in self.involved:
            self.finished += 1
            if self._excess() <= 0:
                self._start_afresh()

    def _excess(self) -> int:
        return self.victims - RATIO * self.finished

    def _start_afresh(self) -> None:
        self.involved.clear()
        self.victims = self.finished = 0
