"""Durable actors that the tests share."""

import asyncio
from dataclasses import dataclass, field

from unknot import DurableActor


@dataclass
class Book:
    balance: int = 0
    notes: list[str] = field(default_factory=list)


class Account(DurableActor[Book]):
    async def add(self, amount: int, note: str = "") -> int:
        self.state.balance += amount
        self.state.notes += [note] * bool(note)
        return self.state.balance

    async def read(self) -> Book:
        return self.state

    async def add_slowly(self, amount: int, seconds: float) -> int:
        self.state.balance += amount
        await asyncio.sleep(seconds)
        return self.state.balance

    async def add_and_fail(self, amount: int) -> None:
        self.state.balance += amount
        raise KeyError("no")

    async def pay(self, address: str, amount: int, after: float = 0, note: str = "") -> None:
        self.state.balance -= amount
        self.schedule(self.ref(Account, address).add, after=after)(amount, note=note)

    async def do(self, work):
        """Run a test's own code as a turn."""
        return await work(self)
