"""async-pykka, through `ask` and `tell`, which save the work that its proxies do."""

import asyncio
from contextlib import asynccontextmanager

from async_pykka import ActorRegistry, AsyncioActor

from benchmarks.peers import Contender, follow


class Counter(AsyncioActor):
    def __init__(self, others):
        super().__init__()
        self.others = others
        self.total = 0

    async def on_receive(self, message):
        kind, argument = message
        if kind == "relay":
            return await follow(argument, lambda name, rest: relay(self.others[name], rest))
        if kind == "ask_often":
            other = self.others[argument[0]]
            return [await other.ask(("add", 1)).get() for _ in range(argument[1])]
        if kind == "add_slowly":
            await asyncio.sleep(0)
        self.total += argument
        return self.total


@asynccontextmanager
async def system():
    refs = {}

    async def spawn(name):
        refs[name] = Counter.start(refs)
        return refs[name]

    yield spawn
    await ActorRegistry.stop_all(current_loop_only=True)


async def tell(ref, count):
    for _ in range(count):
        ref.tell(("add", 1))


def relay(ref, route):
    return ref.ask(("relay", route)).get()


CONTENDERS = [
    Contender(
        "async-pykka",
        system,
        add=lambda ref, amount: ref.ask(("add", amount)).get(),
        add_slowly=lambda ref, amount: ref.ask(("add_slowly", amount)).get(),
        tell=tell,
        relay=relay,
        ask_often=lambda ref, name, count: ref.ask(("ask_often", (name, count))).get(),
    )
]
