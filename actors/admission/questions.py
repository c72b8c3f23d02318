"""What can be asked of an admission actor about one of its executors."""

from typing import Protocol

from unknot.actors.kernel.handlers import handlers_of
from unknot.core.terms import (
    SLA,
    ArrivalBound,
    ContractLease,
    PublishedEnvelope,
    ResidualCapacity,
)


class Questions(Protocol):
    """`holder` is the proposer's own number, so it can release a lease that it never heard of."""

    async def sign(
        self, holder: int, method: str, sla: SLA, bound: ArrivalBound
    ) -> ContractLease: ...

    async def renew(self, contract: int) -> ContractLease | None: ...

    async def release(self, holder: int) -> None: ...

    async def envelope(self) -> PublishedEnvelope: ...

    async def capacity(self) -> ResidualCapacity: ...


QUESTIONS = handlers_of(Questions)
