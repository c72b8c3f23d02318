"""The simplest actor that asyncio allows: a queue, one task, and a future for each reply."""

import asyncio
from contextlib import asynccontextmanager

from benchmarks.peers import NAIVE, Contender, follow


class Counter:
    def __init__(self, others):
        self.others = others
        self.total = 0
        self.mailbox = asyncio.Queue()
        self.task = asyncio.create_task(self.serve())

    async def serve(self):
        while True:
            handler, argument, reply = await self.mailbox.get()
            result = await handler(self, argument)
            if reply is not None and not reply.cancelled():
                reply.set_result(result)

    async def ask(self, handler, argument):
        reply = asyncio.get_running_loop().create_future()
        self.mailbox.put_nowait((handler, argument, reply))
        return await reply

    async def add(self, amount):
        self.total += amount
        return self.total

    async def add_slowly(self, amount):
        await asyncio.sleep(0)
        self.total += amount
        return self.total

    async def ask_often(self, request):
        other = self.others[request[0]]
        return [await other.ask(Counter.add, 1) for _ in range(request[1])]

    async def relay(self, route):
        return await follow(route, lambda name, rest: self.others[name].ask(Counter.relay, rest))


@asynccontextmanager
async def system():
    counters = {}

    async def spawn(name):
        counters[name] = Counter(counters)
        return counters[name]

    yield spawn
    for counter in counters.values():
        counter.task.cancel()
    await asyncio.wait([counter.task for counter in counters.values()])


async def tell(counter, count):
    for _ in range(count):
        counter.mailbox.put_nowait((Counter.add, 1, None))


CONTENDERS = [
    Contender(
        NAIVE,
        system,
        add=lambda counter, amount: counter.ask(Counter.add, amount),
        add_slowly=lambda counter, amount: counter.ask(Counter.add_slowly, amount),
        tell=tell,
        relay=lambda counter, route: counter.ask(Counter.relay, route),
        ask_often=lambda counter, name, count: counter.ask(Counter.ask_often, (name, count)),
    )
]
