"""What a federation remembers of ended turns, to tell trouble from what is usual.

It owns the recent durations of each method, and the tally of jobs that end in `DeadlockError`.
"""

from collections import deque

from unknot.actors.kernel.call import Call
from unknot.core.errors import DeadlockError
from unknot.core.events import RecoveryThrashing
from unknot.core.tables import remember
from unknot.policies.recovery.thrashing import Thrashing

_MAX_METHODS = 4096
_DURATIONS_KEPT = 64
_USUAL_QUANTILE = 0.9
_MAX_CAUSES = 8


class History:
    def __init__(self) -> None:
        self._durations: dict[tuple[type, str], deque[float]] = {}
        self._thrashing = Thrashing()
        self.troubled = self._thrashing.involved

    def turn_took(self, call: Call, seconds: float) -> None:
        if call.cancelled:  # that says how long its caller would wait, not how long it takes
            return
        if (durations := self._durations.get(method := _method(call))) is None:
            durations = deque(maxlen=_DURATIONS_KEPT)
            remember(self._durations, method, durations, _MAX_METHODS)
        durations.append(seconds)

    def usual(self, call: Call) -> float:
        """How long all but the slowest tenth of its method's recent turns took; 0 if unknown."""
        durations = sorted(self._durations.get(_method(call), (0.0,)))
        return durations[int(_USUAL_QUANTILE * (len(durations) - 1))]

    def job_finished(self, call: Call) -> None:
        self._thrashing.job_finished(call.method, call.address)

    def job_failed(self, call: Call, error: BaseException) -> None:
        tally, deadlock = self._thrashing, _deadlock_behind(error)
        if deadlock is not None and tally.job_failed(call.method, deadlock.cycle, call.home.time()):
            call.home.events.emit(
                RecoveryThrashing,
                address=call.address,
                method=call.method,
                victims=tally.victims,
                finished=tally.finished,
            )


def _method(call: Call) -> tuple[type, str]:
    return type(getattr(call.mailbox, "actor", None)), call.method


def _deadlock_behind(error: BaseException | None) -> DeadlockError | None:
    for _ in range(_MAX_CAUSES):
        if error is None or isinstance(error, DeadlockError):
            return error
        if isinstance(error, BaseExceptionGroup) and (found := error.subgroup(DeadlockError)):
            error = found.exceptions[0]
        else:
            error = error.__cause__ or error.__context__
    return None
