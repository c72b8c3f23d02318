"""A spread domain in virtual time: shares, moves, losses, and what it refuses."""

import asyncio
import itertools
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from tests.spread.cluster import STARTS, Account, Clerk, simulated_cluster
from unknot import (
    Actor,
    ActorNotFound,
    CallDenied,
    DeadlockError,
    DomainUnreachable,
    Federation,
    Run,
    StoreError,
    current_call,
    start,
    tell,
)

pytestmark = pytest.mark.virtual


def now():
    return asyncio.get_running_loop().time()


@asynccontextmanager
async def traffic(cluster, keys=12):
    """Each key is sent numbers without waiting for answers. Yields the longest wait so far."""
    waits, calls, sent = [0.0], [], Counter()

    async def add(key, line):
        began = now()
        await cluster.account(key).add(line)
        waits[0] = max(waits[0], now() - began)

    async def keep_sending():
        for key in itertools.cycle(range(keys)):
            calls.append(asyncio.create_task(add(key, sent[key])))
            sent[key] += 1
            await asyncio.sleep(0.002)

    sending = asyncio.create_task(keep_sending())
    try:
        yield waits
    finally:
        sending.cancel()
    await asyncio.gather(*calls)
    for key in range(keys):
        assert await cluster.account(key).lines() == list(range(sent[key]))


async def test_nodes_take_equal_shares_and_a_join_moves_only_the_newcomers():
    async with simulated_cluster() as cluster:
        before = None
        for count, process in enumerate("abcd", start=1):
            await cluster.start(process)
            await asyncio.sleep(1)
            owners = await cluster.owners(600)
            assert all(abs(n - 600 / count) < 50 for n in Counter(owners).values())
            assert len(set(owners)) == count
            assert before is None or all(
                new in (old, process) for old, new in zip(before, owners, strict=True)
            )
            before = owners


@pytest.mark.parametrize("seed", range(3))
async def test_replacing_every_node_fails_and_reorders_no_call(seed):
    async with simulated_cluster(seed) as cluster:
        for process in "ab":
            await cluster.start(process)
        async with traffic(cluster) as longest:
            for old, new in ("ac", "bd"):
                await cluster.start(new)
                await asyncio.sleep(0.3)
                await cluster.stop(old)
        assert longest[0] < 0.2
        assert set(await cluster.owners()) == {"c", "d"}
        assert await cluster.web.ref(Clerk, "shop/clerk").where() in "cd"
        assert STARTS == {"running": 1, "most": 1}


async def test_a_long_turn_holds_up_only_its_own_partitions_move():
    async with simulated_cluster() as cluster:
        for process in "ab":
            await cluster.start(process)
        await asyncio.sleep(1)
        key = (await cluster.owners(40))[20:].index("a") + 20
        long = asyncio.create_task(cluster.account(key).add(7, seconds=4))
        async with traffic(cluster) as longest:
            await asyncio.sleep(0.1)
            await cluster.stop("a")
        assert (await long, await cluster.account(key).lines()) == ("a", [7])
        assert longest[0] < 0.2


async def test_a_killed_nodes_keys_runs_and_scheduled_calls_go_on():
    async with simulated_cluster() as cluster:
        for process in "ab":
            await cluster.start(process)
        await asyncio.sleep(1)
        lost = [key for key, owner in enumerate(await cluster.owners(40)) if owner == "a"]
        await cluster.account(lost[0]).later("late", 5, after=1)
        run = await start(cluster.account(lost[1]).errand, id="job")("ledger")
        await asyncio.sleep(0.1)
        await run.signal("line", 9)
        await cluster.kill("a")
        killed_at = now()
        await asyncio.sleep(1)
        assert await cluster.account(lost[2]).where() == "b"
        assert now() - killed_at < 4
        await asyncio.sleep(0.5)
        assert await cluster.account("late").lines() == [5]
        assert await cluster.account("ledger").lines() == [1, 9]
        assert await run.result() == 9


async def test_a_waiting_run_is_followed_through_moves():
    async with simulated_cluster() as cluster:
        await cluster.start("a")
        run = await start(cluster.account("ann").errand, id="job")("ledger")
        feed = asyncio.create_task(anext(aiter(run.follow(after=1)), "ended"))
        await asyncio.sleep(0.1)
        await cluster.start("b")
        await cluster.stop("a")
        await Run(cluster.account("ann").errand, "job").signal("line", 2)
        assert (await run.result(), await feed) == (2, "ended")
        assert await cluster.account("ledger").lines() == [1, 2]


@pytest.mark.parametrize("nodes", ["a", "abc"])
async def test_a_knot_is_broken_wherever_its_keys_are(nodes):
    async with simulated_cluster() as cluster:
        for process in nodes:
            await cluster.start(process)
        await asyncio.sleep(1)
        for first, second in itertools.pairwise(map(str, range(6))):
            began = now()
            outcomes = await asyncio.gather(
                cluster.account(first).pass_on([second], 0.1),
                cluster.account(second).pass_on([first], 0.1),
                return_exceptions=True,
            )
            assert sorted(isinstance(each, DeadlockError) for each in outcomes) == [False, True]
            assert now() - began < 0.3


async def test_values_are_copied_and_streams_and_tells_work_on_one_node(tmp_path):
    async with simulated_cluster() as cluster:
        shop = await cluster.start("a", allow=[])
        await shop.ref(Clerk, "shop/clerk").keep(items := [1])
        ann = shop.ref(Account, "shop/account/ann")
        await tell(ann.add, 3)
        assert (items, await ann.lines()) == ([1], [3])
        assert [each async for each in ann.count(40)] == list(range(40))
        with pytest.raises(DeadlockError):
            await ann.pass_on(["ann"])
        with pytest.raises(CallDenied, match="add 'web' to `allow`"):
            await cluster.account("ann").lines()


async def test_many_clients_call_under_one_name():
    class Door(Actor):
        async def who(self) -> str:
            return current_call().caller

    async with Federation() as federation:
        shop = await federation.domain("shop", allow=["web"])
        await shop.spawn(Door, "door")
        clients = [await federation.client("web") for _ in range(3)]
        assert [await each.ref(Door, "shop/door").who() for each in clients] == ["web"] * 3
        with pytest.raises(ActorNotFound):
            await shop.ref(Door, "web/door").who()


async def test_what_cannot_work_across_nodes_is_refused_on_one():
    async def with_a_parent(shop):
        await shop.spawn(lambda: Clerk(""), "second", parent=await shop.spawn(Account, "first"))

    async with simulated_cluster() as cluster:
        with pytest.raises(ValueError, match="cannot have a parent"):
            await cluster.start("x", with_a_parent)
        shop = await cluster.start("a")
        with pytest.raises(ValueError, match="Spawn it in `setup`"):
            await shop.spawn(Account, "late")
        with pytest.raises(ValueError, match="Host it in `setup`"):
            await shop.host(Account, "late")
        with pytest.raises(ValueError, match="stand by for each other"):
            await cluster.start("y", standby=True)
    async with Federation() as federation:
        with pytest.raises(ValueError, match="need a store"):
            await federation.domain("shop", spread=True)


async def test_a_domain_is_spread_and_goes_back_but_is_never_both():
    async with simulated_cluster() as cluster:
        await cluster.start("sole", spread=False)
        await cluster.account("ann").add(1)
        with pytest.raises(StoreError, match="does not spread it"):
            await cluster.start("x")
        await cluster.stop("sole")
        for process in "ab":
            await cluster.start(process)
        await cluster.account("ann").add(2)
        with pytest.raises(StoreError, match="owned by its nodes"):
            await cluster.start("y", spread=False)
        await cluster.stop("a")
        await cluster.kill("b")
        await cluster.start("again", spread=False)
        assert await cluster.account("ann").lines() == [1, 2]


async def test_with_no_node_left_a_call_fails_as_never_started():
    async with simulated_cluster() as cluster:
        await cluster.start("a")
        await cluster.account("ann").add(1)
        await cluster.stop("a")
        with pytest.raises(DomainUnreachable, match="domain shop is") as caught:
            await cluster.account("ann").add(2)
        assert caught.value.started is False
