"""A refusal, in words that a person or a model can act on."""

from unknot.policies.admission.executor import Refused
from unknot.transport.errors import SLALoadAssumptionUncertifiable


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
