"""A refusal, in words that a person or a model can act on."""

from unknot.core.errors import SLALoadAssumptionUncertifiable
from unknot.core.keys import CallKey
from unknot.core.terms import (
    SLA,
    Counter,
    Evictable,
    ReducedConcurrency,
    RelaxedDeadline,
)
from unknot.policies.admission.executor import Refused
from unknot.policies.quota.decisions import Refusal


def refusal_error(what: str, refusal: Refused) -> SLALoadAssumptionUncertifiable:
    # An executor that has seen no task finish has no numbers, and "in 0 s" would invite a spin.
    when = f"in {refusal.retry_after:.3g} s" if refusal.retry_after else "once a task has finished"
    ways = [*map(str, refusal.counters), f"try again {when}"]
    reason, required, certified = refusal.reason, refusal.required, refusal.certified
    if required:
        reason += f" (it needs {required:.3g} slot-seconds, and {certified:.3g} can be certified)"
    return SLALoadAssumptionUncertifiable(
        f"{what}: {reason}. You can {', or '.join(ways)}",
        required=required,
        certified=certified,
        retry_after=refusal.retry_after,
        counters=refusal.counters,
    )


def quota_refusal(address: str, refusal: Refusal, left: float) -> SLALoadAssumptionUncertifiable:
    """`left` is the time until the deadline."""
    counters = [RelaxedDeadline(deadline=refusal.needs)] if refusal.needs else []
    ways = [*map(str, counters), f"try again in {refusal.wait:.3g} s"]
    return SLALoadAssumptionUncertifiable(
        f"{address} refused the request: {refusal.reason}. You can {', or '.join(ways)}",
        required=refusal.needs,
        certified=left,
        retry_after=refusal.wait,
        counters=counters,
    )


def joint_refusal(
    label: str, refusals: dict[str, SLALoadAssumptionUncertifiable], members: int
) -> SLALoadAssumptionUncertifiable:
    """A group's refusal, from its members' by address. It has the best counter of each kind."""
    offered = [counter for refusal in refusals.values() for counter in refusal.counters]
    relaxed = [each for each in offered if isinstance(each, RelaxedDeadline)]
    reduced = [each for each in offered if isinstance(each, ReducedConcurrency)]
    best: list[Counter] = [
        *sorted(relaxed, key=lambda each: (each.deadline, each.latency_p99 or 0.0))[:1],
        *sorted(reduced, key=lambda each: -each.limit)[:1],
        *[each for each in offered if isinstance(each, Evictable)][:1],
    ]
    # A `retry_after` of 0 means that the member cannot tell.
    soonest = min(refusals.values(), key=lambda each: (not each.retry_after, each.retry_after))
    reason = f"{len(refusals)} of its {members} members refused"
    if len(refusals) < members:
        reason += ", and the rest could not take it"
    joint = Refused(reason, soonest.required, soonest.certified, soonest.retry_after, tuple(best))
    error = refusal_error(f"{label} refused the task", joint)
    error.add_note(str(soonest))
    return error


def misfit(sla: SLA, key: CallKey | None, *, streams: bool) -> str | None:
    """Why these terms make no sense for this kind of handler."""
    if streams and key is not None:
        return "a stream takes no key, since its items are not kept for a repeat. Leave the key out"
    if not streams and sla.first_item is not None:
        return "first_item is for streams, and this handler replies once. Give only a deadline"
    return None
