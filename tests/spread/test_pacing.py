"""A node that gives many keys away stops them a few at a time, since the others share its loop."""

import asyncio
from collections import Counter

import pytest

from tests.spread.cluster import simulated_cluster
from unknot import Actor

pytestmark = pytest.mark.virtual


async def test_a_join_stops_only_a_few_keys_at_any_moment():
    stops = Counter()

    class Session(Actor):
        async def open(self) -> None: ...

        async def on_stop(self) -> None:
            stops[asyncio.get_running_loop().time()] += 1

    async def setup(shop):
        await shop.host(Session, "session")

    async with simulated_cluster() as cluster:
        await cluster.start("a", setup)
        sessions = [cluster.web.ref(Session, f"shop/session/{key}") for key in range(600)]
        await asyncio.gather(*(each.open() for each in sessions))
        await cluster.start("b", setup)
        await asyncio.sleep(1)
        assert 250 < stops.total() < 350
        assert max(stops.values()) <= 32
