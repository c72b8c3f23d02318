"""Other ways to admit tasks, simulated on the same trace and slots, for comparison."""

import math
from array import array
from bisect import bisect_right, insort
from collections.abc import Iterator
from heapq import heappop, heappush, heapreplace

from unknot.replay.trace import MISSED, ON_TIME, Outcomes, Trace

WINDOW = 60.0
CAPS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)
_MAILBOX = 1024
"""As at the real executor. It also bounds what one decision costs."""


def accept_all(trace: Trace, slots: int, *, drops_late: bool = False) -> Outcomes:
    """Accept every task. Run them in order of arrival, or by deadline if it `drops_late` work."""
    return _Server(trace, slots, by_deadline=drops_late, drops_late=drops_late).run()


def trailing_rule(trace: Trace, slots: int, *, by_deadline: bool = False) -> Outcomes:
    """Accept if the method's true mean, plus the time to drain the last 60 s' mean queue, fits."""
    return _TrailingRule(trace, slots, by_deadline).run()


def queue_cap(trace: Trace, slots: int, cap: int) -> Outcomes:
    """Accept if a slot is free or under `cap` tasks wait. It dispatches as the executor does."""
    return _QueueCap(trace, slots, cap).run()


def best_queue_cap(trace: Trace, slots: int, error_budget: float) -> tuple[int, Outcomes]:
    """The cap with the most tasks on time within the budget, or else with the least share late."""

    def tried() -> Iterator[tuple[int, Outcomes]]:
        for cap in CAPS:
            yield cap, (outcomes := queue_cap(trace, slots, cap))
            if outcomes.fate.count(ON_TIME) + outcomes.fate.count(MISSED) == len(trace):
                return  # it refused nothing, and nor would a larger one

    def merit(result: tuple[int, Outcomes]) -> tuple[float, int]:
        on_time, missed = result[1].fate.count(ON_TIME), result[1].fate.count(MISSED)
        return -max(error_budget, missed / max(1, on_time + missed)), on_time

    return max(tried(), key=merit)


def clairvoyant(trace: Trace, slots: int) -> Outcomes:
    """Accept whatever makes no task late, knowing each service time. It is not an optimum."""
    return _Clairvoyant(trace, slots).run()


class _Server:
    """Slots and one queue, with no pre-emption. Late work runs to its end, unless `drops_late`."""

    def __init__(self, trace: Trace, slots: int, *, by_deadline: bool, drops_late: bool) -> None:
        self._trace, self._by_deadline, self._drops_late = trace, by_deadline, drops_late
        self._free_at = [-math.inf] * slots
        self._queue: list[tuple[float, int]] = []
        self._outcomes = Outcomes(trace)

    def run(self) -> Outcomes:
        for task, now in enumerate(self._trace.arrival):
            self._start_until(now)
            if self._admits(task, now):
                self._push(task, now)
                self._start_until(now)
        self._start_until(math.inf)
        return self._outcomes

    def _admits(self, task: int, now: float) -> bool:
        return True

    def _push(self, task: int, now: float) -> None:
        heappush(self._queue, (self._due(task) if self._by_deadline else now, task))

    def _pop(self) -> int:
        return heappop(self._queue)[1]

    def _due(self, task: int) -> float:
        return self._trace.arrival[task] + self._trace.deadline[task]

    def _start_until(self, now: float) -> None:
        trace, free_at, outcomes = self._trace, self._free_at, self._outcomes
        while self._queue and free_at[0] <= now:
            task = self._pop()
            start, due = max(free_at[0], trace.arrival[task]), self._due(task)
            end = start + trace.service[task]
            outcomes.fate[task] = ON_TIME if end <= due else MISSED
            outcomes.ended[task] = end = min(end, due) if self._drops_late else end
            heapreplace(free_at, max(start, end))


class _QueueCap(_Server):
    """The server of `queue_cap`."""

    def __init__(self, trace: Trace, slots: int, cap: int) -> None:
        super().__init__(trace, slots, by_deadline=True, drops_late=True)
        self._cap = cap

    def _admits(self, task: int, now: float) -> bool:
        while self._queue and self._queue[0][0] < now:  # a task that has expired holds no place
            due, expired = heappop(self._queue)
            self._outcomes.fate[expired], self._outcomes.ended[expired] = MISSED, due
        return self._free_at[0] <= now or len(self._queue) < self._cap


class _TrailingRule(_Server):
    """The server of `trailing_rule`."""

    def __init__(self, trace: Trace, slots: int, by_deadline: bool) -> None:
        super().__init__(trace, slots, by_deadline=by_deadline, drops_late=False)
        self._means = trace.mean_service_by_method()
        self._queued_work = 0.0
        self._times, self._areas = array("d", [-math.inf]), array("d", [0.0])
        """The integral of the queued work, at each time that it changed."""

    def _admits(self, task: int, now: float) -> bool:
        mean_queue = (self._area(now) - self._area(now - WINDOW)) / WINDOW
        expected = self._means[self._trace.method[task]] + mean_queue / len(self._free_at)
        return expected <= self._trace.deadline[task]

    def _push(self, task: int, now: float) -> None:
        super()._push(task, now)
        self._change(now, self._means[self._trace.method[task]])

    def _pop(self) -> int:
        task = super()._pop()
        start = max(self._free_at[0], self._trace.arrival[task])
        self._change(start, -self._means[self._trace.method[task]])
        return task

    def _change(self, now: float, work: float) -> None:
        self._areas.append(self._area(now))
        self._times.append(now)
        self._queued_work = self._queued_work + work if self._queue else 0.0

    def _area(self, until: float) -> float:
        times, areas = self._times, self._areas
        last = bisect_right(times, until) - 1
        if not last:
            return 0.0
        if last + 1 == len(times):
            return areas[last] + self._queued_work * (until - times[last])
        share = (until - times[last]) / (times[last + 1] - times[last])
        return areas[last] + share * (areas[last + 1] - areas[last])


class _Clairvoyant(_Server):
    """The server of `clairvoyant`.

    Its queue is sorted, so a decision can play the schedule through.
    """

    def __init__(self, trace: Trace, slots: int) -> None:
        super().__init__(trace, slots, by_deadline=True, drops_late=True)

    def _admits(self, task: int, now: float) -> bool:
        if len(self._queue) >= _MAILBOX:
            return False
        free_at, queue, service = self._free_at.copy(), self._queue.copy(), self._trace.service
        insort(queue, (self._due(task), task))
        for due, each in queue:
            end = (free_at[0] if free_at[0] > now else now) + service[each]
            if end > due:
                return False
            heapreplace(free_at, end)
        return True

    def _push(self, task: int, now: float) -> None:
        insort(self._queue, (self._due(task), task))

    def _pop(self) -> int:
        return self._queue.pop(0)[1]
