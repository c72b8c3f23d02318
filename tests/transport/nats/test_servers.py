"""Servers that restart, die, freeze and drop connections."""

import asyncio
import itertools
import signal

import pytest

from tests.nats_server import NatsCluster, NatsServer
from tests.transport.app import eventually
from tests.transport.nats.relay import Relay
from unknot import DomainUnreachable


class Traffic:
    """Keeps calls in flight, and on leaving checks that each was answered and ran exactly once."""

    def __init__(self, app, peer):
        self._app, self._peer = app, peer
        self._numbers = itertools.count()
        self._answered = 0
        self._flowing = True

    async def __aenter__(self):
        self._callers = asyncio.gather(*(self._keep_calling() for _ in range(50)))
        await self.flows()
        return self

    async def __aexit__(self, kind, error, traceback):
        self._flowing = False
        await self._callers
        runs = (await self._app.steward(self._peer).report()).runs
        assert runs == list(range(self._answered))

    async def flows(self):
        enough = self._answered + 500
        await eventually(lambda: self._answered >= enough or self._callers.done())

    async def _keep_calling(self):
        while self._flowing:
            number = next(self._numbers)
            assert await self._app.worker(self._peer).run(number) == number
            self._answered += 1


@pytest.mark.one_loop
async def test_calls_ride_out_restarts_of_the_server(nats_server, children, running):
    await children.start(nats_server.url, "beta")
    async with running(nats_server.url, "alpha") as alpha, Traffic(alpha, "beta") as traffic:
        for _ in range(2):
            await asyncio.to_thread(nats_server.restart)
            await traffic.flows()


@pytest.mark.one_loop
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_calls_ride_out_the_loss_of_one_node_of_three(children, running, fate):
    with NatsCluster() as cluster:
        await children.start(cluster.urls[::-1], "beta")
        async with running(cluster.urls, "alpha") as alpha, Traffic(alpha, "beta") as traffic:
            cluster.nodes[0].signal(fate)
            await traffic.flows()


async def test_a_large_message_survives_the_loss_of_the_work_connection(nats_server, running):
    async with (
        Relay(nats_server) as relay,
        running(relay.url, "alpha") as alpha,
        running(nats_server.url, "beta"),
    ):
        load = bytes(range(256)) * 2**15
        await alpha.worker("beta").run(0)
        relay.work_flows.clear()
        call = asyncio.ensure_future(alpha.worker("beta").echo(load))
        await asyncio.sleep(0.01)
        relay.cut("work")
        relay.work_flows.set()
        arrived = await call == load
        assert arrived


@pytest.mark.one_loop
async def test_a_long_outage_fails_calls_with_its_cause_and_then_heals(
    nats_server, running, caplog
):
    url = nats_server.url
    async with (
        running(url, "alpha", dead_after=0.5) as alpha,
        running(url, "beta", dead_after=0.5) as beta,
    ):
        call = asyncio.ensure_future(alpha.worker("beta").hold(1))
        await alpha.until("beta", holding=1)
        nats_server.stop()
        with pytest.raises(DomainUnreachable, match=f"NATS at {url}: connection refused") as lost:
            await call
        with pytest.raises(DomainUnreachable) as unsent:
            await alpha.worker("beta").run(2)
        assert (lost.value.started, unsent.value.started) == (None, False)
        nats_server.start()
        await eventually(lambda: caplog.text.count("is back on NATS") == 2)
        await alpha.worker("beta").run(3)
        assert (beta.journal.runs, beta.journal.cancelled) == ([1, 3], 1)
        assert len(caplog.records) <= 8  # a line for each change, and not for each try


async def test_packets_follow_a_small_max_payload(running):
    with NatsServer("max_payload: 1024") as server:
        async with running(server.url, "alpha") as alpha, running(server.url, "beta"):
            load = bytes(range(256)) * 1000
            assert await alpha.worker("beta").echo(load) == load
            outcomes = await asyncio.gather(*await alpha.tie_knot("alpha", "beta"))
            assert sorted(outcomes) == ["answered", "gave way"]


async def test_packets_follow_the_max_payload_of_an_account(running):
    config = "accounts { A { users: [{user: u, password: pw}], limits { max_payload: 4096 } } }"
    with NatsServer(config) as server:
        url = server.url.replace("://", "://u:pw@")
        async with running(url, "alpha") as alpha, running(url, "beta"):
            assert await alpha.worker("beta").echo(bytes(200_000)) == bytes(200_000)
        assert "maximum payload" not in server.log.lower()


async def test_calls_ride_out_a_reload_that_lowers_max_payload(nats_server, running):
    async with running(nats_server.url, "alpha") as alpha, running(nats_server.url, "beta") as beta:
        worker, load = alpha.worker("beta"), bytes(range(256)) * 1000
        await worker.run(0)
        nats_server.reload("max_payload: 4096")
        assert await asyncio.gather(worker.echo(load), worker.run(1)) == [load, 1]
        assert beta.journal.runs == [0, 1]


async def test_a_server_that_shuts_down_is_not_said_to_miss_pings(nats_server, running, caplog):
    async with running(nats_server.url, "alpha"):
        nats_server.signal(signal.SIGTERM)
        await eventually(lambda: caplog.messages)
    assert caplog.messages[0].endswith("it closed the connection")


async def test_a_call_waits_for_a_domain_that_is_still_starting(nats_server, running):
    async with running(nats_server.url, "alpha") as alpha:
        call = asyncio.ensure_future(alpha.worker("beta").run(1))
        await asyncio.sleep(0.01)
        async with running(nats_server.url, "beta"):
            assert await call == 1


@pytest.mark.one_loop
async def test_leaving_does_not_wait_for_a_frozen_server(nats_server, running):
    tasks_before = asyncio.all_tasks()
    async with asyncio.timeout(20), running(nats_server.url, "alpha", dead_after=3600):
        nats_server.signal(signal.SIGSTOP)
    assert asyncio.all_tasks() <= tasks_before
