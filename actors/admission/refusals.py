"""A refusal, in words that a person or a model can act on."""

from unknot.policies.admission.executor import Refused
from unknot.transport.errors import SLALoadAssumptionUncertifiable


def refusal_error(what: str, refusal: Refused) -> SLALoadAssumptionUncertifiable:
    ways = [*map(str, refusal.counters), f"try again in {refusal.retry_after:.3g} s"]
    return SLALoadAssumptionUncertifiable(
        f"{what}: {refusal.reason} (it needs {refusal.required:.3g} slot-seconds, and "
        f"{refusal.certified:.3g} can be certified). You can {', or '.join(ways)}",
        required=refusal.required,
        certified=refusal.certified,
        retry_after=refusal.retry_after,
        counters=refusal.counters,
    )
