"""Keeps long tasks from crowding out short ones.

A slot cannot be taken back, so long tasks must leave some to short ones that have yet to come.

The ledger cannot see to that: a task with a distant deadline harms nothing that is queued.
"""

import math
from heapq import nlargest

from unknot.policies.admission.jobs import Job, Promise
from unknot.policies.admission.ledger import USABLE_SHARE, Ledger, Outlook, Reserve, Slots
from unknot.policies.admission.probes import SHARE_OF_BUDGET
from unknot.policies.admission.trouble import LONGEST_PAUSE

_LIKE_THE_LATEST = 0.25
"""Runs of this share of the latest one, or more, are part of its trouble."""


def room_for_contracts(
    slots: int, held: list[float], reserves: list[Reserve], pace: float
) -> float:
    """The least slack of a full bucket, if the longest of the `held` work had the slots."""
    worst, least = Slots(slots, nlargest(slots, held)), math.inf
    for reserve in reserves:
        window = max(pace * reserve.laxity, reserve.each)  # drift can leave no laxity at all
        sooner = [each for each in reserves if each.laxity <= reserve.laxity]
        open_slots = slots - sum(left > window for left in worst.left)
        needed_slots = sum(each.rate for each in sooner) / USABLE_SHARE
        for_burst = worst.idle(window) - sum(each.full for each in sooner)
        least = min(least, for_burst, (open_slots - needed_slots) * window)
    return least


def crowds_out_a_contract(work: float, ledger: Ledger, outlook: Outlook) -> bool:
    """Whether a task of this much `work` would leave a contract too little room.

    Tasks no longer than a contract's own were allowed for when it was signed.
    """
    if not any(work > reserve.each for reserve in outlook.reserves):
        return False
    held = [*ledger.held(outlook), work]
    return room_for_contracts(ledger.slots, held, outlook.reserves, outlook.pace) < 0


def next_try_beside_contracts(
    job: Job, promise: Promise, budget: float, ledger: Ledger, outlook: Outlook
) -> float:
    """When a task that seems to crowd out a contract may run all the same, to show if it does.

    Otherwise one slow spell would bar its method for good. While the executor is in use, such tries
    hold a slot for no more of the time than the contracts' error `budget` can bear. A hiccup bars
    the method only for the pause that follows it.
    """
    pool = job.pool
    if not crowds_out_a_contract(pool.latest, ledger, outlook):
        return -math.inf
    holds = min(promise.work, promise.sla.deadline)
    paid_for = pool.latest_ended_at + max(LONGEST_PAUSE, holds / (SHARE_OF_BUDGET * budget))
    idle_enough = math.inf if ledger.running else ledger.last_run_ended + LONGEST_PAUSE
    return min(paid_for, idle_enough, pool.wary_until(_LIKE_THE_LATEST * pool.latest))


class LongTaskLimit:
    """A limit on long tasks.

    While short tasks are being refused behind long runs, long tasks queue for half the slots.
    """

    def __init__(self) -> None:
        self._span = self._until = -math.inf

    def note_refusal(self, promise: Promise, outlook: Outlook) -> None:
        span = promise.ends_by - outlook.now
        if outlook.slots.longest > span:
            self._span, self._until = span, promise.ends_by

    def bars(self, work: float, ledger: Ledger, outlook: Outlook) -> bool:
        """A task is long if it would outlast the deadline of the last one that was refused."""
        if outlook.now >= self._until or work <= self._span or ledger.free_slots():
            return False
        return sum(each > self._span for each in ledger.held(outlook)) >= ledger.slots / 2
