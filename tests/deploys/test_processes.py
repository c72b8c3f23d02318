"""A few faults of real processes. `make deploys` runs them all, many times over."""

import asyncio
import signal
import urllib.error
import urllib.request

import pytest

from tests.deploys import nodes, scenarios
from tests.support.fleet import Fleet, Session, Worker, traffic
from tests.tools.test_serve import refusal
from tests.transport.nats.relay import Relay
from unknot import DomainUnreachable

pytestmark = pytest.mark.one_loop


async def test_with_postgres_a_deploy_fails_no_call_and_a_kill_loses_no_money(
    tmp_path, nats_server, postgres_server
):
    async with scenarios.site(tmp_path, nats_server, postgres_server, shutdown=4) as site:
        await scenarios.deploy(site)
        await scenarios.kill(site)


async def test_a_node_joins_and_another_leaves_with_no_failed_call_and_probes_follow(
    tmp_path, nats_server, postgres_server
):
    async with (
        Relay(nats_server) as relay,
        nodes.site(tmp_path, nats_server, postgres_server, nodes=1) as site,
    ):
        async with site.under_traffic() as seen:
            options = {"nats": relay.url, "spread": True, "on_stop": 0.5}
            new = await site.fleet.start("shop", "--health", "0", **options)
            assert await probes(new) == [200, 200, 200, 404]
            await site.remove_node(site.nodes[0])
            site.nodes.append(new)
        assert seen.errors == []
        await site.fleet.client.ref(Session, "shop/session/ann").open()
        relay.cut()
        await new.until_said("keeps trying to reach NATS")
        assert await probes(new) == [200, 503, 503, 404]
        relay.is_up = True
        await new.until_said("is back on NATS")
        assert await probes(new) == [200, 200, 200, 404]
        new.signal(signal.SIGTERM)
        await new.until_said("shutting down")
        assert await probes(new) == [200, 503, 503, 404]
        assert await new.ended() == 0


async def test_a_frozen_owner_wakes_only_to_stop(tmp_path, nats_server, postgres_server):
    async with scenarios.site(tmp_path, nats_server, postgres_server, dead_after=3) as site:
        await scenarios.freeze(site)


async def test_the_first_call_to_a_peer_that_is_back_from_a_stall_works(tmp_path, nats_server):
    async with Fleet(tmp_path, nats_server.url, dead_after=2) as fleet:
        shop, worker = await fleet.start("shop"), fleet.client.ref(Worker, "shop/one")
        await worker.run(1, 0, [])
        shop.signal(signal.SIGSTOP)
        with pytest.raises(DomainUnreachable):
            await worker.run(2, 0, [])
        shop.signal(signal.SIGCONT)
        assert await worker.run(3, 0, []) == shop.pid


async def probes(process):
    url = process.said.partition("probes at ")[2].split()[0]

    def status(path):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url + path) as r:
                return r.status
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    return [await asyncio.to_thread(status, path) for path in ("/live", "/ready", "/serving", "/")]


async def test_an_app_of_two_domains_moves_whole_and_its_probes_follow(tmp_path, nats_server):
    async with Fleet(tmp_path, nats_server.url) as fleet:
        old = await fleet.start("shop bank", "--health", "0")
        await old.until_said("unknot: ready")
        new = await fleet.start("shop bank", "--health", "0", setup=0.1)
        assert (await probes(old), await probes(new)) == (
            [200, 200, 200, 404],
            [200, 200, 503, 404],
        )
        bank = fleet.client.ref(Worker, "bank/one")
        async with traffic(lambda number: bank.run(number, 0.01, ["shop/one"])) as flow:
            old.signal(signal.SIGTERM)
            assert await old.ended() == 0
            await new.until_said("unknot: ready, hosting shop, bank")
            await flow.flows()
        assert (flow.failed, fleet.ran_twice(), await probes(new)) == ({}, [], [200, 200, 200, 404])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--health", "eighty"], "--health takes PORT or HOST:PORT"),
        (["--standby"], "--standby needs a store"),
        (["--dead-after", "2"], "need --nats"),
        (["--store", "postgresql://shop:hunter2/shop"], "percent-encode"),
    ],
)
def test_a_bad_option_of_serve_gets_one_line(options, cause, monkeypatch):
    monkeypatch.delenv("UNKNOT_NATS", raising=False)
    assert cause in refusal("two", *options)


def test_serve_says_in_one_line_that_the_database_refused_it(postgres_server):
    assert "does not exist" in refusal("two", "--store", postgres_server.url("none"))
