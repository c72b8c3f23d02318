"""Two agents in two domains wait for each other. One call gives way, and both finish."""

import asyncio

import unknot
from unknot import Actor, DeadlockError, Federation


class Agent(Actor):
    async def work(self, peer: str) -> str:
        await asyncio.sleep(0.01)  # think; an actor takes one call at a time
        try:
            return await self.ref(Agent, peer).advise()
        except DeadlockError as error:
            return f"gave way in {' -> '.join(error.cycle)}"

    async def advise(self) -> str:
        return f"advice from {self.address}"


async def main() -> None:
    async with Federation() as federation:
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        planner = await alpha.spawn(Agent, "planner")
        writer = await beta.spawn(Agent, "writer")
        print(await asyncio.gather(planner.work("beta/writer"), writer.work("alpha/planner")))


unknot.run(main)
