"""Follows a stream at an executor: when its first item comes, and when it waits for its reader."""

from unknot.actors.kernel.call import COMMITTING
from unknot.actors.waits.streams import StreamCall
from unknot.core.errors import DeadlineExceeded
from unknot.core.timers import TimerEntry
from unknot.policies.admission.executor import Executor
from unknot.policies.admission.jobs import Job


class StreamWatch:
    """One stream at an executor, with its timer for `first_item`.

    A stream in its own chain's slot has no job.
    """

    def __init__(self, call: StreamCall, executor: Executor, job: Job | None) -> None:
        self.expiry: TimerEntry | None = None
        self.first_item_was_late = False
        self._call, self._executor, self._job = call, executor, job
        self._allowed = call.terms.sla.first_item if call.terms is not None else None
        call.outlet.observer = self
        if self._allowed is not None:
            call.home.deadlines.watch(self, call.home.time() + self._allowed)

    def wrote_first_item(self) -> None:
        now = self._call.home.time()
        # A handler that blocks the loop can be late before the timer has had a chance to ring.
        self.first_item_was_late = self.expiry is not None and now > self.expiry.when
        self.end()
        if self._job is not None:
            self._executor.wrote_first_item(self._job, now)

    def waits_for_reader(self, waits: bool) -> None:
        if self._job is not None:
            self._executor.waits_for_reader(self._job, self._call.home.time(), waits=waits)

    def is_done(self) -> bool:
        return self._call.is_done()

    def expire(self) -> None:
        call = self._call
        if call.is_open() and call.state is not COMMITTING:
            self.first_item_was_late = True
            late = (
                f"{call.label} wrote no item within its first_item of {self._allowed:.3g} s, and "
                "was cancelled. Allow more time, or ask for less"
            )
            call.fail(DeadlineExceeded(late, started=call.started))

    def end(self) -> None:
        self._call.home.deadlines.forget(self)
