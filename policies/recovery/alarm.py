"""The watch on recovery itself, kept apart from the search for knots in the workload.

The first alarm needs no cycle: recoveries are in progress, their count has not fallen, and the
actors concerned complete nothing. Only then does it trace who waits for whom among the recoveries.
"""

from unknot.policies.events import RecoveryInterlocked, RecoveryStalled
from unknot.policies.recovery.cases import Case, Casebook
from unknot.policies.recovery.desk import Desk
from unknot.policies.recovery.mode import Mode
from unknot.policies.timers import TimerEntry
from unknot.transport.recovery import Trace

STALL_IN_TIMEOUTS = 3
"""Longer than a lease, which a healthy recovery may have to sit out after a lost release."""
_MAX_TRACE = 1024


class Alarm:
    def __init__(self, desk: Desk, casebook: Casebook, mode: Mode) -> None:
        self._desk = desk
        self._casebook = casebook
        self._mode = mode
        self._next_check: TimerEntry | None = None
        self._quiet_since = 0.0
        self._closed = 0
        self._completed: dict[str, int] = {}
        self._stalled = False
        self._traced = False

    def watch(self) -> None:
        """Call this whenever a case may have opened or closed."""
        desk = self._desk
        if not self._casebook.cases:
            desk.timers.cancel(self._next_check)
            self._next_check = None
        elif self._next_check is None:
            self._closed, self._completed = self._casebook.closed, {}
            self._start_over()
            self._next_check = desk.after(desk.settings.scan_interval, self._check)

    def is_raised(self) -> bool:
        return self._stalled and self._next_check is not None

    def trace(self, trace: Trace) -> None:
        """Follow the domain actors that hold their turns for each other."""
        desk, awaited = self._desk, self._mode.holding_for()
        if awaited is None or len(trace.path) > _MAX_TRACE:
            return
        if desk.domain not in trace.path:
            desk.send(awaited, Trace(trace.id, (*trace.path, desk.domain)))
        elif trace.path[0] == desk.domain and self._stalled and not self._traced:
            self._traced = True
            desk.emit(RecoveryInterlocked, domains=trace.path)

    def _start_over(self) -> None:
        self._quiet_since = self._desk.now
        self._stalled = self._traced = False

    def _saw_progress(self, knotted: list[Case]) -> bool:
        """Since the last look. A knot that has only joined the others is no sign of life."""
        closed, completed = self._closed, self._completed
        addresses = (node.address for case in knotted for node in case.knot.nodes.values())
        self._closed = self._casebook.closed
        self._completed = {address: self._desk.view.completed(address) for address in addresses}
        return closed != self._closed or any(
            count != completed.get(address, count) for address, count in self._completed.items()
        )

    def _check(self) -> None:
        desk, casebook = self._desk, self._casebook
        cases = [case for case in casebook.standing() if case.phase or case.escalation]
        # An abort can stay stuck after timeouts have freed its actors. They then say nothing of it.
        knotted = [
            case for case in cases if case.phase != "aborting" or casebook.still_stands(case)
        ]
        if self._saw_progress(knotted) or not cases:
            self._start_over()
        quiet = desk.now - self._quiet_since
        if not self._stalled and quiet >= STALL_IN_TIMEOUTS * desk.timeout:
            self._stalled = True
            desk.emit(RecoveryStalled, in_progress=len(cases), seconds=quiet)
        if self._stalled and not self._traced:
            self.trace(Trace(next(desk.ids), ()))
        # Once all is said, there is only the end of the stall to notice.
        gap = STALL_IN_TIMEOUTS * desk.timeout if self._traced else desk.settings.scan_interval
        self._next_check = desk.after(gap, self._check)
