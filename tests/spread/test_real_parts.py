"""A spread domain on NATS and on each real store."""

import asyncio

import pytest

from tests.nats_server import NatsServer
from tests.spread.cluster import open_cluster
from tests.spread.test_spreading import traffic
from unknot import Federation, start
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.one_loop


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "shop.db"
    server = request.getfixturevalue("postgres_server")
    return server.url(server.empty_database())


async def test_keys_runs_and_scheduled_calls_follow_a_deploy_and_a_kill(store):
    with NatsServer() as server:

        def federation(**settings):
            return Federation(transport=NatsTransport(server.url, dead_after=1), **settings)

        async with open_cluster(lambda: federation(store=store), federation) as cluster:
            await cluster.start("a")
            run = await start(cluster.account("ann").errand)("ledger")
            for key in range(20, 30):
                await cluster.account(key).later("late", key, after=1.5)
            async with traffic(cluster, keys=6):
                await cluster.start("b")
                await cluster.start("c")
                await cluster.stop("a")
            assert set(await cluster.owners(50)) == {"b", "c"}
            await cluster.kill("b")
            await asyncio.sleep(1)  # a call that is on its way as the node dies may fail
            await run.signal("line", 2)
            assert await run.result() == 2
            async with asyncio.timeout(10):
                while len(late := await cluster.account("late").lines()) < 10:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            assert sorted(late) == list(range(20, 30))
            assert await cluster.account("ledger").lines() == [1, 2]
