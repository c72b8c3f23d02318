"""A job is work that an executor runs or has accepted. A promise is what it said of that work."""

import math
from typing import Any

from msgspec import Struct

from unknot.core.terms import SLA, Basis
from unknot.policies.admission.caution import Caution
from unknot.policies.admission.proposers import Proposer
from unknot.policies.admission.service import Durations, estimate


class Promise(Struct, eq=False):
    """What an executor has promised of one task, and the times that it plans by."""

    sla: SLA
    proposer: Proposer
    caution: Caution
    due: float
    """The earliest time that was promised: of the deadline, the p99 bound and the first item."""
    ends_by: float
    """The end that is planned for: the deadline, or the p99 bound if that is earlier."""
    work: float
    latest_start: float
    basis: Basis = "certified"
    room_for_plain: float = 0.0
    """The work of plain calls that was counted ahead of this task, less what they have used."""


class Job(Struct, eq=False):
    """Work in a slot, or accepted for one. A plain call is a job with no promise."""

    method: str
    size: int | None
    """Its size class."""
    pool: Durations
    kind: Durations
    promise: Promise | None = None
    started_at: float | None = None
    ticket: Any = None
    """Whatever the runtime knows this job by."""
    charged: float | None = None
    """What a plain call was charged for starting ahead of accepted tasks."""
    has_first_item: bool = False
    reader_seconds: float = 0.0
    """How long a stream has waited for its reader, without the wait that it is in now."""
    reader_waited_since: float = math.inf

    def waited_for_reader(self, now: float) -> float:
        return self.reader_seconds + max(0.0, now - self.reader_waited_since)

    def worked(self, now: float) -> float:
        assert self.started_at is not None
        return max(0.0, now - self.started_at - self.waited_for_reader(now))

    def reader_is_to_blame(self, now: float) -> bool:
        """Whether a stream that has run out of time would have ended, but for its reader."""
        if not (waited := self.waited_for_reader(now)):
            return False
        known, worked = estimate(self.pool, self.kind), self.worked(now)
        nearly_done = worked < known.quantile(1.0) and known.remaining(worked) <= waited
        return now >= self.reader_waited_since or waited >= worked or nearly_done

    def remaining(self, now: float) -> float:
        """How much longer it should hold its slot. A slow reader is expected to stay as slow."""
        assert self.started_at is not None
        known, age = estimate(self.pool, self.kind), now - self.started_at
        if not self.reader_seconds and now <= self.reader_waited_since:
            return known.remaining(age)
        worked = self.worked(now)
        left = known.remaining(worked)
        stretched = left * age / worked if worked else age
        limit = self.promise.ends_by - now if self.promise is not None else age
        return max(left, min(stretched, limit))
