"""One bank in a process of its own: `python -m tests.kills.bank URL NAME STORE`."""

import asyncio
import logging
import sys
from dataclasses import dataclass, field

import unknot
from unknot import DurableActor, Federation
from unknot.transport.nats import NatsTransport

OPENING_BALANCE = 1_000_000
DEAD_AFTER = 1.0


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


async def serve(url, name, store):
    transport = NatsTransport(url, dead_after=DEAD_AFTER)
    async with Federation(transport=transport, store=store) as federation:
        await (await federation.domain(name)).host(Account, "account", idle=0.5)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # so that it ends with its parent


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    unknot.run(serve, *sys.argv[1:])
