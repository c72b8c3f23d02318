"""What a bank hosts."""

from dataclasses import dataclass, field

from unknot import DurableActor

OPENING_BALANCE = 1_000_000


@dataclass
class Books:
    balance: int = OPENING_BALANCE
    sent: list[int] = field(default_factory=list)
    received: list[int] = field(default_factory=list)


class Account(DurableActor[Books]):
    """It checks for no repeat, so a transfer that is applied twice stands twice in its books."""

    async def transfer(self, number: int, to: str, amount: int) -> None:
        self.state.balance -= amount
        self.state.sent.append(number)
        self.schedule(self.ref(Account, to).deposit)(number, amount)

    async def deposit(self, number: int, amount: int) -> None:
        self.state.balance += amount
        self.state.received.append(number)

    async def books(self) -> Books:
        return self.state


KINDS = {"account": Account}
