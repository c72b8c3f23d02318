"""Random delegations, cancels, keys, counters and knots: all end, and the ledger empties."""

import asyncio
import random
from collections import Counter

import pytest

from tests.actors.admission.bench import Worker, outcome
from unknot import SLA, Admission, ArrivalBound, UnknotError, call_options, contract, delegate
from unknot.testing import Faults, simulate

ADDRESSES = ["alpha/one", "alpha/two", "beta/three"]


def scenario_for(seed, fates):
    draw, running, ran = random.Random(seed), Counter(), Counter()
    slots = {address: draw.randint(1, 3) for address in ADDRESSES}

    class Busy(Worker):
        async def step(self, depth: int, key: str | None) -> None:
            ran[self.address, key] += 1
            running[self.address] += 1
            try:
                assert running[self.address] <= slots[self.address]
                await asyncio.sleep(draw.expovariate(2.0))
                if depth and draw.random() < 0.3:
                    await propose(self.ref(Busy, draw.choice(ADDRESSES)), depth - 1, self.domain)
            finally:
                running[self.address] -= 1

    async def propose(ref, depth, domain):
        key = f"{domain.name}-{draw.randrange(10)}" if draw.random() < 0.3 else None
        sla = SLA(draw.choice([0.3, 2.0, 5.0, 50.0]))
        run = delegate(ref.step, sla, key=key, accept=lambda _: draw.random() < 0.5)
        with call_options(timeout=draw.choice([None, None, 1.0])):
            match draw.randrange(8):
                case 0:
                    await ref.step(depth, None)
                case 1:
                    async with contract(ref.step, sla, ArrivalBound(0.2, 1)) as contracted:
                        await contracted(depth, None)
                case _:
                    await run(depth, key)

    async def scenario(federation):
        domains = {name: await federation.domain(name) for name in ("alpha", "beta", "gamma")}
        for address in ADDRESSES:
            home, name = address.split("/")
            admission = Admission(evictable=["step"])
            await domains[home].spawn(
                lambda: Busy([]), name, concurrency=slots[address], mailbox=6, admission=admission
            )
        tasks = []
        for _ in range(200):
            domain = draw.choice(list(domains.values()))
            ref = domain.ref(Busy, draw.choice(ADDRESSES))
            tasks.append(asyncio.create_task(outcome(propose(ref, 2, domain))))
            await asyncio.sleep(draw.choice([0, 0, 0.1, 0.4]))
            if draw.random() < 0.2:
                draw.choice(tasks[-5:]).cancel()
            if draw.random() < 0.005:
                await federation.drain()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(result, UnknotError | asyncio.CancelledError | None)
            fates[type(result).__name__] += 1
        await asyncio.sleep(60)  # keyed runs outlive their callers
        assert all(count == 1 for (_, key), count in ran.items() if key)
        return federation.snapshot()

    return scenario


@pytest.mark.parametrize("faults", [Faults(), Faults(delay=(0.001, 0.02), loss=0.05)])
def test_every_delegation_ends_and_the_ledger_is_empty_at_rest(faults):
    fates = Counter()
    for seed in range(6):
        at_rest = simulate(scenario_for(seed, fates), seed=seed, faults=faults)
        assert (at_rest.waits, at_rest.recoveries) == ([], []), seed
        for executor in at_rest.executors:
            capacity = executor.capacity
            assert (capacity.committed, capacity.contracted) == (0, 0), seed
            assert capacity.free_slots == executor.envelope.slots, seed
    assert set(fates) >= {
        "NoneType",
        "CancelledError",
        "DeadlineExceeded",
        "DeadlockError",
        "Evicted",
        "SLALoadAssumptionUncertifiable",
    }
