"""Nodes of one domain, each a federation in a task of its own, and an app for them to run."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from unknot import Actor, DurableActor, Federation, emit, receive, resumable, step
from unknot.actors.api.support import kill
from unknot.storage.simulated import SimulatedStore
from unknot.testing import Faults
from unknot.testing.network import SimulatedNetwork

STARTS = Counter()


@dataclass
class Book:
    lines: list[int] = field(default_factory=list)


class Account(DurableActor[Book]):
    def __init__(self, process: str = "") -> None:
        self.process = process

    async def add(self, line: int, seconds: float = 0) -> str:
        await asyncio.sleep(seconds)
        self.state.lines.append(line)
        return self.process

    async def lines(self) -> list[int]:
        return self.state.lines

    async def where(self) -> str:
        return self.process

    async def pass_on(self, keys: list[str], pause: float = 0) -> str:
        await asyncio.sleep(pause)
        if keys:
            await self.ref(Account, f"shop/account/{keys[0]}").pass_on(keys[1:])
        return self.process

    async def later(self, key: str, line: int, after: float) -> None:
        self.schedule(self.ref(Account, f"shop/account/{key}").add, after=after)(line)

    async def count(self, to: int) -> AsyncIterator[int]:
        for number in range(to):
            yield number

    @resumable
    async def errand(self, key: str) -> int:
        await step("first", self.ref(Account, f"shop/account/{key}").add, 1)
        await emit("waiting")
        line = await receive("line", int)
        await step("second", self.ref(Account, f"shop/account/{key}").add, line)
        return line


class Clerk(Actor):
    def __init__(self, process: str) -> None:
        self.process = process

    async def on_start(self) -> None:
        STARTS["running"] += 1
        STARTS["most"] = max(STARTS["most"], STARTS["running"])

    async def on_stop(self) -> None:
        STARTS["running"] -= 1

    async def where(self) -> str:
        return self.process

    async def keep(self, items: list[int]) -> None:
        items.clear()


class Cluster:
    def __init__(self, new_federation):
        self.new_federation = new_federation
        self.domains, self.federations, self._running = {}, {}, {}

    async def start(self, process, setup=None, **options):
        async def usual_setup(shop):
            await shop.host(lambda: Account(process), "account")
            await shop.spawn(lambda: Clerk(process), "clerk")

        async def live():
            try:
                async with self.new_federation() as federation:
                    self.federations[process] = federation
                    settings = {"spread": True, "setup": setup or usual_setup} | options
                    self.domains[process] = await federation.domain("shop", **settings)
                    started.set_result(None)
                    await stop.wait()
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        started, stop = asyncio.get_running_loop().create_future(), asyncio.Event()
        self._running[process] = stop, asyncio.create_task(live())
        await started
        return self.domains[process]

    async def stop(self, process):
        stop, task = self._running.pop(process)
        stop.set()
        await task

    async def kill(self, process):
        """Nothing more leaves it, and its lease is left to lapse."""
        node = self.domains[process].__unknot__
        node.intake.abandon("it was killed")
        node.storage.writer.lease.row = replace(node.storage.writer.lease.row, epoch=0)
        node.membership = None
        await kill(self.federations[process], self.domains[process])
        await self.stop(process)

    def account(self, key):
        return self.web.ref(Account, f"shop/account/{key}")

    async def owners(self, keys=200):
        return await asyncio.gather(*(self.account(key).where() for key in range(keys)))


@asynccontextmanager
async def open_cluster(new_federation, new_client):
    STARTS.clear()
    cluster = Cluster(new_federation)
    async with new_client() as federation:
        cluster.web = await federation.client("web")
        cluster.outside = federation
        try:
            yield cluster
        finally:
            for process in list(cluster._running):
                with suppress(ValueError):
                    await cluster.stop(process)


def simulated_cluster(seed=0, loss=0.0, **settings):
    network = SimulatedNetwork(Faults(delay=(0.0002, 0.002), loss=loss), random.Random(seed))
    store = SimulatedStore(seed=seed, delay=(0.001, 0.004))
    return open_cluster(
        lambda: Federation(transport=network, store=store, **settings),
        lambda: Federation(transport=network),
    )
