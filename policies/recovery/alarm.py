"""The watch on recovery itself, kept apart from the search for knots in the workload.

The first alarm needs no cycle: recoveries are in progress, their count has not fallen, and the
actors concerned complete nothing. Only then does it trace who waits for whom among the recoveries.
"""

from unknot.policies.agenda import Appointment
from unknot.policies.events import RecoveryInterlocked, RecoveryStalled
from unknot.policies.recovery.cases import Case, Casebook
from unknot.policies.recovery.desk import Desk
from unknot.policies.recovery.mode import Mode
from unknot.transport.recovery import Trace

_STALL_IN_TIMEOUTS = 3
"""Longer than a lease, which a healthy recovery may have to sit out after a lost release."""
_MAX_TRACE = 1024


class Alarm:
    def __init__(self, desk: Desk, casebook: Casebook, mode: Mode) -> None:
        self._desk = desk
        self._casebook = casebook
        self._mode = mode
        self._next_check: Appointment | None = None
        self._quiet_since = 0.0
        self._signs_of_life = (0, 0)
        self._stalled = False
        self._traced = False

    def watch(self) -> None:
        """Call this whenever a case may have opened or closed."""
        desk = self._desk
        if not self._casebook.cases:
            desk.agenda.cancel(self._next_check)
            self._next_check = None
        elif self._next_check is None:
            self._start_over(self._look(self._in_progress()))
            self._next_check = desk.after(desk.settings.scan_interval, self._check)

    def trace(self, trace: Trace) -> None:
        """Follow the domain actors that hold their turns for each other."""
        desk, awaited = self._desk, self._mode.holding_for()
        if awaited is None or len(trace.path) > _MAX_TRACE:
            return
        if desk.domain not in trace.path:
            desk.send(awaited, Trace(trace.id, (*trace.path, desk.domain)))
        elif trace.path[0] == desk.domain and not self._traced:
            self._traced = True
            desk.emit(RecoveryInterlocked, domains=trace.path)

    def _in_progress(self) -> list[Case]:
        return [case for case in self._casebook.standing() if case.phase or case.escalation]

    def _look(self, cases: list[Case]) -> tuple[int, int]:
        nodes = (node for case in cases for node in case.knot.nodes.values())
        completed = sum(map(self._desk.view.completed, {node.address for node in nodes}))
        return self._casebook.closed, completed

    def _start_over(self, signs_of_life: tuple[int, int]) -> None:
        self._signs_of_life = signs_of_life
        self._quiet_since = self._desk.now
        self._stalled = self._traced = False

    def _check(self) -> None:
        desk = self._desk
        self._next_check = desk.after(desk.settings.scan_interval, self._check)
        cases = self._in_progress()
        signs_of_life = self._look(cases)
        if not cases or signs_of_life != self._signs_of_life:
            self._start_over(signs_of_life)
            return
        quiet = desk.now - self._quiet_since
        if quiet < _STALL_IN_TIMEOUTS * desk.timeout:
            return
        if not self._stalled:
            self._stalled = True
            desk.emit(RecoveryStalled, in_progress=len(cases), seconds=quiet)
        if not self._traced:
            self.trace(Trace(next(desk.ids), ()))
