"""Durable actors where they meet reentrancy, eviction, `max_active` and compensations."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import pytest

from unknot import Actor, DurableActor
from unknot.testing import simulate


@dataclass
class Count:
    n: int = 0


class Counter(DurableActor[Count]):
    async def add(self, seconds: float = 0.0, fails: bool = False) -> int:
        await asyncio.sleep(seconds)
        self.state.n += 1
        if fails:
            raise ValueError("declined")
        return self.state.n

    async def read(self) -> int:
        return self.state.n


@pytest.mark.parametrize("where", ["bank", "shop"])
@pytest.mark.parametrize("first_fails", [True, False])
def test_two_calls_of_one_request_are_two_transactions(where, first_fails):
    class Fraud(Actor):
        async def check(self) -> AsyncIterator[int]:
            await asyncio.sleep(1)
            yield 0

    class Account(Counter):
        async def checked(self, fails: bool) -> None:
            async for _ in self.ref(Fraud, "bank/fraud").check():
                if fails:
                    raise ValueError("declined")

    class Desk(Actor):
        async def serve(self) -> None:
            account = self.ref(Account, "bank/account")
            first = asyncio.create_task(account.checked(first_fails))
            await asyncio.sleep(0.1)
            await asyncio.gather(first, account.add(0.0, not first_fails), return_exceptions=True)

    async def scenario(federation):
        domains = {name: await federation.domain(name) for name in ("bank", "shop")}
        await domains["bank"].spawn(Fraud, "fraud")
        account = await domains["bank"].spawn(Account, "account", reentrant=True)
        await (await domains[where].spawn(Desk, "desk")).serve()
        return await account.read()

    assert simulate(scenario) == int(first_fails)
