"""The documented configuration in which each organisation has a NATS account of its own."""

import asyncio
from pathlib import Path

import pytest

from tests.nats_server import NatsServer
from tests.transport.app import App, eventually
from unknot import Federation
from unknot.actors.api.support import app_mode
from unknot.transport.nats import NatsTransport

CONFIG = (Path(__file__).parents[2] / "examples/nats-accounts.conf").read_text()


@pytest.fixture
def federation_of(monkeypatch, tmp_path):
    for name in ("SHOP", "BANK"):
        monkeypatch.setenv(f"{name}_PASSWORD", f"{name.lower()}pass")
    with NatsServer(CONFIG) as server:
        yield lambda user, **settings: Federation(
            store=tmp_path / f"{user}.db",
            transport=NatsTransport(
                server.url.replace("://", f"://{user}:{user}pass@"), **settings
            ),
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
