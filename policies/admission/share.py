"""Owns the share of an executor's slots that plain calls get while delegations wait.

A plain call that has waited becomes *owed* a slot. From then on the ledger counts it ahead of every
new task, so it can start without breaking a promise once the older tasks have started.
"""

import math

SHARE = 0.1
PATIENCE = 10.0
"""The longest that plain calls wait for an idle slot before one is owed to them."""
LONGEST_DEBT = 30.0
"""However much plain calls have used, the next is owed a slot within this time."""

_PATIENCE_IN_MEANS = 10


class PlainShare:
    """The account of slot time by which a waiting plain call gets to go before delegations."""

    def __init__(self, slots: int) -> None:
        self.method: str | None = None
        """Of the plain call that is first in line."""
        self._rate = SHARE * slots
        self._patient_until = math.inf
        self._paid_at = -math.inf

    def note_waiting(self, method: str | None, mean_task: float, now: float) -> None:
        if method is None:
            self._patient_until = math.inf
        elif self.method is None:
            self._patient_until = now + min(PATIENCE, _PATIENCE_IN_MEANS * mean_task or PATIENCE)
        self.method = method

    def is_owed(self, now: float) -> bool:
        return now >= self._patient_until and now >= self._paid_at

    def charge(self, work: float, mean_task: float, now: float) -> None:
        """`work` is below 0 to refund an estimate that was too high.

        Up to one task's work may be saved up, so that many quick calls can use one free slot.
        """
        paid_at = max(self._paid_at, now - mean_task / self._rate) + work / self._rate
        self._paid_at = min(paid_at, now + LONGEST_DEBT)
