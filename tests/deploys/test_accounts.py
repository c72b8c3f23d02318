"""The documented configuration in which each organisation has a NATS account of its own."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import nats
import pytest

from tests.nats_server import NatsServer
from tests.transport.app import App, eventually
from tests.transport.secured import documented_server, url_of
from unknot import Actor, CallDenied, DeadlockError, Federation
from unknot.actors.api.support import app_mode
from unknot.transport.nats import NatsTransport

CONFIG = (Path(__file__).parents[2] / "examples/nats-accounts.conf").read_text()


class Hop(Actor):
    async def go(self, route: list[str], pause: float = 0) -> int:
        """Returns a number that stands for the node where the route ends."""
        await asyncio.sleep(pause)
        return await self.ref(Hop, route[0]).go(route[1:]) if route else id(self.domain)


async def host_hops(domain):
    await domain.host(Hop, "hop")


@asynccontextmanager
async def nodes(new_federation, name, **options):
    """Two nodes, with equal shares."""
    async with new_federation() as one, new_federation() as other:
        made = [await f.domain(name, spread=True, setup=host_hops, **options) for f in (one, other)]
        await eventually(lambda: all(len(n.__unknot__.placement.owned) == 128 for n in made))
        yield made


async def ends_of(caller, name, *route):
    calls = (caller.ref(Hop, f"{name}/hop/{key}").go(list(route)) for key in range(16))
    return set(await asyncio.gather(*calls))


@pytest.fixture
def server(monkeypatch):
    for name in ("SHOP", "BANK"):
        monkeypatch.setenv(f"{name}_PASSWORD", f"{name.lower()}pass")
    with NatsServer(CONFIG) as server:
        yield server


@pytest.fixture
def federation_of(server, tmp_path):
    return lambda user, **settings: Federation(
        store=tmp_path / f"{user}.db",
        transport=NatsTransport(url_of(server, user, f"{user}pass"), **settings),
    )


@pytest.mark.one_loop
async def test_knots_are_broken_and_calls_are_handed_over_between_accounts(federation_of):
    async def take_over():
        with app_mode(successor, "standby"):
            return await App.start(successor, "bank")

    async with federation_of("shop") as ours, federation_of("bank") as successor:
        shop, kinds = await App.start(ours, "shop"), []
        successor.subscribe(lambda event: kinds.append(event.kind))
        async with federation_of("bank") as theirs:
            await App.start(theirs, "bank")
            outcomes = await asyncio.gather(*await shop.tie_knot("shop", "bank"))
            assert sorted(outcomes) == ["answered", "gave way"]
            taking = asyncio.ensure_future(take_over())
            await eventually(lambda: "domain.standby" in kinds)
            call = asyncio.ensure_future(shop.worker("bank").run(1))
        assert (await call, (await taking).journal.runs) == (1, [1])


@pytest.mark.one_loop
async def test_a_spread_domain_and_another_organisation_call_each_other(federation_of):
    async with (
        nodes(lambda: federation_of("shop"), "shop", allow=["bank"]) as shop,
        federation_of("bank") as theirs,
    ):
        bank, client = await theirs.domain("bank", setup=host_hops), await theirs.client("bank")
        for caller in (bank, client):
            assert await ends_of(caller, "shop") == set(map(id, shop))
            assert await ends_of(caller, "shop", "bank/hop/1") == {id(bank)}
        ends = await asyncio.gather(
            client.ref(Hop, "shop/hop/1").go(["bank/hop/1"], 0.3),
            shop[0].ref(Hop, "bank/hop/1").go(["shop/hop/1"], 0.3),
            return_exceptions=True,
        )
        assert {type(end) for end in ends} == {int, DeadlockError}


@pytest.mark.one_loop
async def test_a_node_cannot_be_impersonated_from_outside_its_domain(tmp_path):
    def login(user):
        return Federation(transport=NatsTransport(url_of(server, user)), store=tmp_path / user)

    async def refused(error):
        refusals.append(str(error))

    refusals = []
    with documented_server() as server:
        async with (
            nodes(lambda: login("alpha"), "alpha", allow=["client"]) as alpha,
            login("client") as ours,
            login("beta") as theirs,
        ):
            client = await ours.client("client")
            assert await ends_of(client, "alpha") == set(map(id, alpha))
            one, other = (node.__unknot__.home.node.removeprefix("alpha") for node in alpha)

            # A node's tag is easy to copy, but it only makes a node of the copier's own domain.
            forger = await theirs.client("beta")
            wire = forger.__unknot__.peers.port.link.wire
            wire._tag, wire._signature = one, one.encode()
            wire._connections["control"].end()  # so that it subscribes under that tag
            await eventually(lambda: wire.outage is not None)
            await eventually(lambda: wire.outage is None)
            with pytest.raises(CallDenied, match="does not take calls from beta"):
                await forger.ref(Hop, "alpha/hop/1").go([])

            raw = await nats.connect(url_of(server, "beta"), error_cb=refused)
            await raw.publish(f"unknot.alpha.alpha.work{other}", one.encode())
            await raw.publish("unknot.client.alpha.control", one.encode())
            await raw.subscribe(f"unknot.alpha.*.work{one}")
            await eventually(lambda: len(refusals) == 3)
            await raw.close()
            assert all("permissions violation" in each for each in refusals)
            assert await ends_of(client, "alpha") == set(map(id, alpha))
