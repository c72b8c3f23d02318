"""An `RWLock` stays sound whenever its waiters and holders are cancelled."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from tests.world import passes
from unknot import RWLock

pytestmark = pytest.mark.virtual

STEPS = 14


async def contend(parties, cancellations):
    """Each party arrives, and holds the lock, for some passes of the loop."""
    lock, inside, overlaps = RWLock(), [], []

    async def party(writes, arrives, holds):
        await passes(arrives)
        async with lock.write() if writes else lock.read():
            if inside and (writes or any(inside)):
                overlaps.append((writes, list(inside)))
            inside.append(writes)
            try:
                await passes(holds)
            finally:
                inside.remove(writes)

    tasks = [asyncio.create_task(party(*each)) for each in parties]
    for step in range(STEPS):
        for index in cancellations.get(step, ()):
            tasks[index].cancel()
        await asyncio.sleep(0)
    async with asyncio.timeout(1):
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        await party(True, 0, 0)
        await party(False, 0, 0)
    assert [each for each in outcomes if isinstance(each, Exception)] == []
    assert overlaps == []


@pytest.mark.parametrize("seed", range(8))
async def test_any_party_may_be_cancelled_at_any_step(seed):
    rng = random.Random(seed)
    parties = [(False, 0, 9)] + [
        (rng.random() < 0.4, rng.randrange(4), rng.randrange(4)) for _ in range(4)
    ]
    for step in range(STEPS - 2):
        for first in range(len(parties)):
            for second in range(len(parties)):
                plan = {step: [first]}
                plan.setdefault(step + rng.randrange(3), []).append(second)
                await contend(parties, plan)


@pytest.mark.parametrize("side", ["read", "write"])
async def test_a_generator_that_is_dropped_while_it_holds_the_lock_gives_it_back(side):
    lock = RWLock()

    async def rows():
        async with getattr(lock, side)():
            yield "first"
            yield "second"

    async for _ in rows():
        break  # asyncio closes the generator, in a task of its own
    await passes()
    async with asyncio.timeout(1), lock.write():
        pass


async def test_a_block_that_ends_in_another_task_releases_only_its_own_hold():
    lock, stack = RWLock(), AsyncExitStack()
    await asyncio.create_task(stack.enter_async_context(lock.read()))
    async with lock.read():
        await stack.aclose()
        writing = asyncio.create_task(stack.enter_async_context(lock.write()))
        await passes()
        assert not writing.done()
    await writing
    await stack.aclose()
