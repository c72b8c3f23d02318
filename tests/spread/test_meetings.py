"""Spread domains and clients with budgets, contracts, runs and the testing kit."""

import asyncio

import pytest

from tests.spread.cluster import Account, Book, Clerk, simulated_cluster
from unknot import (
    SLA,
    Actor,
    Admission,
    ArrivalBound,
    BudgetExceeded,
    DomainUnreachable,
    DurableActor,
    call_options,
    contract,
    delegate,
    residual_capacity,
    resumable,
    spend,
    step,
    tell,
)
from unknot.actors.api.support import domains_of, kill
from unknot.actors.refs import UntypedRef
from unknot.testing import Crash, Faults, Partition, explore, simulate

virtual = pytest.mark.virtual


def now():
    return asyncio.get_running_loop().time()


class Buyer(Actor):
    def __init__(self, process, refusals):
        self.process, self.refusals = process, refusals

    async def where(self) -> str:
        return self.process

    async def buy(self, amount: float, after: float = 0) -> None:
        await asyncio.sleep(after)
        try:
            await spend(amount)
        except BudgetExceeded as error:
            self.refusals.append(str(error))

    async def send(self, other: str, after: float) -> None:
        with call_options(budget=10):
            await tell(self.ref(Buyer, other).buy, 1, after)


async def start_buyers(cluster, refusals):
    """Returns a buyer on each of two nodes."""
    for process in "ab":
        await cluster.start(
            process, lambda shop, p=process: shop.host(lambda: Buyer(p, refusals), "buyer")
        )
    await asyncio.sleep(1)
    refs = [cluster.web.ref(Buyer, f"shop/buyer/{key}") for key in range(20)]
    by_process = {await ref.where(): ref for ref in refs}
    return by_process["a"], by_process["b"]


@virtual
async def test_a_clients_budget_holds_across_nodes():
    async with simulated_cluster() as cluster:
        buyers = await start_buyers(cluster, refusals := [])
        with call_options(budget=5):
            for buyer in buyers:
                await buyer.buy(2)
            assert not refusals
            await buyers[0].buy(2)
        assert len(refusals) == 1


@virtual
async def test_a_nodes_budget_holds_on_another_and_is_refused_by_name_once_it_has_left():
    async with simulated_cluster() as cluster:
        on_a, on_b = await start_buyers(cluster, refusals := [])
        await on_a.send(on_b.address, 0)
        await on_b.where()
        assert not refusals
        await on_a.send(on_b.address, 1)
        await cluster.stop("a")
        await on_b.where()
        (refusal,) = refusals
        assert "which keeps the budget, is unreachable" in refusal


@virtual
async def test_a_contract_ends_with_the_client_that_signed_it_and_no_other():
    class Worker(Actor):
        async def run(self) -> None:
            await asyncio.sleep(0.1)

    async def setup(shop):
        await shop.spawn(Worker, "worker", concurrency=4, admission=Admission())

    async with simulated_cluster() as cluster:
        await cluster.start("a", setup)
        clients = cluster.web, await cluster.outside.client("web")
        stays, goes = (each.ref(Worker, "shop/worker") for each in clients)
        for _ in range(30):
            await delegate(stays.run, SLA(10))()
        terms = SLA(10), ArrivalBound(1, 1)
        async with contract(stays.run, *terms):
            one = (await residual_capacity(stays)).contracted
            async with contract(goes.run, *terms):
                assert (await residual_capacity(stays)).contracted == pytest.approx(2 * one)
                await kill(cluster.outside, list(domains_of(cluster.outside).values())[-1])
                await asyncio.sleep(6)
                assert (await residual_capacity(stays)).contracted == pytest.approx(one, rel=0.2)


@virtual
@pytest.mark.parametrize("seconds", [1, 4])
async def test_an_untyped_caller_follows_a_run_through_a_move(seconds):
    steps = []

    async def work(process: str) -> str:
        steps.append(process)
        await asyncio.sleep(seconds)
        return process

    class Slow(DurableActor[Book]):
        def __init__(self, process):
            self.process = process

        async def work(self) -> str:
            return await work(self.process)

        @resumable
        async def run(self) -> str:
            return await step("one", self.work) + await step("two", self.work)

    async with simulated_cluster() as cluster:
        await cluster.start("a", lambda shop: shop.host(lambda: Slow("a"), "slow"))
        router = cluster.account("ann").__unknot_router__
        running = asyncio.ensure_future(UntypedRef("shop/slow/job", router, []).run())
        await asyncio.sleep(0.1)
        await cluster.start("b", lambda shop: shop.host(lambda: Slow("b"), "slow"))
        await cluster.stop("a")
        assert (await running, steps) == ("ab", ["a", "b"])


@virtual
async def test_a_displaced_nodes_calls_to_itself_fail_at_once():
    async with simulated_cluster() as cluster:
        shop = await cluster.start("a")
        cluster.federations["a"]._interrupt(shop.__unknot__, "it was replaced")
        began = now()
        with pytest.raises(DomainUnreachable, match="was not called") as caught:
            await shop.ref(Account, "shop/account/ann").add(1)
        assert (caught.value.started, now()) == (False, began)


async def start_shop(federation):
    async def setup(shop):
        await shop.host(Account, "account")
        await shop.spawn(lambda: Clerk("only"), "clerk")

    await federation.domain("shop", spread=True, setup=setup)
    return await federation.client("web")


@pytest.mark.parametrize("crashing", ["shop", "web"])
@pytest.mark.parametrize("restart_after", [0, 10])
def test_a_spread_domain_and_a_client_come_back_after_a_crash(crashing, restart_after):
    async def scenario(federation):
        web = await start_shop(federation)
        ann = web.ref(Account, "shop/account/ann")
        await ann.add(1)
        await ann.later("ann", 2, after=5)
        await asyncio.sleep(30)
        return await ann.lines(), await web.ref(Clerk, "shop/clerk").where()

    crashes = [Crash(crashing, 1, restart_after), Crash(crashing, 15, 1)]
    faults = Faults(delay=(0.001, 0.01), store_delay=(0.001, 0.01), loss=0.1, crashes=crashes)
    for seed in range(3):
        assert simulate(scenario, seed=seed, faults=faults) == ([1, 2], "only")


@pytest.mark.parametrize(
    "faults", [Faults(crashes=[Crash("shop", 1)]), Faults(partitions=[Partition(["web"], 1)])]
)
def test_a_spread_domain_that_is_lost_is_unreachable(faults):
    async def scenario(federation):
        ann = (await start_shop(federation)).ref(Account, "shop/account/ann")
        await ann.add(1)
        await asyncio.sleep(20)
        with pytest.raises(DomainUnreachable):
            await ann.add(2)

    simulate(scenario, faults=faults)


def test_explore_finds_a_knot_in_a_spread_domain():
    async def scenario(federation):
        web = await start_shop(federation)
        meetings = (
            web.ref(Account, f"shop/account/{one}").pass_on([other], 0.1)
            for one, other in ("ab", "ba")
        )
        await asyncio.gather(*meetings, return_exceptions=True)

    found = explore(scenario, seeds=5)
    assert (len(found.deadlocks), found.failures) == (5, [])
