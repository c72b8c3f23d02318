"""Chains through foreign parties, over loopback HTTP."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.bridges import test_a2a_client, test_mcp, test_mcp_client
from tests.bridges.foreign import open_workshop
from tests.bridges.foreign_a2a import open_supplier
from tests.bridges.outside import serving, until
from tests.bridges.test_a2a import client_of, request_of, result_of, skill
from tests.bridges.test_call_backs import Buyer
from unknot import (
    Actor,
    DeadlineExceeded,
    DeadlockError,
    Federation,
    HopLimitExceeded,
    Recovery,
    call_options,
    current_call,
)
from unknot.bridges import a2a, called_back, calling_out, from_thread, mcp
from unknot.transport.nats import NatsTransport

pytestmark = pytest.mark.one_loop

both_protocols = pytest.mark.parametrize("protocol", ["a2a", "mcp"])


class Shopper(Actor):
    def __init__(self):
        self.relay = None
        self.turns = []

    async def ask(self, then: str) -> str:
        self.turns.append(current_call().hops)
        return await self.relay(then, {"then": then} if then == "ask" else {})

    async def where(self) -> str:
        return f"hop {current_call().hops}"

    async def hold(self) -> str:
        self.turns.append("held")
        try:
            await asyncio.Event().wait()
        finally:
            self.turns.append("cancelled")


@asynccontextmanager
async def relaying(protocol, ref, tokens):
    """A function that has a foreign party call a handler of `ref`, and gives its text."""
    settings = {"name": "supplier", "grace": 0.05}
    if protocol == "a2a":
        async with (
            serving(a2a.app(ref)) as url,
            open_supplier(tokens) as party,
            test_a2a_client.connect(party.url, **settings) as supplier,
        ):

            async def relay(name, arguments):
                call = {"skill": name, "arguments": arguments}
                return (await supplier.call(f"relay {url}", call)).text

            yield relay
    else:
        async with (
            serving(mcp.server(ref).streamable_http_app()) as url,
            open_workshop(tokens) as party,
            test_mcp_client.connect(party.url, **settings) as toolbox,
        ):

            async def relay(name, arguments):
                call = {"url": f"{url}/mcp", "tool": name, "arguments": arguments}
                return (await toolbox.call("relay", call)).text

            yield relay


@asynccontextmanager
async def open_shopper(protocol, tokens="pass", **spawning):
    async with Federation(shutdown=0) as federation:
        shopper, events = Shopper(), []
        federation.subscribe(events.append)
        shop = await federation.domain("shop", allow=[protocol])
        ref = await shop.spawn(lambda: shopper, "buyer", **spawning)
        async with relaying(protocol, ref, tokens) as shopper.relay:
            yield ref, shopper, events


@both_protocols
async def test_the_knot_is_broken(protocol):
    async with open_shopper(protocol) as (buyer, _, events):
        assert (await buyer.ask("where")).startswith("DeadlockError: shop/buyer is waiting for you")
    (broken,) = [event for event in events if event.kind == "deadlock.broken"]
    assert "(outside)/supplier" in str(broken)


@both_protocols
async def test_reentrancy_the_hop_limit_and_cancellation_apply(protocol):
    async with open_shopper(protocol, reentrant=True) as (buyer, shopper, _):
        assert await buyer.ask("where") == "hop 3"
        with call_options(max_hops=4):
            assert (await buyer.ask("ask")).startswith("HopLimitExceeded")
        assert shopper.turns == [1, 1, 3]
        call = asyncio.create_task(buyer.ask("hold"))
        await until(lambda: "held" in shopper.turns)
        call.cancel()
        await until(lambda: "cancelled" in shopper.turns)


@both_protocols
async def test_a_party_that_drops_the_token_is_ended_only_by_the_deadline(protocol):
    async with open_shopper(protocol, "drop", reentrant=True) as (buyer, _, events):
        with call_options(timeout=0.6), pytest.raises(DeadlineExceeded):
            await buyer.ask("where")
    assert "deadlock.broken" not in [event.kind for event in events]


@both_protocols
async def test_a_replayed_token_starts_a_new_chain(protocol):
    async with open_shopper(protocol, "replay", concurrency=2) as (buyer, _, _):
        assert [await buyer.ask("where") for _ in range(2)] == ["hop 3", "hop 1"]


async def test_the_token_is_found_in_a2a_metadata_and_in_an_mcp_header():
    async with Federation() as federation:
        shop, buyer = await federation.domain("shop"), Buyer()
        ref = await shop.spawn(lambda: buyer, "buyer", reentrant=True)

        async def job():
            hops = []
            async with calling_out("supplier") as headers:
                for place in ("request", "message"):
                    request = request_of(skill("describe"))
                    (request if place == "request" else request.message).metadata.update(headers)
                    (response,) = [each async for each in agent.send_message(request)]
                    hops.append(result_of(response.task)[0]["hops"])
                async with test_mcp.connect(url, **headers) as client:
                    hops.append((await client.call_tool("describe")).structured_content["hops"])
            return hops

        buyer.job = job
        async with client_of(ref) as agent, serving(mcp.server(ref).streamable_http_app()) as url:
            assert await ref.work() == [3, 3, 3]


async def test_a_sync_endpoint_joins_from_its_thread():
    def endpoint(headers):
        with called_back(headers):
            return from_thread(ref.describe)

    async def job():
        async with calling_out("supplier") as headers:
            return await asyncio.get_running_loop().run_in_executor(None, endpoint, headers)

    async with Federation() as federation:
        buyer = Buyer()
        buyer.job = job
        ref = await (await federation.domain("shop")).spawn(lambda: buyer, "buyer", reentrant=True)
        with call_options(timeout=60):
            assert (await ref.work())["hops"] == 3


async def test_two_apps_that_meet_only_over_a2a_each_keep_their_chain():
    async with Federation() as east, Federation() as west:
        actors = [Shopper(), Shopper()]
        one = await (await east.domain("east")).spawn(lambda: actors[0], "buyer", reentrant=True)
        other = await (await west.domain("west")).spawn(lambda: actors[1], "buyer")
        async with (
            serving(a2a.app(one)) as east_url,
            serving(a2a.app(other)) as west_url,
            test_a2a_client.connect(east_url, name="east", grace=0.05) as to_east,
            test_a2a_client.connect(west_url, name="west", grace=0.05) as to_west,
        ):
            actors[0].relay = lambda name, arguments: to_west.call(arguments, skill=name)
            actors[1].relay = lambda name, arguments: to_east.call(arguments, skill=name)
            with pytest.raises(DeadlockError) as caught:
                await one.ask("ask")
            assert caught.value.cycle == ("west/buyer", "(outside)/east")
            assert [each.turns for each in actors] == [[1, 3], [1]]
            with call_options(max_hops=2), pytest.raises(HopLimitExceeded):
                await one.ask("ask")
            assert [each.turns for each in actors] == [[1, 3, 1], [1, 1]]


async def test_a_call_back_may_land_on_another_node(nats_server):
    patient = Recovery(timeout=20)  # the machine may be busy
    async with (
        Federation(transport=NatsTransport(nats_server.url)) as here,
        Federation(transport=NatsTransport(nats_server.url), recovery=patient) as there,
    ):
        shopper = Shopper()
        buyer = await (await here.domain("shop")).spawn(lambda: shopper, "buyer")
        far = (await there.domain("edge")).ref(Shopper, "shop/buyer")
        async with relaying("a2a", far, "pass") as shopper.relay:
            assert (await buyer.ask("where")).startswith("DeadlockError")
