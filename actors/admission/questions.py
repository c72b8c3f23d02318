"""What can be asked of an admission actor about one of its executors or quotas."""

from typing import Protocol

from unknot.actors.kernel.handlers import handlers_of
from unknot.core.quotas import Granted, Name, Named, Pause
from unknot.core.terms import (
    SLA,
    ArrivalBound,
    ContractLease,
    PublishedEnvelope,
    ResidualCapacity,
)


class Questions(Protocol):
    """The messages that an admission actor takes.

    `holder` is the proposer's own number, so it can release a lease that it never heard of.
    """

    async def sign(
        self, holder: int, method: str, sla: SLA, bound: ArrivalBound
    ) -> ContractLease: ...

    async def renew(self, contract: int) -> ContractLease | None: ...

    async def release(self, holder: int) -> None: ...

    async def envelope(self) -> PublishedEnvelope: ...

    async def capacity(self) -> ResidualCapacity: ...

    async def reserve(self, tenant: Name, amounts: Named, is_strict: bool) -> Granted: ...

    async def settle(self, granted: Granted, used: Named) -> None: ...

    async def back_off(self, seconds: Pause) -> None: ...


QUESTIONS = handlers_of(Questions)
FOR_A_QUOTA = frozenset({"reserve", "settle", "back_off"})
