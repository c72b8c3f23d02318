"""What an executor offers instead of a plain no."""

from collections.abc import Callable

from unknot.core.terms import MAX_TERM, ArrivalBound, RelaxedDeadline
from unknot.policies.admission.caution import planned_time
from unknot.policies.admission.jobs import Promise
from unknot.policies.admission.ledger import Certifier, Ledger

OFFER_SHARE = 0.5
"""An offer leaves more room than a first proposal needs. The tightest that would pass are taken so
often that they crowd out first proposals."""

_MAX_STRETCH = 2.0
_DEADLINE_STEPS = 3
_RATE_STEPS = 20
_TRICKLE = 1e-6


def relaxed_deadline(
    ledger: Ledger, promise: Promise, certifier: Certifier, now: float
) -> RelaxedDeadline | None:
    """The least deadline up to twice that asked which passes with room, to within an eighth."""
    sla, planned = promise.sla, planned_time(promise.sla)
    if sla.first_item is not None or promise.due < now + planned * (1 - 1e-9):
        return None  # the chain's own deadline or the first item is tighter, and would not move

    free = ledger.free_slots() > 0

    def passes(delay: float) -> bool:
        return promise.latest_start + delay >= now and (
            free or promise.work <= certifier(OFFER_SHARE, delay)
        )

    too_little, enough = 0.0, (_MAX_STRETCH - 1) * planned
    if planned + enough > MAX_TERM or not passes(enough):
        return None
    for _ in range(_DEADLINE_STEPS):
        middle = (too_little + enough) / 2
        too_little, enough = (too_little, middle) if passes(middle) else (middle, enough)
    latency_p99 = None if sla.latency_p99 is None else max(sla.latency_p99, planned + enough)
    return RelaxedDeadline(max(sla.deadline, planned + enough), latency_p99)


def largest_bound(asked: ArrivalBound, fits: Callable[[ArrivalBound], bool]) -> ArrivalBound | None:
    """The largest burst that fits at a trickle, and then the largest rate that fits with it."""
    trickle = min(asked.rate, _TRICKLE)
    burst, too_many = 0, asked.burst + 1
    while too_many - burst > 1:
        middle = (burst + too_many) // 2
        burst, too_many = (
            (middle, too_many) if fits(ArrivalBound(trickle, middle)) else (burst, middle)
        )
    if not burst:
        return None
    if fits(ArrivalBound(asked.rate, burst)):
        return ArrivalBound(asked.rate, burst)
    rate, too_fast = trickle, asked.rate
    for _ in range(_RATE_STEPS):
        between = (rate * too_fast) ** 0.5
        rate, too_fast = (
            (between, too_fast) if fits(ArrivalBound(between, burst)) else (rate, between)
        )
    return ArrivalBound(0.99 * rate, burst)  # so that it still fits when it is taken
