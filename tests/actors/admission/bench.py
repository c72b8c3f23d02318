"""An executor whose tasks take as long as they are told to, and proposers for it."""

import asyncio
from contextlib import asynccontextmanager

from tests.world import passes
from unknot import SLA, Actor, Admission, UnknotError, delegate, residual_capacity


class Worker(Actor):
    def __init__(self, log):
        self.log = log

    async def run(self, seconds: float, name: str = "") -> str:
        self.log.append(name)
        await asyncio.sleep(seconds)
        return name

    async def spare(self, seconds: float, name: str = "") -> str:
        return await self.run(seconds, name)

    async def fail(self, seconds: float) -> None:
        await self.run(seconds, "fail")
        raise ValueError("boom")

    async def relay(self, address: str, deadline: float, pause: float = 0.1) -> str:
        await asyncio.sleep(pause)
        return await delegate(self.ref(Worker, address).run, SLA(deadline))(0.1, "child")


class Bench:
    def __init__(self, world):
        self.world, self.log = world, []

    async def spawn(
        self, name="worker", *, slots=2, learn=1.0, learn_spare=None, cls=Worker, **settings
    ):
        """It has seen 20 runs of each method that took `learn` seconds, so it is not cold."""
        settings.setdefault("admission", Admission(evictable=["spare"]))
        await self.world.spawn(lambda: cls(self.log), name, concurrency=slots, **settings)
        ref = self.world.ref(cls, name)
        for method, seconds in [(ref.run, learn), (ref.spare, learn_spare or learn)]:
            for _ in range(20 if seconds else 0):
                await method(seconds)
        self.log.clear()
        return ref

    async def proposer(self, name):
        """A ref to the worker that calls as another domain."""
        return (await self.world.federation.domain(name)).ref(Worker, self.world.address("worker"))


@asynccontextmanager
async def open_bench(open_world, **settings):
    """On leaving, it checks that every ledger is empty."""
    async with open_world(**settings) as world:
        yield Bench(world)
        await passes()
        for executor in world.federation.snapshot().executors:
            capacity = executor.capacity
            left = (capacity.committed, capacity.contracted, capacity.running, capacity.queued)
            assert left == (0, 0, 0, 0)
            assert capacity.free_slots == executor.envelope.slots


async def outcome(call):
    try:
        return await call
    except UnknotError as error:
        return error


async def start(call):
    """Runs the call in a task until it waits. The task's result is its reply or its error."""
    task = asyncio.create_task(outcome(call))
    await passes()
    return task


async def fill(ref, sla, seconds=1.0, limit=2000):
    """Delegate until one is refused. Returns the accepted tasks, and the refusal."""
    tasks = []
    for _ in range(limit):
        task = await start(delegate(ref.run, sla)(seconds))
        if task.done():
            return tasks, task.result()
        tasks.append(task)
    raise AssertionError("nothing was refused")


async def account(ref):
    return (await residual_capacity(ref)).account


def now():
    return asyncio.get_running_loop().time()
