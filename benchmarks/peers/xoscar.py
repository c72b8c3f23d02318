"""xoscar with one pool, in this process and on loopback. It has two kinds of ref.

`create_actor` returns one that sends messages through the pool. For an actor in the same process,
`actor_ref` returns a local one, which takes the actor's lock and runs the method in the caller's
own task: there is no message, and no mailbox.
"""

import asyncio
import logging
from contextlib import asynccontextmanager
from functools import partial

import xoscar

from benchmarks.peers import Contender, follow

# Each sample has a new pool, and xoscar warns once it has had clients for a hundred of them.
logging.getLogger("xoscar.backends.core").setLevel(logging.ERROR)


class Counter(xoscar.Actor):
    def __init__(self, others):
        super().__init__()
        self.others = others
        self.total = 0

    def add(self, amount):
        self.total += amount
        return self.total

    async def add_slowly(self, amount):
        await asyncio.sleep(0)
        self.total += amount
        return self.total

    async def ask_often(self, name, count):
        other = self.others[name]
        return [await other.add(1) for _ in range(count)]

    async def relay(self, route):
        return await follow(route, lambda name, rest: self.others[name].relay(rest))


@asynccontextmanager
async def system(local):
    refs = {}
    async with await xoscar.create_actor_pool("127.0.0.1:0", n_process=0) as pool:

        async def spawn(name):
            ref = await xoscar.create_actor(Counter, refs, address=pool.external_address, uid=name)
            refs[name] = await xoscar.actor_ref(ref) if local else ref
            return refs[name]

        yield spawn


async def tell(ref, count):
    for _ in range(count):
        await ref.add.tell(1)


CONTENDERS = [
    Contender(
        name,
        partial(system, local),
        add=lambda ref, amount: ref.add(amount),
        add_slowly=lambda ref, amount: ref.add_slowly(amount),
        tell=tell,
        relay=lambda ref, route: ref.relay(route),
        ask_often=lambda ref, name, count: ref.ask_often(name, count),
    )
    for name, local in [("xoscar, local ref", True), ("xoscar, by message", False)]
]
