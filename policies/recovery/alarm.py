"""Alarms about recovery itself, kept apart from the search for knots in the workload.

It owns the time since recovery last made progress, and raises each alarm once for each stall.
`recovery.stalled` needs no cycle: recoveries are in progress, none has ended, and the actors
concerned complete nothing. Only then does it trace which recoveries wait for each other.
"""

from unknot.core.events import RecoveryInterlocked, RecoveryStalled
from unknot.core.recovery import Trace
from unknot.core.timers import TimerEntry
from unknot.policies.recovery.cases import Case, CaseTable, Phase
from unknot.policies.recovery.environment import Environment
from unknot.policies.recovery.mode import Mode

STALL_IN_TIMEOUTS = 3
"""Longer than a lease, which a healthy recovery may have to sit out after a lost release."""
_MAX_TRACE = 1024


class Alarm:
    """Watches a domain's recoveries, and says when they have stalled or interlocked."""

    def __init__(self, env: Environment, cases: CaseTable, mode: Mode) -> None:
        self._env = env
        self._cases = cases
        self._mode = mode
        self._next_check: TimerEntry | None = None
        self._quiet_since = 0.0
        self._closed = 0
        self._completed: dict[str, int] = {}
        self._stalled = False
        self._traced = False

    def watch(self) -> None:
        """Call this whenever a case may have opened or closed."""
        env = self._env
        if not self._cases.by_id:
            env.timers.cancel(self._next_check)
            self._next_check = None
        elif self._next_check is None:
            self._begin_watching()

    def is_raised(self) -> bool:
        return self._stalled and self._next_check is not None

    def trace(self, trace: Trace) -> None:
        """Follow the domain actors that hold their turns for each other."""
        env, awaited = self._env, self._mode.holding_for()
        if awaited is None or len(trace.path) > _MAX_TRACE:
            return
        if env.domain not in trace.path:
            env.send(awaited, Trace(trace.id, (*trace.path, env.domain)))
        elif trace.path[0] == env.domain and self._stalled and not self._traced:
            self._traced = True
            env.emit(RecoveryInterlocked, domains=trace.path)

    def _begin_watching(self) -> None:
        self._closed, self._completed = self._cases.closed, {}
        self._start_over()
        self._next_check = self._env.after(self._env.settings.scan_interval, self._check)

    def _start_over(self) -> None:
        self._quiet_since = self._env.now
        self._stalled = self._traced = False

    def _saw_progress(self, knotted: list[Case]) -> bool:
        """Whether a knotted actor has finished a turn since the last check."""
        completed = self._completed
        addresses = (node.address for case in knotted for node in case.knot.nodes.values())
        self._completed = {address: self._env.view.completed(address) for address in addresses}
        return any(
            count != completed.get(address, count) for address, count in self._completed.items()
        )

    def _check(self) -> None:
        env, cases = self._env, self._cases
        # A closed case is progress, so the slow reading of every open case can be skipped.
        if cases.closed != self._closed:
            self._begin_watching()
            return
        active = [case for case in cases.standing() if case.phase or case.escalation]
        # An abort can stay stuck after timeouts have freed its actors. What those actors then
        # complete is no progress of recovery, so they are left out.
        knotted = [
            case for case in active if case.phase != Phase.ABORTING or cases.still_stands(case)
        ]
        if self._saw_progress(knotted) or not active:
            self._start_over()
        quiet = env.now - self._quiet_since
        limit = STALL_IN_TIMEOUTS * env.timeout(p for case in active for p in case.knot.domains())
        if not self._stalled and quiet >= limit:
            self._stalled = True
            env.emit(RecoveryStalled, in_progress=len(active), seconds=quiet)
        if self._stalled and not self._traced:
            self.trace(Trace(next(env.ids), ()))
        # If both alarms have fired, check less often.
        gap = limit if self._traced else env.settings.scan_interval
        self._next_check = env.after(gap, self._check)
