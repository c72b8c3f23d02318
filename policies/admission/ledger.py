"""Owns the executor's commitments, and the capacity that they leave. Units are slot-seconds.

A trailing average cannot certify anything: a burst outlasts any window. So nothing here looks back.
It counts the work that runs, the work that is queued, and what contracts may still send.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from itertools import accumulate

from msgspec import Struct

from unknot.core.terms import SLA, ArrivalBound
from unknot.policies.admission.jobs import Job, Promise
from unknot.policies.admission.service import Durations

USABLE_SHARE = 0.8
"""A new task may count on this share of its laxity. The rest absorbs the error in the estimates."""
OWN_QUEUE_WEIGHT = 0.5
"""A proposer's own queued tasks count 1.5 times against it, so its burst leaves room for others.

For that extra half, none counts as longer than the new task. Otherwise a proposer's batch work
would shut out its own urgent work.
"""

Certifier = Callable[[float, float], float]
"""The most work that a new task could bring, given a share of its laxity and a later deadline.

It is the least of the task's own slack and that of each task which it would overtake.
"""


class Contract:
    """One signed contract, with the token bucket that holds its proposer to its bound."""

    def __init__(
        self,
        proposer: str,
        holder: int,
        method: str,
        pool: Durations,
        sla: SLA,
        bound: ArrivalBound,
        now: float,
    ) -> None:
        self.proposer = self.node = proposer
        """The domain that may use it, and the node or client whose loss ends it."""
        self.holder = holder
        self.method = method
        self.pool = pool
        self.sla = sla
        self.bound = bound
        self.lapses_at = now
        self._tokens = float(bound.burst)
        self._filled_at = now

    def tokens(self, now: float) -> float:
        return min(self.bound.burst, self._tokens + self.bound.rate * (now - self._filled_at))

    def spend(self, now: float) -> bool:
        tokens = self.tokens(now)
        if tokens < 1 - 1e-9:
            return False
        self._tokens, self._filled_at = tokens - 1, now
        return True


class Reserve(Struct, frozen=True):
    """What a contract may still send: `burst` at once, then `rate`, each with this `laxity`."""

    burst: float
    rate: float
    laxity: float
    due_in: float
    each: float
    """The work in one task."""
    full: float
    """The work in a full bucket."""


def reserved(reserves: list[Reserve], laxity: float) -> float:
    """The contracts' work that could have to start within `laxity` from now."""
    work = 0.0
    for reserve in reserves:
        if laxity >= reserve.laxity:
            work += reserve.burst + reserve.rate * (laxity - reserve.laxity)
    return work


class Slots:
    """The slots, with the work that is left in each. A run takes one, however long it goes on."""

    __slots__ = ("_empty", "_sums", "first_free", "left", "longest", "work")

    def __init__(self, count: int, left: Iterable[float]) -> None:
        self.left = sorted(left)
        self._empty = count - len(self.left)
        self._sums = [0.0, *accumulate(self.left)]
        self.work = self._sums[-1]
        self.first_free = 0.0 if self._empty > 0 else self.left[0]
        self.longest = self.left[-1] if self.left else 0.0

    def idle(self, window: float) -> float:
        """The slot-seconds that come free within `window`. Below 0 if no slot does."""
        ended = bisect_right(self.left, window)
        if freed := self._empty + ended:
            return freed * window - self._sums[ended]
        return window - self.left[0]


class Outlook(Struct, frozen=True):
    """What is the same for every question asked of the ledger at one instant."""

    now: float
    drift: float
    slots: Slots
    pace: float
    """The share of a slot that accepted tasks may count on, after drift and caution."""
    reserves: list[Reserve]


class Ledger:
    """The jobs that are running and queued, against which each proposal is tested."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.running: dict[Job, None] = {}
        """Evictable jobs are not here: their slots count as free."""
        self.last_run_ended = -math.inf
        self.queue: list[Job] = []
        """Earliest due first. The lists below mirror it, so that a scan is quick."""
        self._dues: list[float] = []
        self._works: list[float] = []
        self._latest_starts: list[float] = []

    def free_slots(self) -> int:
        return max(0, self.slots - len(self.running) - len(self.queue))

    def queued_work(self) -> float:
        return sum(self._works)

    def last_due(self) -> float:
        return self._dues[-1] if self._dues else -math.inf

    def in_slots(self, now: float, owed: float = 0.0) -> Slots:
        """`owed` is the work of a plain call that will take the first slot to come free."""
        left = [job.remaining(now) for job in self.running]
        if owed and len(left) < self.slots:
            left.append(owed)
        elif owed:
            left[left.index(min(left))] += owed
        return Slots(self.slots, left)

    def held(self, outlook: Outlook) -> list[float]:
        """The work of each job that has a slot, or will get one."""
        return outlook.slots.left + self._works

    def enqueue(self, job: Job, promise: Promise) -> None:
        index = bisect_right(self._dues, promise.due)
        self.queue.insert(index, job)
        self._dues.insert(index, promise.due)
        self._works.insert(index, promise.work)
        self._latest_starts.insert(index, promise.latest_start)
        promise.proposer.queued_work += promise.work
        promise.proposer.queued_tasks += 1

    def dequeue(self, job: Job, promise: Promise) -> None:
        index = self.queue.index(job, bisect_left(self._dues, promise.due))
        del self.queue[index], self._dues[index], self._works[index], self._latest_starts[index]
        proposer = promise.proposer
        proposer.queued_tasks -= 1
        proposer.queued_work = proposer.queued_work - promise.work if proposer.queued_tasks else 0.0

    def end_run(self, job: Job, now: float) -> None:
        if job in self.running:
            del self.running[job]
            self.last_run_ended = now

    def certifier(self, promise: Promise, outlook: Outlook) -> Certifier:
        """One scan of the queue mostly serves the decision and every counter tried after it."""
        dues, reserves, now = self._dues, outlook.reserves, outlook.now
        first = bisect_right(dues, promise.due)
        ahead, overtaken = sum(self._works[:first]), self.least_slack(outlook, first)
        idle, pace = outlook.slots.idle, 1 / (outlook.drift * promise.caution.margin)
        proposer = promise.proposer
        own = OWN_QUEUE_WEIGHT * min(proposer.queued_work, proposer.queued_tasks * promise.work)
        besides = promise.work - ahead - own

        def certified(share: float, delay: float) -> float:
            due, laxity = promise.due + delay, promise.latest_start + delay - now
            slack, least = idle(share * pace * laxity) + besides, overtaken
            if (place := bisect_right(dues, due, first)) > first:
                slack -= sum(self._works[first:place])
                if least < promise.work <= slack:
                    least = self.least_slack(outlook, place)
            if reserves:
                slack -= reserved(reserves, laxity)
                for reserve in reserves:  # its next task is as good as queued
                    if now + reserve.due_in > due:
                        least = min(least, self.slack_of(reserve, outlook))
            return least if least < slack else slack

        return certified

    def least_slack(self, outlook: Outlook, first: int = 0) -> float:
        return min(self.slacks(outlook, first), default=math.inf)

    def slacks(self, outlook: Outlook, first: int = 0) -> list[float]:
        """The work that could still go ahead of each queued task, from `first` on."""
        now, pace, slots, reserves = outlook.now, outlook.pace, outlook.slots, outlook.reserves
        speed, all_ended = pace * self.slots, now + slots.longest / pace
        slacks, ahead, works = [], slots.work + sum(self._works[:first]), self._works
        for index, start in enumerate(self._latest_starts[first:], first):
            if start >= all_ended:  # the usual case, which needs no search
                slack = speed * (start - now) - ahead
            else:
                slack = slots.idle(pace * (start - now)) + slots.work - ahead
            slacks.append(slack - reserved(reserves, start - now) if reserves else slack)
            ahead += works[index]
        return slacks

    def slack_of(self, reserve: Reserve, outlook: Outlook) -> float:
        ahead = sum(self._works[: bisect_right(self._dues, outlook.now + reserve.due_in)])
        worst = reserved(outlook.reserves, reserve.laxity)
        return outlook.slots.idle(outlook.pace * reserve.laxity) - ahead - worst
