"""A stuck turn's stack is bounded."""

import asyncio

from unknot import Actor, tell
from unknot.testing import simulate


class Diver(Actor):
    async def dive(self, depth: int) -> None:
        await (Diver.dive(self, depth - 1) if depth else asyncio.sleep(200))


def test_a_stack_that_is_cut_counts_the_frames_that_it_leaves_out():
    async def scenario(federation):
        domain = await federation.domain("sea")
        for depth in (0, 100):
            await tell((await domain.spawn(Diver, f"d{depth}")).dive, depth)
        await asyncio.sleep(150)
        stacks = {turn.address: turn.stack for turn in federation.snapshot().stuck}
        await asyncio.sleep(100)
        return stacks["sea/d0"], stacks["sea/d100"]

    shallow, deep = simulate(scenario)
    assert len(deep) == 41
    assert deep[20] == f"({len(shallow) + 100 - 40} more here)"
