"""Owns a method's limit on open tasks, which is learned from delegations that fail inside it.

The ledger sees only this executor's slots. When tasks fail because an executor that they call is
full, the real capacity is that executor's, and the only sign of it is those failures.
"""

import math

from unknot.policies.admission.caution import AIM
from unknot.policies.admission.trouble import LONGEST_PAUSE, pause_after


class NestedLimit:
    """A limit on a method's open tasks.

    It falls by one at each failure, and regains that as fast as the budget allows a miss. Once
    the pause after the failures is over, it regains it much faster.
    """

    def __init__(self, slots: int) -> None:
        self.paused_until = -math.inf
        self._slots = slots
        self._limit = math.inf
        self._first_failed_at = self._failed_at = -math.inf

    def allows(self, open_tasks: int, now: float) -> bool:
        return open_tasks + 1 <= self._limit and now >= self.paused_until

    def note_failure(self, running: int, retry_after: float, now: float) -> None:
        """`running` tasks were too many. If that was one, wait as the inner executor asked."""
        if self._limit == math.inf and now - self._failed_at > LONGEST_PAUSE:
            self._first_failed_at = now
        self._limit = max(1.0, min(self._limit, running) - 1)
        self._failed_at = now
        if running <= 1:
            self.paused_until = now + min(retry_after, LONGEST_PAUSE)

    def note_success(self, budget: float, now: float) -> None:
        is_stale = now - self._failed_at > pause_after(self._failed_at - self._first_failed_at)
        self._limit += 1 / self._limit if is_stale else AIM * budget
        if self._limit >= self._slots + 1:
            self._limit = math.inf
