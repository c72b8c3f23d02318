"""The second organisation. Its domain lets in the desk and nobody else."""

from dataclasses import dataclass, field
from typing import Protocol

from unknot import DurableActor, Log, reader


class Payee(Protocol):
    """All that the bank knows of the desk's code."""

    async def mark_paid(self, reference: str, cents: int) -> None: ...


@dataclass
class Payment:
    reference: str
    cents: int


@dataclass
class Statement:
    payments: Log[Payment] = field(default_factory=Log)


class Account(DurableActor[Statement]):
    """One for each customer, at `bank/account/<customer>`."""

    async def pay(self, reference: str, cents: int, notify: str) -> None:
        # No check for repeats is needed: a durable actor commits a step's call exactly once.
        self.state.payments.append(Payment(reference, cents))
        # The payee's run is waiting for this turn, so a plain call back would be a deadlock.
        self.schedule(self.ref(Payee, notify).mark_paid)(reference, cents)

    @reader
    async def payments(self) -> list[Payment]:
        return await self.state.payments.read()
