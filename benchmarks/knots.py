"""Programs that need many victims, or none, at a size that the caller chooses."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from benchmarks.harness import check
from unknot import Actor, DeadlockError, Federation

Program = Callable[[int, Federation], Awaitable[None]]


class Member(Actor):
    async def ping(self) -> None: ...

    async def ask(self, others: list[str], linger: float = 0.0) -> None:
        """Call each of `others` at once, and do without those that give way."""
        await asyncio.sleep(0.001)
        calls = (self.ref(Member, other).ping() for other in others)
        await asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(linger)

    async def fan_out(self, workers: list[str], how: str, linger: float) -> None:
        calls = [self.ref(Member, worker).ask([self.address], linger) for worker in workers]
        if how == "gather":
            await asyncio.gather(*calls)
        elif how == "as_completed":
            for each in asyncio.as_completed(calls):
                await each
        else:
            async with asyncio.TaskGroup() as group:
                for call in calls:
                    group.create_task(call)

    async def relay(self, route: list[str], seconds: float) -> None:
        if route:
            await self.ref(Member, route[0]).relay(route[1:], seconds)
        else:
            await asyncio.sleep(seconds)

    async def call_back_through(self, other: str) -> None:
        await asyncio.sleep(1)
        with suppress(DeadlockError):
            await self.ref(Member, other).relay([self.address], 1.0)


async def _spawn(federation: Federation, count: int, domains: int = 1) -> list[Member]:
    homes = [await federation.domain(f"d{number}") for number in range(domains)]
    return [await homes[i % domains].spawn(Member, f"m{i}") for i in range(count)]


def _check_victims(federation: Federation, expected: int) -> None:
    check("victims", federation.snapshot().counters.deadlocks_broken, expected)


def fan_out(how: str, *, domains: int = 1, shared: bool = False, linger: float = 0.0) -> Program:
    """Each of a turn's parallel calls calls back. With `shared`, they all go to one worker."""

    async def program(size: int, federation: Federation) -> None:
        boss, *workers = await _spawn(federation, 2 if shared else size + 1, domains)
        addresses = [workers[i % len(workers)].address for i in range(size)]
        await boss.fan_out(addresses, how, linger)
        _check_victims(federation, size)

    return program


async def knots_behind_knots(size: int, federation: Federation) -> None:
    """Pairs that call each other, and of which one also waits for the next pair."""
    members = await _spawn(federation, 2 * size)
    names = [member.address for member in members]
    calls = []
    for left in range(0, 2 * size, 2):
        calls.append(members[left].ask(names[left + 1 : left + 3]))
        calls.append(members[left + 1].ask([names[left]]))
    await asyncio.gather(*calls)
    _check_victims(federation, size)


async def overlapping_knots(size: int, federation: Federation) -> None:
    """A row in which each calls both its neighbours."""
    members = await _spawn(federation, size + 1)
    names = [member.address for member in members]
    await asyncio.gather(
        *(
            member.ask(names[max(0, i - 1) : i] + names[i + 1 : i + 2])
            for i, member in enumerate(members)
        )
    )
    _check_victims(federation, size)


async def reentrant_pool(size: int, federation: Federation) -> None:
    """Each turn of a full pool is called back by its own chain, which needs no victim."""
    domain = await federation.domain("d0")
    pool = await domain.spawn(Member, "pool", concurrency=size, reentrant=True)
    other = await domain.spawn(Member, "other", concurrency=size)
    await asyncio.gather(*(pool.call_back_through(other.address) for _ in range(size)))
    _check_victims(federation, 0)


def busy_pools(tiers: int, domains: int) -> Program:
    """Healthy and full, with turns of 1 to 5 s in the last pool, which has `size` slots."""

    async def program(size: int, federation: Federation) -> None:
        homes = [await federation.domain(f"d{number}") for number in range(domains)]
        front, *rest = [
            await homes[i % domains].spawn(Member, f"p{i}", concurrency=(tiers - i) * size)
            for i in range(tiers)
        ]
        route = [pool.address for pool in rest]
        calls = (front.relay(route, random.uniform(1, 5)) for _ in range((tiers + 1) * size))
        await asyncio.gather(*calls)
        _check_victims(federation, 0)

    return program
