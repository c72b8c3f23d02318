"""One bank in a process of its own: `python -m tests.kills.bank URL NAME STORE`."""

import logging
import sys
from dataclasses import dataclass, field

import unknot
from tests.kills.killing import serve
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


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    unknot.run(serve, {"account": Account}, *sys.argv[1:4])
