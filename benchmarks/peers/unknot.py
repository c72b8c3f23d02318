"""unknot with its default settings, so deadlock detection is on and mailboxes are bounded."""

import asyncio
from contextlib import asynccontextmanager

import unknot
from benchmarks.peers import ASKER, BETWEEN_DOMAINS, UNKNOT, Contender, Route, follow


class Counter(unknot.Actor):
    def __init__(self) -> None:
        self.total = 0

    async def add(self, amount: int) -> int:
        self.total += amount
        return self.total

    async def add_slowly(self, amount: int) -> int:
        await asyncio.sleep(0)
        self.total += amount
        return self.total

    async def ask_often(self, address: str, count: int) -> list[int]:
        other = self.ref(Counter, address)
        return [await other.add(1) for _ in range(count)]

    async def relay(self, route: Route) -> str:
        return await follow(route, lambda name, rest: self.ref(Counter, f"home/{name}").relay(rest))


@asynccontextmanager
async def one_domain():
    async with unknot.Federation() as federation:
        home = await federation.domain("home")
        yield lambda name: home.spawn(Counter, name)


@asynccontextmanager
async def two_domains():
    """The refs call as another domain, so each call and reply is encoded and checked."""
    async with unknot.Federation() as federation:
        home, away = await federation.domain("home"), await federation.domain("away")

        async def spawn(name):
            if name.startswith(ASKER):
                return await away.spawn(Counter, name)
            await home.spawn(Counter, name)
            return away.ref(Counter, f"home/{name}")

        yield spawn


async def tell(ref, count):
    for _ in range(count):
        await unknot.tell(ref.add, 1)


CONTENDERS = [
    Contender(
        name,
        system,
        add=lambda ref, amount: ref.add(amount),
        add_slowly=lambda ref, amount: ref.add_slowly(amount),
        tell=tell,
        relay=lambda ref, route: ref.relay(route),
        ask_often=lambda ref, name, count: ref.ask_often(f"home/{name}", count),
    )
    for name, system in [(UNKNOT, one_domain), (BETWEEN_DOMAINS, two_domains)]
]
