"""Things to do later, for code that is told the time and owns no clock."""

import heapq
import itertools
from collections.abc import Callable


class Appointment:
    __slots__ = ("action", "when")

    def __init__(self, when: float, action: Callable[[], object]) -> None:
        self.when = when
        self.action: Callable[[], object] | None = action


class Agenda:
    """Appointments for the same time run in the order in which they were made."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Appointment]] = []
        self._order = itertools.count()
        self._live = 0

    def at(self, when: float, action: Callable[[], object]) -> Appointment:
        appointment = Appointment(when, action)
        heapq.heappush(self._heap, (when, next(self._order), appointment))
        self._live += 1
        return appointment

    def cancel(self, appointment: Appointment | None) -> None:
        if appointment is None or appointment.action is None:
            return
        appointment.action = None
        self._live -= 1
        if len(self._heap) > 2 * self._live + 64:
            self._heap = [entry for entry in self._heap if entry[2].action is not None]
            heapq.heapify(self._heap)

    def next_time(self) -> float | None:
        while self._heap and self._heap[0][2].action is None:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def run_due(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            appointment = heapq.heappop(self._heap)[2]
            if (action := appointment.action) is not None:
                appointment.action = None
                self._live -= 1
                action()
