"""What a lab hosts.

The steps write to a file in the trial's folder, as a witness that owes nothing to the store.
"""

import asyncio
import random
from dataclasses import dataclass, field

from unknot import DurableActor, Log, current_call, emit, receive, resumable, sleep, start, step

WITNESS = "steps.log"
BRANCHES, DEPTH, WORDS = "abc", 2, 3


def testify(*words):
    """One write to a file that is opened for appending, which a kill cannot tear or lose."""
    with open(WITNESS, "ab", buffering=0) as witness:
        witness.write(f"{' '.join(words)}\n".encode())


async def think(what: str) -> str:
    testify("began", what, current_call().key)
    for word in range(WORDS):
        await emit(f"{what} word {word}")
        await asyncio.sleep(random.uniform(0, 0.1))  # so branches end in any order
    return what.upper()


async def thought(name, what):
    result = await step(name, think, what)
    testify("returned", what, result)
    return result


@dataclass
class Done:
    jobs: Log[str] = field(default_factory=Log)


class Tally(DurableActor[Done]):
    """It checks for no repeat, so what is committed twice stands twice in its log."""

    async def add(self, job: str) -> int:
        self.state.jobs.append(job)
        return len(self.state.jobs)

    async def jobs(self) -> list[str]:
        return await self.state.jobs.read()


class Agent(Tally):
    @resumable
    async def research(self, job: str, other: str, nap: float) -> list[str]:
        """`other` is the domain of its children, and of the tally that it adds to."""

        async def branch(name):
            return [await thought(f"{name}{n}", f"{job}/{name}{n}") for n in range(DEPTH)][-1]

        async def join() -> str:
            child = self.ref(Agent, f"{other}/agent/{job}-started")
            return await (await start(child.assist)(f"{job}/started")).result()

        self.state.jobs.append(job)
        await emit(f"{job} begins")
        found = await asyncio.gather(*map(branch, BRANCHES))
        called = self.ref(Agent, f"{other}/agent/{job}-called")
        *helped, place = await asyncio.gather(
            step("call", called.assist, f"{job}/called"),
            step("start", join),
            step("tally", self.ref(Tally, f"{other}/tally/all").add, job),
        )
        await sleep(nap)
        await emit(f"{job} asks")
        answers = [await receive("answer", str), await receive("answer", str)]
        extra = await receive("answer", str, timeout=0.05)  # only one that was stored twice comes
        await emit(f"{job} ends")
        return [*found, *helped, *map(str, [*answers, extra, place])]

    @resumable
    async def assist(self, job: str) -> str:
        self.state.jobs.append(job)
        await sleep(0.05)
        return await thought("think", job)


KINDS = {"agent": Agent, "tally": Tally}
