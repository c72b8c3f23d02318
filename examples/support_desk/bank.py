"""The second organisation. Its domain lets in the desk and nobody else."""

from dataclasses import dataclass, field
from typing import Protocol

from unknot import DurableActor


class Payee(Protocol):
    """All that the bank knows of the desk's code."""

    async def mark_paid(self, refund: str) -> None: ...


@dataclass
class Payment:
    reference: str
    cents: int


@dataclass
class Statement:
    payments: list[Payment] = field(default_factory=list)


class Account(DurableActor[Statement]):
    """One for each customer, at `bank/account/<customer>`."""

    async def pay(self, reference: str, cents: int, notify: str) -> None:
        # No check for repeats is needed: a durable actor commits a scheduled call exactly once.
        self.state.payments.append(Payment(reference, cents))
        self.schedule(self.ref(Payee, notify).mark_paid)(reference)

    async def payments(self) -> list[Payment]:
        return self.state.payments
