"""Traffic to an executor that has hiccups, and what became of it."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass

from tests.actors.admission.bench import now, outcome
from unknot import SLA, Actor, Admission, ArrivalBound, UnknotError, contract, delegate, group
from unknot.testing import simulate


class Backend:
    """What an executor's tasks wait for. None that begins during a stall ends before it does."""

    stalled_until = 0.0

    async def work(self, seconds):
        await asyncio.sleep(max(0.0, self.stalled_until - now()) + seconds)


class Model(Actor):
    def __init__(self, backend):
        self.backend = backend

    async def run(self, seconds: float) -> None:
        await self.backend.work(seconds)

    async def words(self, seconds: float) -> AsyncIterator[int]:
        for word in range(2):
            await self.backend.work(seconds / 2)
            yield word

    async def relay(self, seconds: float, deadline: float) -> None:
        await delegate(self.ref(Model, "app/model0").run, SLA(deadline))(seconds)


@dataclass
class Hiccups:
    """The times are in seconds. `task` and `gap` are means."""

    length: float = 4.0
    task: float = 0.05
    deadline: float = 3.0
    gap: float = 2.0
    slots: int = 4
    warm: int = 60
    """How many tasks come before the first hiccup."""
    times: int = 1
    watch: float = 300.0
    """How long the traffic goes on after each hiccup."""
    way: str = "call"
    blocks_loop: bool = False
    varied: bool = False
    """Whether the running times are exponential, and not within half of their mean."""
    seed: int = 1

    def failures(self):
        """For each hiccup, when tasks were offered that then failed, in seconds after its end."""
        return simulate(self._scenario, seed=self.seed)

    async def _scenario(self, federation):
        backend, draw, tasks = Backend(), random.Random(self.seed), []

        async def offer(call, failures, since):
            share = draw.expovariate(1.0) if self.varied else draw.uniform(0.5, 1.5)
            offered = now()
            if isinstance(await outcome(call(share * self.task)), UnknotError):
                failures.append(offered - since)

        async def traffic(call, until, since):
            failures = []
            while now() < until:
                tasks.append(asyncio.create_task(offer(call, failures, since)))
                await asyncio.sleep(self.gap * draw.uniform(0.5, 1.5))
            return failures

        async with AsyncExitStack() as stack:
            call, found = await self._caller(federation, backend, stack), []
            await traffic(call, now() + self.warm * self.gap, 0.0)
            for _ in range(self.times):
                ends = now() + self.length
                if self.blocks_loop:
                    tasks += [
                        asyncio.create_task(offer(call, [], 0)) for _ in range(4 * self.slots)
                    ]
                    await asyncio.sleep(self.task / 4)
                    asyncio.get_running_loop()._jumper.now = ends  # as `time.sleep` would
                else:
                    backend.stalled_until = ends
                found.append(await traffic(call, ends + self.watch, ends))
            await asyncio.gather(*tasks)
        return found

    async def _caller(self, federation, backend, stack):
        app, sla = await federation.domain("app"), SLA(self.deadline)
        settings = {"concurrency": self.slots, "admission": Admission()}
        model, other = [
            await app.spawn(lambda: Model(backend), f"model{n}", **settings) for n in range(2)
        ]

        async def read(seconds):
            first_item = SLA(10 * self.deadline, first_item=self.deadline)
            return [word async for word in delegate(model.words, first_item)(seconds)]

        match self.way:
            case "call":
                return delegate(model.run, sla)
            case "p99":
                return delegate(model.run, SLA(100 * self.deadline, latency_p99=self.deadline))
            case "strict":
                return delegate(model.run, SLA(self.deadline, error_budget=0.001))
            case "sized":
                return lambda seconds: delegate(model.run, sla, size=1e4 * seconds)(seconds)
            case "stream":
                return read
            case "group":
                return delegate(group([model, other]).run, sla)
            case "nested":
                relay = delegate(other.relay, SLA(10 * self.deadline))
                return lambda seconds: relay(seconds, self.deadline)
        for _ in range(20):
            await model.run(self.task)
        bound = ArrivalBound(1 / self.gap, 2)
        signed = await stack.enter_async_context(contract(model.run, sla, bound))
        return {"contract": signed, "beside a contract": delegate(model.run, sla)}[self.way]
