"""A healthy pipeline that stays full stops probing, and still has its knots found."""

import asyncio

import pytest

from unknot import Actor, DeadlockError, Recovery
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


@pytest.mark.parametrize("flood", [0.003, 0.011, 0.05])
@pytest.mark.parametrize(("rest", "probe_afters"), [(0.0, 17), (0.05, 3)])
def test_a_flood_delays_a_knot_only_briefly_and_not_once_it_is_over(flood, rest, probe_afters):
    async def scenario(federation):
        home = await federation.domain("a")
        entry = await home.spawn(Stage, "entry", concurrency=10)
        await home.spawn(Stage, "x")
        await home.spawn(Stage, "y")
        clock = asyncio.get_running_loop().time
        ends = clock() + flood

        async def ask():
            while clock() < ends:
                await entry.relay(["a/x"], 0.00005)

        await asyncio.gather(*(ask() for _ in range(10)))
        await asyncio.sleep(rest)
        began = clock()
        with pytest.raises(DeadlockError):
            await entry.relay(["a/x", "a/y", "a/x"], 0)
        return clock() - began

    assert simulate(scenario) <= probe_afters * Recovery().probe_after
