"""A busy executor refuses a task, and the proposer takes each kind of counter; then a contract.

It runs in virtual time. In an app, use `async with Federation()` in place of `simulate`.
"""

import asyncio

from unknot import (
    SLA,
    Actor,
    Admission,
    ArrivalBound,
    Evictable,
    Evicted,
    ReducedConcurrency,
    RelaxedDeadline,
    SLALoadAssumptionUncertifiable,
    contract,
    delegate,
)
from unknot.testing import simulate


class Summariser(Actor):
    async def run(self, text: str) -> str:
        await asyncio.sleep(1.0)
        return text.upper()


def taking(kind):
    return lambda counter: isinstance(counter, kind)


async def refusal(summariser):
    run = delegate(summariser.run, SLA(deadline=5.0))
    results = await asyncio.gather(*(run("a") for _ in range(12)), return_exceptions=True)
    refused = [each for each in results if isinstance(each, SLALoadAssumptionUncertifiable)]
    print(f"no counter: {len(refused)} of 12 refused, with this error:\n  {refused[0]}")


async def relaxed_deadline(summariser):
    def accept(counter):
        if isinstance(counter, RelaxedDeadline):
            print(f"relaxed deadline: agreed to {counter.deadline:.1f} s in place of 10 s")
        return isinstance(counter, RelaxedDeadline)

    run = delegate(summariser.run, SLA(deadline=10.0), accept=accept)
    await asyncio.gather(*(run("a") for _ in range(14)), return_exceptions=True)


async def reduced_concurrency(summariser):
    run = delegate(summariser.run, SLA(deadline=5.0), accept=taking(ReducedConcurrency))
    results = await asyncio.gather(*(run("a") for _ in range(40)))
    print(f"reduced concurrency: all {len(results)} done, a few at a time")


async def evictable(summariser):
    # Too tight a deadline to promise, so these run in the idle slots until they are needed.
    run = delegate(summariser.run, SLA(deadline=0.9), accept=taking(Evictable))
    spare = asyncio.gather(run("a"), run("b"), return_exceptions=True)
    await asyncio.sleep(0.5)
    await delegate(summariser.run, SLA(deadline=1.5))("urgent")
    evicted = sum(isinstance(each, Evicted) for each in await spare)
    print(f"evictable: {evicted} of 2 evicted to make room for a certified task")


async def under_contract(summariser):
    async with contract(summariser.run, SLA(5.0), ArrivalBound(rate=0.5, burst=4)) as run:
        results = await asyncio.gather(*(run("a") for _ in range(4)))
    print(f"contract: a burst of {len(results)}, with its capacity set aside beforehand")


async def main(federation):
    alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
    admission = Admission(evictable=["run"])
    await beta.spawn(Summariser, "summariser", concurrency=2, admission=admission)
    summariser = alpha.ref(Summariser, "beta/summariser")
    for _ in range(20):  # an executor promises nothing until it has seen how long a task takes
        await summariser.run("warm-up")
    for part in (refusal, relaxed_deadline, reduced_concurrency, evictable, under_contract):
        await part(summariser)


simulate(main)
