"""A queue of timers for code that is told the time and owns no clock.

It owns the pending entries. Cancelled ones are swept out before they outnumber the live ones.
"""

import heapq
import itertools
from collections.abc import Callable


class TimerEntry:
    """One pending action. `action` is None once it has run or been cancelled."""

    __slots__ = ("action", "when")

    def __init__(self, when: float, action: Callable[[], object]) -> None:
        self.when = when
        self.action: Callable[[], object] | None = action


class TimerQueue:
    """Pending actions, by time.

    Those for the same time run in the order in which they were added.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, TimerEntry]] = []
        self._order = itertools.count()
        self._live = 0

    def at(self, when: float, action: Callable[[], object]) -> TimerEntry:
        entry = TimerEntry(when, action)
        heapq.heappush(self._heap, (when, next(self._order), entry))
        self._live += 1
        return entry

    def cancel(self, entry: TimerEntry | None) -> None:
        if entry is None or entry.action is None:
            return
        entry.action = None
        self._live -= 1
        if len(self._heap) > 2 * self._live + 64:
            self._heap = [item for item in self._heap if item[2].action is not None]
            heapq.heapify(self._heap)

    def next_time(self) -> float | None:
        while self._heap and self._heap[0][2].action is None:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def run_due(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            entry = heapq.heappop(self._heap)[2]
            if (action := entry.action) is not None:
                entry.action = None
                self._live -= 1
                action()
