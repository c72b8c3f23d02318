"""An executor's two answers to a proposal. Amounts of work are slot-seconds."""

from msgspec import Struct

from unknot.core.terms import Basis, Counter
from unknot.policies.admission.jobs import Job


class Accepted(Struct, frozen=True):
    """A proposal that was taken, with its job and the basis on which it was."""

    job: Job
    basis: Basis
    required: float
    certified: float


class Refused(Struct, frozen=True):
    """A proposal that was turned down, with the reason and any counter-proposals."""

    reason: str
    required: float
    certified: float
    retry_after: float
    counters: tuple[Counter, ...]
