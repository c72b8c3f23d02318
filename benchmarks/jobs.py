"""Jobs that contend for a few actors, and the ways in which a client can get them done.

A job is a tree of calls to seven different actors, and takes about 0.18 s alone. Each actor holds
its only slot while its subtree runs, so two jobs that overlap are likely to deadlock.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable

from msgspec import Struct

from unknot import Actor, DeadlineExceeded, DeadlockError, Federation, call_options, retrying

Job = Callable[[list], Awaitable[None]]
Client = Callable[[Job, list], Awaitable[None]]


class Load(Struct, frozen=True):
    jobs: int = 100
    actors: int = 10
    domains: int = 1
    spread: float = 0.0
    """The jobs arrive at random within this many seconds."""
    limit: float = 60.0


class Outcome(Struct, frozen=True):
    finished: int
    seconds: float
    events: Counter[str]

    @property
    def victims(self) -> int:
        return self.events["deadlock.broken"]


class Agent(Actor):
    async def do(self, plan: list) -> None:
        await asyncio.sleep(random.uniform(0.025, 0.075))
        await asyncio.gather(*(self.ref(Agent, to).do(rest) for to, rest in plan))


def one_at_a_time() -> Client:
    lock = asyncio.Lock()

    async def client(job: Job, plan: list) -> None:
        async with lock:
            await job(plan)

    return client


async def in_a_loop(job: Job, plan: list) -> None:
    while True:
        try:
            return await job(plan)
        except DeadlockError as error:
            if not error.retryable:
                raise


async def with_retrying(job: Job, plan: list) -> None:
    await retrying(job)(plan)


async def with_timeouts(job: Job, plan: list) -> None:
    """What an app without recovery does: a timeout, then exponential back-off with full jitter."""
    ceiling = 0.5
    while True:
        try:
            with call_options(timeout=0.5):
                return await job(plan)
        except DeadlineExceeded:
            await asyncio.sleep(random.uniform(0, ceiling))
            ceiling = min(2 * ceiling, 30.0)


async def contend(load: Load, client: Client, federation: Federation) -> Outcome:
    events: Counter[str] = Counter()
    federation.subscribe(lambda event: events.update([event.kind]))
    domains = [await federation.domain(f"d{number}") for number in range(load.domains)]
    agents = [await domains[i % load.domains].spawn(Agent, f"n{i}") for i in range(load.actors)]
    clock = asyncio.get_running_loop().time

    def tree(unused: list[Agent], depth: int) -> list:
        return [(unused.pop().address, tree(unused, depth - 1)) for _ in range(2 if depth else 0)]

    async def submit() -> None:
        root, *others = random.sample(agents, 7)
        plan = tree(others, 2)
        await asyncio.sleep(random.uniform(0, load.spread))
        await client(root.do, plan)

    began, tasks = clock(), [asyncio.create_task(submit()) for _ in range(load.jobs)]
    done, left = await asyncio.wait(tasks, timeout=load.limit)
    seconds = clock() - began
    for task in left:
        task.cancel()
    for task in done:
        task.result()
    return Outcome(len(done), seconds, events)
