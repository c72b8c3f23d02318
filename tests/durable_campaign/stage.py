"""What every trial has: processes on one store and one network, and their misfortunes."""

import asyncio
import contextlib
from collections import Counter
from unittest import mock

from tests.durable_campaign import model
from tests.durable_campaign.plans import LEASE, PACE, RELEASES
from tests.durable_campaign.processes import Process
from unknot import UnknotError, stop
from unknot.actors.durable import storage
from unknot.storage.simulated import SimulatedStore
from unknot.testing import Faults
from unknot.testing.loop import SeededLoop
from unknot.testing.network import SimulatedNetwork


class Stage:
    """A subclass has `run`, and for its processes `classes_of` and `set_up`."""

    def __init__(self, plan, world, seed):
        self.plan, self.world = plan, world
        self.store = SimulatedStore(seed=seed, **plan.store)
        self.events = Counter()
        self.processes = []
        self.serving = {}
        """Where each domain's clients go. A frozen process keeps them until it has thawed."""
        self.zombies = []
        self.shared = True

    def play(self, rng):
        # A short lease saves simulating the seconds in which a successor only waits.
        with (
            mock.patch.object(storage, "LEASE_SECONDS", LEASE),
            asyncio.Runner(loop_factory=lambda: SeededLoop(rng)) as runner,
        ):
            self.loop = runner.get_loop()
            self.loop.when_spinning(lambda _: model.require(False, "every run ends", "it spins"))
            return self.loop.run_until_complete(self.run(rng))

    async def open(self, rng):
        self.network = SimulatedNetwork(Faults(**self.plan.network), rng)
        for name in self.plan.domains:
            await self.start(name, self.plan.release, 0)
        self.began = self.loop.time()

    async def start(self, name, release, clock):
        process = Process(self, name, min(release, RELEASES - 1), clock, self.shared)
        self.processes.append(process)
        await process.ready.wait()
        self.serving[name] = process

    async def until(self, at):
        if (seconds := self.began + at - self.loop.time()) > 0:
            await asyncio.sleep(seconds)

    # Misfortunes.

    async def suffer(self):
        for upset in self.plan.upsets:
            await self.until(upset.at)
            await self.upset(upset)

    async def upset(self, upset):
        old = self.serving[upset.domain]
        if upset.kind == "freeze":
            old.freeze()
            self.zombies.append(old)
        elif upset.kind != "clock":
            await (old.crash() if upset.kind == "crash" else old.leave())
            await asyncio.sleep(upset.seconds)
        clock, began = (
            old.connection.clock if upset.clock is None else upset.clock,
            self.loop.time(),
        )
        if upset.kind == "clock":
            old.connection.clock = clock
        else:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(10):
                    await self.start(upset.domain, old.release + upset.upgrade, clock)
            model.require(self.loop.time() < began + 9, "a successor starts", upset)
        if upset.clock is not None:
            self.world.clock_steps.append(self.loop.time())
        if upset.kind == "freeze":
            await asyncio.sleep(upset.seconds)
            old.connection.thawed.set()
            await asyncio.sleep(10 * PACE)
            self.zombies.remove(old)
            await old.leave()

    async def passivate(self, at, address):
        await self.until(at)
        if "/account/" in address:
            with contextlib.suppress(UnknotError):
                await stop(self.serving[address.partition("/")[0]].ref(address))

    # The end.

    async def drain(self, seconds):
        """Wait until no call is open and none is scheduled. False if that takes too long."""
        pause, end = PACE, self.loop.time() + seconds
        schedulers = [each.federation.__unknot__.scheduler for each in self.serving.values()]
        while not all(each.is_idle() for each in schedulers) or await self.calls("pending"):
            if self.loop.time() > end:
                return False
            await asyncio.sleep(pause)
            pause *= 1.5
        return True

    async def calls(self, table):
        return [call async for page in self.store.scan([table]) for call in page]
