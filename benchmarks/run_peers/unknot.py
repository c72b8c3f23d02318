"""unknot with its default settings: one hosted, durable actor for each run."""

from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import perf_counter

from benchmarks.run_peers import PAGE
from unknot import DurableActor, Federation, reader, receive, resumable, start, step

NAME = "unknot"
counts = Counter()


async def fetch(number: int) -> str:
    counts["fetched"] += 1
    return PAGE


@dataclass
class Total:
    length: int = 0


class Agent(DurableActor[Total]):
    reached_its_wait = 0.0

    @resumable
    async def work(self, steps: int, waits: bool) -> int:
        for number in range(steps):
            self.state.length += len(await step("fetch", fetch, number))
        if waits:
            Agent.reached_its_wait = perf_counter()
            self.state.length += await receive("go", int)
        return self.state.length

    @reader
    async def wake(self) -> None:
        """Any call activates the actor, which resumes its run."""


@asynccontextmanager
async def agents(store):
    async with Federation(store=store) as federation:
        home = await federation.domain("home")
        await home.host(Agent, "agent")
        yield lambda key: home.ref(Agent, f"home/agent/{key}")


@asynccontextmanager
async def runs(store):
    async def run(key, steps):
        return await (await start(agent(key).work, id=key)(steps, False)).result()

    async with agents(store) as agent:
        yield run
