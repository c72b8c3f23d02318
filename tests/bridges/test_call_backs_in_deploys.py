"""Call-backs from another process, while the domain that waits opens, hands over or is lost."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest

from tests.bridges.test_call_backs import Buyer, outcome, outside
from tests.deploys.test_standby import Clerk, now, open_site
from unknot import DeadlockError, DomainUnreachable
from unknot.bridges import calling_out

pytestmark = pytest.mark.virtual


@asynccontextmanager
async def open_shop(job, **spawning):
    """The old process runs a turn of `job`, which is one second old. A new one stands by."""
    buyer = Buyer()

    async def spawn(domain):
        await domain.spawn(lambda: buyer, "buyer", **spawning)

    async with open_site() as site:
        await site.start("old", before_spawning=spawn)
        await site.start("new", before_spawning=spawn)
        site.buyer, site.helper = site.client.ref(Buyer, "shop/buyer"), Buyer()
        site.helper_ref = await site.client.spawn(lambda: site.helper, "helper")
        buyer.job = partial(job, site)
        site.turn = asyncio.ensure_future(outcome(site.buyer.work()))
        await asyncio.sleep(1)
        yield site


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("way", ["direct", "through the helper", "behind another chain"])
async def test_a_domain_that_hands_over_takes_its_call_backs(way, reentrant):
    async def job(site):
        async with calling_out("supplier") as headers:
            await asyncio.sleep(3)
            call = {"direct": site.buyer.describe, "through the helper": site.helper_ref.work}
            return (await outside(headers, call.get(way, site.helper_ref.describe)))["hops"]

    async with open_shop(job, reentrant=reentrant) as site:
        began, leaving = now(), asyncio.ensure_future(site.stop("old"))
        site.helper.job = site.buyer.describe
        if way == "behind another chain":
            await asyncio.sleep(1)
            site.helper.job = partial(site.client.ref(Clerk, "shop/clerk").work, "other")
            assert await site.helper_ref.work() == "old"
            assert await site.turn == 3
        elif reentrant:
            assert await site.turn == (3 if way == "direct" else 4)
        else:
            assert type(await site.turn) is DeadlockError
        await leaving
        assert now() - began < 10


async def test_a_call_back_is_cancelled_when_a_standby_replaces_the_domain_that_waits():
    async def job(site):
        async with calling_out("supplier") as headers:
            site.back = outside(headers, site.helper_ref.hold)
            await asyncio.sleep(200)

    async with open_shop(job) as site:
        site.freeze("old")
        assert type(await outcome(site.back)) is DomainUnreachable
        await asyncio.sleep(1)
        assert site.helper.log == ["held", "cancelled"]


async def test_a_call_back_that_setup_waits_for_gives_way():
    errors = []

    class Starter(Buyer):
        async def on_start(self):
            async with calling_out("supplier") as headers:
                call = partial(site.client.ref(Clerk, "shop/clerk").work, "early")
                errors.append(type(await outcome(outside(headers, call))))

    async with open_site() as site:
        await site.start("old", before_spawning=lambda domain: domain.spawn(Starter, "starter"))
        await asyncio.sleep(10)
        assert (errors, site.serving) == ([DeadlockError], ["old"])
