"""A spread domain on NATS and on each real store."""

import asyncio
import sys
from datetime import date

import pytest

from tests.nats_server import NatsServer
from tests.postgres_server import need_pgbouncer
from tests.spread.cluster import Account, open_cluster
from tests.spread.test_spreading import traffic
from tests.storage import earlier_app
from tests.storage.test_upgrade import earlier
from tests.transport.nats.relay import Relay
from unknot import (
    ActorNotFound,
    AlreadyRan,
    DeadlockError,
    Federation,
    Recovery,
    StoreError,
    once,
    start,
)
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.one_loop


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "shop.db")
        return
    server = request.getfixturevalue("postgres_server")
    database = server.empty_database()
    if request.param == "postgres":
        yield server.url(database)
    else:
        need_pgbouncer()
        with server.pgbouncer() as port:
            yield f"{server.url(database, port)}?pgbouncer=true"


def on(server, dead_after=1, prefix="unknot", **settings):
    transport = NatsTransport(server.url, dead_after=dead_after, prefix=prefix)
    return Federation(transport=transport, **settings)


def cluster_on(server, store):
    return open_cluster(lambda: on(server, store=store), lambda: on(server))


@pytest.mark.parametrize("store", ["sqlite", "postgres", "pgbouncer"], indirect=True)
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


async def test_a_released_store_is_spread_and_goes_back_with_every_key_whole(store, nats_server):
    book, payment, keys = earlier_app.Account, earlier_app.PAYMENT, range(earlier_app.KEYS)

    async def host(domain):
        await domain.host(book, "account")

    async def check(shop, notes):
        books = (cluster.web.ref(book, f"shop/account/{key}").read() for key in keys)
        assert [each.notes for each in await asyncio.gather(*books)] == [
            [f"of {key}", *notes] for key in keys
        ]
        ann = shop.ref(book, "shop/account/ann")  # a key of `once` is its caller's own
        assert await once(ann.pay, key="order 1")(payment) == payment
        with pytest.raises(AlreadyRan):
            await once(ann.pay, key="order 1")(earlier_app.Payment(5, date.min))
        assert await ann.read() == earlier_app.Book([payment])

    with earlier(store) as process:
        assert process.wait() == 0
    async with cluster_on(nats_server, store) as cluster:
        await cluster.start("a", host)
        await cluster.start("b", host)
        await check(cluster.domains["a"], [])
        async with on(nats_server, store=store) as federation:
            bob = (await federation.domain("bank", setup=host)).ref(book, "bank/account/bob")
            async with asyncio.timeout(20):
                while len(notes := (await bob.read()).notes) < 2:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        assert notes == ["first", "second"]
        await asyncio.gather(
            *(cluster.web.ref(book, f"shop/account/{k}").note("new") for k in keys)
        )
        await cluster.stop("a")
        await cluster.stop("b")
        async with on(nats_server, store=store) as federation:
            await check(await federation.domain("shop", setup=host), ["new"])


async def test_a_copy_of_a_spread_store_opens_as_one_process_or_as_nodes(
    store, nats_server, tmp_path
):
    async def host(domain):
        await domain.host(Account, "account")

    copies = [tmp_path / "one.db", tmp_path / "spread.db"]
    async with cluster_on(nats_server, store) as cluster:
        await cluster.start("a")
        await cluster.start("b")
        await asyncio.gather(*(cluster.account(key).add(key) for key in range(20)))
        for copy in copies:
            command = "-m", "unknot", "store", store, "copy", copy
            assert (
                await (await asyncio.create_subprocess_exec(sys.executable, *command)).wait() == 0
            )
        with pytest.raises(StoreError, match="does not use this store"):
            async with on(nats_server, store=copies[1]) as federation:
                await federation.domain("shop", spread=True, setup=host)
    for copy, spread in zip(copies, (False, True), strict=True):
        async with on(nats_server, store=copy) as federation:
            shop = await federation.domain("shop", spread=spread, setup=host)
            lines = [await shop.ref(Account, f"shop/account/{key}").lines() for key in range(20)]
        assert lines == [[key] for key in range(20)]


async def host_accounts(shop):
    await shop.host(Account, "account")


@pytest.mark.parametrize("first_is_spread", [True, False])
async def test_a_node_with_another_store_is_refused(nats_server, tmp_path, first_is_spread):
    async with on(nats_server, store=tmp_path / "a.db") as ours:
        shop = await ours.domain("shop", spread=first_is_spread, setup=host_accounts)
        async with on(nats_server, store=tmp_path / "b.db") as theirs:
            with pytest.raises(StoreError, match=r"already running in process \d+.*store"):
                await theirs.domain("shop", spread=True, setup=host_accounts)
            with pytest.raises(ValueError, match="already running"):
                await theirs.domain("shop")
        await shop.ref(Account, "shop/account/ann").add(1)


@pytest.mark.parametrize("later_is_spread", [True, False])
async def test_where_two_stores_meet_after_an_outage_the_later_side_stops(
    nats_server, tmp_path, later_is_spread
):
    async def later_side():
        async with on(nats_server, store=tmp_path / "b.db") as theirs:
            await theirs.domain("shop", spread=later_is_spread, setup=host_accounts)
            relay.resume()
            await asyncio.sleep(20)

    async with (
        Relay(nats_server) as relay,
        open_cluster(lambda: on(relay, store=tmp_path / "a.db"), lambda: on(nats_server)) as ours,
    ):
        await ours.start("a")
        await ours.start("b")
        await asyncio.gather(*(ours.account(key).add(key) for key in range(10)))
        relay.stall()
        with pytest.raises(ValueError, match=r"does not use this store, so this one has stopped"):
            await asyncio.wait_for(later_side(), 25)
        assert [await ours.account(key).lines() for key in range(10)] == [[k] for k in range(10)]
        await ours.stop("a")
        await ours.stop("b")


async def test_work_for_a_kind_that_a_node_lacks_fails_by_name_or_waits(nats_server, tmp_path):
    async def lacking(shop):
        await shop.host(Account, "other")

    keys = range(8)
    async with cluster_on(nats_server, tmp_path / "shop.db") as cluster:
        await cluster.start("a")
        runs = [await start(cluster.account(f"run {key}").errand)(f"to {key}") for key in keys]
        for key in keys:
            await cluster.account(key).later(f"late {key}", key, after=0.6)
        await cluster.start("b", lacking)
        await asyncio.sleep(1.5)
        ends = await asyncio.gather(
            *(cluster.account(k).add(k) for k in keys), return_exceptions=True
        )
        assert {type(end) for end in ends} == {str, ActorNotFound}
        await cluster.stop("b")
        for key, run, end in zip(keys, runs, ends, strict=True):
            await run.signal("line", 2)
            assert await run.result() == 2
            assert await cluster.account(key).lines() == ([key] if end == "a" else [])
            async with asyncio.timeout(20):
                while not (late := await cluster.account(f"late {key}").lines()):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            assert late == [key]


async def test_nodes_whose_settings_differ_lose_no_call(nats_server, tmp_path):
    settings = iter([{}, {"dead_after": 20, "recovery": Recovery("coordinated"), "shutdown": 1}])

    def node():
        return on(nats_server, store=tmp_path / "shop.db", **next(settings))

    async with open_cluster(node, lambda: on(nats_server)) as cluster:
        await cluster.start("a")
        async with traffic(cluster, keys=6):
            await cluster.start("b")
            while len(set(owners := await cluster.owners(20))) < 2:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        one, other = (str(owners.index(each)) for each in "ab")
        knot = (
            cluster.account(one).pass_on([other], 0.2),
            cluster.account(other).pass_on([one], 0.2),
        )
        ends = await asyncio.wait_for(asyncio.gather(*knot, return_exceptions=True), 15)
        assert {type(end) for end in ends} == {str, DeadlockError}
        await cluster.stop("a")
        assert set(await cluster.owners(20)) == {"b"}


async def test_a_node_that_cannot_hear_the_others_takes_no_keys(nats_server, tmp_path):
    async with cluster_on(nats_server, tmp_path / "shop.db") as cluster:
        await cluster.start("a")
        async with on(nats_server, prefix="other", store=tmp_path / "shop.db") as federation:
            with pytest.raises(StoreError, match="same NATS servers and prefix"):
                await federation.domain("shop", spread=True, setup=host_accounts)
        assert set(await cluster.owners(20)) == {"a"}
