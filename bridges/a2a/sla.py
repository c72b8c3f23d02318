"""The SLA extension: metadata that makes a task a delegation, as it is read and written."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import msgspec

from unknot import delegate
from unknot.actors.api.admission import Accept
from unknot.bridges.json_schemas import Json
from unknot.bridges.outside.gateway import Method
from unknot.core.checks import require_plain, require_positive, require_type
from unknot.core.errors import InvalidCall, SLALoadAssumptionUncertifiable
from unknot.core.terms import SLA, Counter, ReducedConcurrency, RelaxedDeadline

SLA_EXTENSION = "urn:unknot:a2a:sla:v1"

T = TypeVar("T")

_MAX_COUNTERS = 8
_ANSWER_SLACK = 2.0
"""The agent enforces the deadline. The client waits this much longer for its word."""


class _Proposal(SLA, frozen=True, forbid_unknown_fields=True):
    """The terms in a task's metadata."""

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
        """Take the executor's offer as it stands now, so that a client cannot write its own."""
        return times is proposal and type(offer) is type(counter)

    try:
        others = proposal.error_budget, proposal.penalty, proposal.first_item
        sla = SLA(times.deadline, times.latency_p99, *others)
        return delegate(method, sla, size=proposal.size, key=proposal.key, accept=accept)
    except ValueError as error:
        raise _refusal(error) from None


def _refusal(error: Exception) -> InvalidCall:
    return InvalidCall(
        f"the metadata under {SLA_EXTENSION} was refused: {str(error)[:200]}. "
        f'Write {{"deadline": seconds}}; its fields are {", ".join(_Proposal.__struct_fields__)}'
    )


class Negotiation:
    """The client's side, which haggles as `delegate` does."""

    def __init__(
        self, sla: SLA, size: float | None, key: str | None, accept: Accept | None
    ) -> None:
        require_type("sla", sla, SLA)
        if size is not None:
            require_positive("size", size, or_zero=True)
        if key is not None:
            require_type("key", key, str)
        if accept is not None:
            require_plain("accept", accept)
        fields = msgspec.structs.asdict(sla) | {"size": size, "key": key}
        self._metadata = {name: value for name, value in fields.items() if value is not None}
        self._deadline = sla.deadline
        self._accept = accept

    async def run(self, send: Callable[[Json, float | None], Awaitable[T]]) -> T:
        """Try the terms, and then each accepted counter, with `send(metadata, patience)`."""
        untried: list[Counter] | None = None
        taken: Counter | None = None
        while True:
            counter = {} if taken is None else {"counter": msgspec.to_builtins(taken)}
            try:
                return await send(self._metadata | counter, self._patience(taken))
            except SLALoadAssumptionUncertifiable as refusal:
                if self._accept is None or refusal.started is not False:
                    raise
                untried = list(refusal.counters[:_MAX_COUNTERS]) if untried is None else untried
                while untried and not self._accept(untried[0]):
                    del untried[0]
                if not untried:
                    raise
                taken = untried.pop(0)

    def _patience(self, taken: Counter | None) -> float | None:
        if isinstance(taken, ReducedConcurrency):  # the task first waits for its turn
            return None
        relaxed = isinstance(taken, RelaxedDeadline) and taken.deadline
        return (relaxed or self._deadline) + _ANSWER_SLACK
