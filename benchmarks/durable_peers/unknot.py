"""unknot with its default settings: one hosted, durable actor for each key."""

from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache

from unknot import DurableActor, Federation

NAME = "unknot"


@dataclass
class Total:
    value: int = 0


class Counter(DurableActor[Total]):
    async def add(self) -> int:
        self.state.value += 1
        return self.state.value

    async def add_tomorrow(self) -> None:
        self.schedule(self.add, after=86_400)()


@asynccontextmanager
async def counters(path):
    async with Federation(store=path) as federation:
        home = await federation.domain("home")
        await home.host(Counter, "counter")
        ref = cache(lambda key: home.ref(Counter, f"home/counter/{key}"))
        yield lambda key: ref(key).add()
