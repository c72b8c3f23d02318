"""The SLA extension: metadata that makes a task a delegation."""

from collections.abc import Callable
from functools import partial

import msgspec

from unknot.actors.api.support import delegate
from unknot.bridges.outside.gateway import Method
from unknot.bridges.outside.schemas import Json
from unknot.transport.admission import SLA, Counter, RelaxedDeadline
from unknot.transport.errors import InvalidCall

SLA_EXTENSION = "urn:unknot:a2a:sla:v1"


class _Proposal(SLA, frozen=True, forbid_unknown_fields=True):
    size: float | None = None
    key: str | None = None
    counter: Counter | None = None


def read_proposal(metadata: Json) -> Callable[[Method], Method]:
    """What turns a ref's method into a delegation on these terms."""
    try:
        return partial(_delegated, msgspec.convert(metadata, _Proposal))
    except msgspec.ValidationError as error:
        raise _refusal(error) from None


def _delegated(proposal: _Proposal, method: Method) -> Method:
    counter = proposal.counter
    times = counter if isinstance(counter, RelaxedDeadline) else proposal

    def accept(offer: Counter) -> bool:
        """The executor's offer as it stands now, so that a client cannot write its own."""
        return times is proposal and type(offer) is type(counter)

    try:
        sla = SLA(times.deadline, times.latency_p99, proposal.error_budget, proposal.penalty)
        return delegate(method, sla, size=proposal.size, key=proposal.key, accept=accept)
    except ValueError as error:
        raise _refusal(error) from None


def _refusal(error: Exception) -> InvalidCall:
    return InvalidCall(
        f"the metadata under {SLA_EXTENSION} was refused: {str(error)[:200]}. "
        f'Write {{"deadline": seconds}}; its fields are {", ".join(_Proposal.__struct_fields__)}'
    )
