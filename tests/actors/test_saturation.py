"""A healthy pipeline that stays full stops probing, and still has its knots found."""

import asyncio

import pytest

from unknot import Actor, DeadlockError
from unknot.testing import simulate


class Stage(Actor):
    async def relay(self, route: list[str], seconds: float) -> None:
        if route:
            await self.ref(Stage, route[0]).relay(route[1:], seconds)
        else:
            await asyncio.sleep(seconds)


@pytest.mark.parametrize("seconds", [0.01, 0.05])
def test_a_saturated_pipeline_stops_probing_and_a_knot_in_it_is_still_broken(seconds):
    async def scenario(federation):
        entry = await (await federation.domain("a")).spawn(Stage, "x", concurrency=20)
        for name in "bc":
            await (await federation.domain(name)).spawn(Stage, "x")
        loop = asyncio.get_running_loop()

        async def ask():
            while True:
                await entry.relay(["b/x", "c/x"], seconds)

        askers = [asyncio.create_task(ask()) for _ in range(10)]
        await asyncio.sleep(100 * seconds)
        warm = federation.snapshot().counters.control_messages
        await asyncio.sleep(200 * seconds)
        assert federation.snapshot().counters.control_messages == warm > 0

        began = loop.time()
        with pytest.raises(DeadlockError):
            await entry.relay(["b/x", "c/x", "b/x"], seconds)
        for asker in askers:
            asker.cancel()
        return loop.time() - began

    queueing = 10 * seconds
    assert simulate(scenario) < queueing + 5 * seconds
