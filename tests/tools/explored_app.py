"""A user's app, with faults to find. Run as a script, it prints the events of one seed."""

import asyncio
import random
import sys

from unknot import Actor, DeadlockError, Federation, Recovery, tell
from unknot.testing import Crash, Faults, simulate


class Agent(Actor):
    async def work(self, peer: str) -> str:
        await asyncio.sleep(0.01)
        return await self.ref(Agent, peer).advise()

    async def advise(self) -> str:
        return self.address

    async def stick(self) -> None:
        await asyncio.Event().wait()

    async def fail(self) -> None:
        raise LookupError("no such order")


async def agents(federation, *domains):
    return [await (await federation.domain(name)).spawn(Agent, "agent") for name in domains]


async def sound(federation):
    print("the app's own output")
    one, _ = await agents(federation, "alpha", "beta")
    await one.work("beta/agent")


async def racy(federation):
    one, two = await agents(federation, "alpha", "beta")

    async def later():
        await asyncio.sleep(random.uniform(0, 0.05))
        await two.work("alpha/agent")

    await asyncio.gather(one.work("beta/agent"), later())


async def forgiving(federation):
    try:
        await racy(federation)
    except DeadlockError:
        await asyncio.sleep(1)


async def impatient(federation):
    """Whether it fails, and in what words, depends on every fault option."""
    one, _ = await agents(federation, "alpha", "beta")
    await one.work("beta/agent")
    took = asyncio.get_running_loop().time()
    if took > 0.15:
        raise TimeoutError(f"it took {took} s")


async def hangs(federation):
    [one] = await agents(federation, "alpha")
    await one.stick()


async def loses(federation):
    one, two = await agents(federation, "alpha", "beta")
    await tell(one.fail)
    await two.stick()


async def two_faults(federation):
    await agents(federation, "alpha")
    if random.random() < 0.5:
        raise AssertionError
    raise AssertionError


async def shouts(federation):
    raise ValueError("[/bold] \x1b[2J")


async def ignores_its_federation(federation):
    async with Federation() as own:
        await racy(own)


async def takes_nothing():
    pass


def plain(federation):
    pass


async def busy(federation):
    federation.subscribe(print)
    names = ["alpha", "beta", "gamma", "delta"]

    async def job(agent, peer):
        await asyncio.sleep(random.uniform(0, 0.3))
        print(await asyncio.gather(agent.work(f"{peer}/agent"), return_exceptions=True))

    async with asyncio.TaskGroup() as group:
        for agent in await agents(federation, *names):
            for _ in range(6):
                group.create_task(job(agent, random.choice(names)))


if __name__ == "__main__":
    faults = Faults((0.001, 0.02), loss=0.1, duplicate=0.1, crashes=[Crash("delta", 0.2, 0.1)])
    for mode in ("ticketed", "coordinated"):
        simulate(busy, seed=int(sys.argv[1]), faults=faults, recovery=Recovery(mode))
