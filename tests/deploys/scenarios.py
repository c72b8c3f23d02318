"""Faults of real processes, a real NATS server and a real database, under traffic with knots.

Each scenario starts with an owner of the domain `shop`, gives it a standby, and ends with that
standby as the owner. So they can follow one another in any order.
"""

import asyncio
import itertools
import re
import signal
from contextlib import AsyncExitStack, asynccontextmanager
from time import monotonic

from tests.support.fleet import Account, Fleet, Worker, traffic, until
from tests.transport.nats.relay import Relay
from unknot import DeadlockError, DomainUnreachable, once

ROUTES = [
    ["shop/one"],
    ["shop/one", "bank/one"],
    ["bank/one", "shop/one"],  # with the one above, a knot
    ["shop/two", "bank/two", "shop/one"],
]


async def start_behind_relays(fleet, stack, nats_server, postgres_server, spread=False):
    """A process of `shop`. It reaches each server through a relay of its own, which can be cut."""
    to_nats = await stack.enter_async_context(Relay(nats_server))
    to_store, store = None, ""
    if postgres_server is not None:
        to_store = await stack.enter_async_context(Relay(postgres_server))
        store = postgres_server.url(port=to_store.port)
    process = await fleet.start("shop", nats=to_nats.url, store=store, setup=0.05, spread=spread)
    process.to_nats, process.to_store = to_nats, to_store
    return process


class Site:
    def __init__(self, fleet, nats_server, postgres_server, store, stack):
        self.fleet, self.store = fleet, store
        self.nats_server, self.postgres_server = nats_server, postgres_server
        self.payments = 0
        self.timings = []
        """Each failover's seconds, from the fault until the standby served."""
        self._stack = stack

    async def add_process(self):
        servers = self.nats_server, self.postgres_server
        return await start_behind_relays(self.fleet, self._stack, *servers)

    @asynccontextmanager
    async def under_traffic(self):
        """Gives the list that will hold the errors of plain calls, less the victims of knots."""
        client, routes, errors = self.fleet.client, itertools.cycle(ROUTES), []

        async def work(number):
            first, *rest = next(routes)
            await client.ref(Worker, first).run(number, 0.01, rest)

        async def pay(number):
            await once(client.ref(Account, "shop/account").pay, key=str(number))("bank/account")

        async with AsyncExitStack() as stack:
            flows = [await stack.enter_async_context(traffic(work))]
            flows.append(await stack.enter_async_context(traffic(pay, callers=2, gap=0.03)))
            yield errors
            for flow in flows:
                await flow.flows(5)
        errors += [e for e in flows[0].failed.values() if not isinstance(e, DeadlockError)]
        assert self.fleet.ran_twice() == []
        assert flows[1].failed == {}, flows[1].failed
        self.payments += len(flows[1].answered)
        await self._check_the_money()

    async def _check_the_money(self):
        shop, bank = (self.fleet.client.ref(Account, f"{n}/account") for n in ("shop", "bank"))
        assert await shop.add(0) == -self.payments
        async with asyncio.timeout(60):
            while (received := await bank.add(0)) < self.payments:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        assert received == self.payments

    async def fail_over(self, cause):
        """`cause(owner)` is the fault. Returns the old owner."""
        standby = await self.add_process()
        async with self.under_traffic() as errors:
            began = monotonic()
            cause(self.owner)
            await standby.until_said("unknot: ready")
            self.timings.append(monotonic() - began)
        old, self.owner = self.owner, standby
        assert (
            await self.fleet.client.ref(Worker, "shop/two").run(-standby.pid, 0, []) == standby.pid
        )
        return old, errors


@asynccontextmanager
async def site(
    folder, nats_server, postgres_server=None, *, store="", dead_after=4.0, shutdown=16.0
):
    store = postgres_server.url(postgres_server.empty_database()) if postgres_server else store
    async with (
        AsyncExitStack() as relays,
        Fleet(folder, nats_server.url, store, dead_after, shutdown) as fleet,
    ):
        made = Site(fleet, nats_server, postgres_server, store, relays)
        made.owner, _ = await asyncio.gather(made.add_process(), fleet.start("bank"))
        await until(lambda: all(process.serves for process in fleet.processes))
        yield made


async def deploy(site, slow_turn=0.0):
    standby, owner = await site.add_process(), site.owner
    async with site.under_traffic() as errors:
        slow = site.fleet.client.ref(Worker, "shop/two").run(-owner.pid - 2**30, slow_turn, [])
        slow = asyncio.ensure_future(slow)
        await until(lambda: any(run[1] == -owner.pid - 2**30 for run in site.fleet.runs()))
        owner.signal(signal.SIGTERM)
        assert await owner.ended() == 0, owner.said
        await standby.until_said("unknot: ready")
    assert (errors, await slow) == ([], owner.pid), errors
    site.owner = standby


async def kill(site):
    _, errors = await site.fail_over(lambda owner: owner.signal(signal.SIGKILL))
    # A call to `bank` has started by the time that its own call to `shop` fails.
    assert {type(error) for error in errors} == {DomainUnreachable}, errors
    assert {error.started for error in errors} - {True} == {None}, errors


async def freeze(site):
    old, _ = await site.fail_over(lambda owner: owner.signal(signal.SIGSTOP))
    await _wake(site, old, lambda: old.signal(signal.SIGCONT))


async def cut_from_nats(site):
    old, _ = await site.fail_over(lambda owner: owner.to_nats.stall())
    await _wake(site, old, old.to_nats.resume)


async def cut_from_the_store(site):
    old, _ = await site.fail_over(lambda owner: owner.to_store.stall())
    await _wake(site, old, old.to_store.resume)


async def restart_the_store(site, seconds=0.0):
    """Nobody takes over, and no call fails."""
    standby, server = await site.add_process(), site.postgres_server
    async with site.under_traffic() as errors:
        await asyncio.to_thread(server.stop)
        try:
            await site.owner.until_said("waiting for it")
            await asyncio.sleep(seconds)
        finally:
            await asyncio.to_thread(server.start)
    assert (errors, site.owner.serves, standby.serves) == ([], True, False), errors
    standby.signal(signal.SIGTERM)
    assert await standby.ended() == 0


async def _wake(site, old, wake):
    """The old owner comes back. It must stop, say why, and disturb no call."""
    async with site.under_traffic() as errors:
        wake()
        assert await old.ended() == 2, old.said
    assert errors == [], errors
    assert re.search("took over|taken", old.said.splitlines()[-1]), old.said
