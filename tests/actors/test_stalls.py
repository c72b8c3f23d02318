"""A turn is stalled only if it is slow for its own method."""

import asyncio
import random

import pytest

from tests.world import passes
from unknot import Actor

pytestmark = pytest.mark.virtual


class Model(Actor):
    async def think(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def look_up(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def consult(self, other: str, times: int) -> None:
        for _ in range(times):
            await self.ref(Model, other).think(20)


async def stalls(world, *calls):
    world.events.clear()
    await asyncio.gather(*calls)
    await passes()
    return [(event.kind, event.method, round(event.seconds)) for event in world.events]


async def test_model_calls_that_always_take_long_raise_no_alarm_until_one_hangs(open_world):
    async with open_world() as world:
        await world.spawn(Model, "model")
        model, rng = world.ref(Model, "model"), random.Random(0)
        await model.think(30)
        assert await stalls(world, *(model.think(rng.uniform(30, 60)) for _ in range(30))) == []
        stalled, ended = await stalls(world, model.think(1000), model.think(0))
        assert stalled[:2] == ("turn.stalled", "think")
        assert 150 < stalled[2] <= 181
        assert ended == ("turn.stall_ended", "think", 1000)


async def test_a_quick_method_is_judged_by_its_own_past_and_not_by_its_last_stall(open_world):
    async with open_world() as world:
        await world.spawn(Model, "model")
        model = world.ref(Model, "model")
        await model.think(60)
        await asyncio.gather(*(model.look_up(0.01) for _ in range(20)))
        for _ in range(2):
            assert await stalls(world, model.look_up(50), model.think(0)) == [
                ("turn.stalled", "look_up", 30),
                ("turn.stall_ended", "look_up", 50),
            ]


async def test_a_long_turn_made_of_short_calls_is_not_stalled(open_world):
    async with open_world() as world:
        for name in ("agent", "model"):
            await world.spawn(Model, name)
        agent = world.ref(Model, "agent")
        assert await stalls(world, agent.consult(world.address("model"), 6), agent.think(0)) == []
