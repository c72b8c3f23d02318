import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

from tests.world import passes
from unknot import (
    Actor,
    ActorStopped,
    CallDenied,
    DeadlineExceeded,
    Federation,
    InvalidCall,
    Quota,
    RelaxedDeadline,
    SLALoadAssumptionUncertifiable,
    call_options,
    reserve,
    stop,
)
from unknot.policies.quota import decisions

pytestmark = pytest.mark.virtual
WINDOW = 60.5


def now():
    return asyncio.get_running_loop().time()


def about(*times):
    return pytest.approx(list(times), abs=0.01)


async def spawn(world, **limits):
    await world.spawn(lambda: Quota(per=60, **limits), "provider")
    return world.ref(Quota, "provider")


async def take(quota, used=None, **asked):
    async with reserve(quota, **asked) as grant:
        if used is not None:
            grant.settle(tokens=used)
        return now()


async def refusal_of(quota, timeout, **asked):
    with pytest.raises(SLALoadAssumptionUncertifiable) as raised, call_options(timeout=timeout):
        await take(quota, **asked)
    return raised.value


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def flood(quota, count, granted, **asked):
    async def one():
        granted.append((await take(quota, **asked), asked.get("tenant")))

    return [asyncio.create_task(one()) for _ in range(count)]


async def test_each_limit_holds_and_waiters_go_in_order(open_world):
    async with open_world() as world:
        quota = await spawn(world, requests=3, tokens=1000)
        waits = [take(quota, tokens=each) for each in (100, 100, 100, 100, 950, 10)]
        assert await asyncio.gather(*waits) == about(0, 0, 0, WINDOW, 2 * WINDOW, 2 * WINDOW)


async def test_what_is_settled_counts_and_what_is_not_counts_in_full(open_world):
    async with open_world() as world:
        quota = await spawn(world, tokens=1000)
        assert await take(quota, used=100, tokens=900) == 0
        with suppress(KeyError):
            async with reserve(quota, tokens=900) as grant:
                assert (now(), grant.amounts) == (0, {"tokens": 900})
                raise KeyError
        assert [await take(quota, tokens=1)] == about(WINDOW)


async def test_use_beyond_the_estimate_is_owed_for_as_many_windows_as_it_takes(open_world):
    async with open_world() as world:
        quota = await spawn(world, tokens=1000)
        await take(quota, used=2500)
        assert (await refusal_of(quota, 5, tokens=500)).retry_after == pytest.approx(2 * WINDOW)
        waits = [take(quota, tokens=500), take(quota, tokens=1)]
        assert await asyncio.gather(*waits) == about(2 * WINDOW, 3 * WINDOW)


async def test_a_second_settlement_replaces_the_first_even_after_the_block(open_world):
    async with open_world() as world:
        quota = await spawn(world, tokens=1000)
        await take(quota, tokens=400)
        async with reserve(quota, tokens=600) as grant:
            grant.settle(tokens=300)
        grant.settle(tokens=200)
        await passes()
        assert world.federation.snapshot().quotas[0].used == {"tokens": 600}


@pytest.mark.parametrize(
    ("asked", "says"),
    [
        ({"tokens": 1001}, "1,001 tokens is more than its limit of 1,000"),
        ({"token": 1}, "only tok"),
    ],
)
async def test_what_can_never_fit_is_an_invalid_call(open_world, asked, says):
    async with open_world() as world:
        with pytest.raises(InvalidCall, match=says) as raised:
            await take(await spawn(world, tokens=1000), **asked)
        assert raised.value.started is False


async def test_misuse_is_named(open_world):
    for limits in ({}, {"tokens": 0}, {"tokens": 10**400}, {"tenant": 1}, {"requests": 0.5}):
        with pytest.raises(ValueError, match=r"limits|must be"):
            Quota(per=60, **limits)
    async with open_world() as world:
        quota = await spawn(world, tokens=1000)
        for asked in ({"tokens": -1}, {"tokens": None}, {"tenant": 7}, {"tenant": "x" * 201}):
            with pytest.raises((TypeError, ValueError), match=next(iter(asked))):
                reserve(quota, **asked)
        async with reserve(quota) as grant:
            with pytest.raises(InvalidCall, match="no limit called 'words'"):
                grant.settle(words=1)
        await world.spawn(Actor, "plain")
        with pytest.raises(InvalidCall, match="is no Quota"):
            await take(world.ref(Quota, "plain"))


async def test_a_deadline_that_cannot_be_met_is_refused_at_once_and_both_ways_out_work(open_world):
    async with open_world() as world:
        quota = await spawn(world, tokens=1000)
        await take(quota, tokens=600)
        ahead = asyncio.create_task(take(quota, tokens=600))
        await asyncio.sleep(10)
        refusal = await refusal_of(quota, 100, tokens=600)
        assert (now(), refusal.started) == (10, False)
        assert refusal.retry_after == pytest.approx(2 * WINDOW - 10)
        (counter,) = refusal.counters
        assert isinstance(counter, RelaxedDeadline)
        assert counter.deadline < refusal.retry_after + 2
        with call_options(timeout=counter.deadline):
            assert [await take(quota, tokens=600), await ahead] == about(2 * WINDOW, WINDOW)
        await asyncio.sleep((await refusal_of(quota, 1, tokens=600)).retry_after)
        with call_options(timeout=0.001):
            await take(quota, tokens=600)


async def test_a_429_pauses_everyone_and_refuses_those_that_it_makes_late(open_world):
    async with open_world() as world:
        quota = await spawn(world, requests=1)
        async with reserve(quota) as grant:
            hurried = asyncio.create_task(refusal_of(quota, 70))
            patient = asyncio.create_task(take(quota, tenant="other"))
            await asyncio.sleep(1)
            grant.back_off(99)
            grant.back_off(1)
        assert ((await hurried).retry_after, now()) == (99, 1)
        assert [await patient] == about(100)


async def test_a_waiter_that_gives_up_takes_nothing_and_holds_nobody_up(open_world):
    async with open_world() as world:
        quota = await spawn(world, tokens=1000)
        await take(quota, tokens=500)
        large, small = (asyncio.create_task(take(quota, tokens=each)) for each in (900, 500))
        await asyncio.sleep(5)
        await cancel([large])
        assert await small == 5


async def test_domains_share_equally_however_many_tenants_each_names():
    async with Federation() as federation:
        llm = await federation.domain("llm")
        await llm.spawn(lambda: Quota(per=60, tokens=12_000), "provider")
        one, many = [(await federation.client(it)).ref(Quota, "llm/provider") for it in "ab"]
        granted = []
        tasks = flood(one, 300, granted, tenant="large", tokens=200)
        tasks += flood(one, 900, granted, tenant="little", tokens=50)
        for number in range(600):
            tasks += flood(many, 1, granted, tenant=f"made up {number}", tokens=100)
        await asyncio.sleep(5 * WINDOW - 1)
        await cancel(tasks)
    counts = Counter(tenant.split()[0] for time, tenant in granted if time > WINDOW - 1)
    tokens = [counts["large"] * 200, counts["little"] * 50, counts["made"] * 100]
    assert tokens == pytest.approx([12_000, 12_000, 24_000], rel=0.1)


async def test_shares_go_by_what_is_settled(open_world):
    async with open_world() as world:
        quota, granted = await spawn(world, tokens=10_000), []
        tasks = flood(quota, 400, granted, tenant="honest", tokens=100, used=100)
        tasks += flood(quota, 400, granted, tenant="low", tokens=25, used=100)
        tasks += flood(quota, 400, granted, tenant="high", tokens=200, used=100)
        await asyncio.sleep(6 * WINDOW)
        await cancel(tasks)
        counts = Counter(tenant for _, tenant in granted)
        assert max(counts.values()) - min(counts.values()) < 100  # which is one window


@pytest.mark.parametrize("floods", [1, 4])
@pytest.mark.parametrize("used", [None, 500])
async def test_beside_a_flood_a_small_tenant_hardly_waits_and_the_quota_is_used(floods, used):
    async with Federation() as federation:
        llm = await federation.domain("llm")
        quota = await llm.spawn(lambda: Quota(per=60, requests=500, tokens=100_000), "provider")
        granted, tasks, waits = [], [], []
        for number in range(floods):
            tasks += flood(
                quota, 900 // floods, granted, tenant=str(number), tokens=1000, used=used
            )
        while now() < 4 * WINDOW - 8:
            await asyncio.sleep(7)
            waits.append(-now() + await take(quota, tenant="small", tokens=1000, used=used))
        await cancel(tasks)
    assert max(waits) <= 6
    assert (len(granted) + len(waits)) * (used or 1000) >= 0.93 * 4 * 100_000


async def test_a_full_queue_refuses_the_tenant_that_has_the_most(open_world, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_WAITERS", 5)
    async with open_world() as world:
        quota = await spawn(world, requests=1)
        await take(quota)
        tasks = flood(quota, 6, [], tenant="flood") + flood(quota, 1, [], tenant="small")
        ends = await asyncio.gather(*tasks, return_exceptions=True)
        assert [each is None for each in ends] == [True] * 4 + [False, False, True]
        assert all("5 requests wait" in str(each) and each.retry_after > 60 for each in ends[4:6])


class Agent(Actor):
    async def ask(self, address: str) -> float:
        return await take(self.ref(Quota, address), tenant="acme")

    async def relay(self, agent: str, address: str) -> float:
        return await self.ref(Agent, agent).ask(address)


async def test_a_long_wait_is_shown_and_is_neither_a_knot_nor_stuck(open_world):
    async with open_world() as world:
        await world.spawn(lambda: Quota(per=1000, requests=1), "provider")
        agent, front = await world.spawn(Agent, "agent"), await world.spawn(Agent, "front")
        address = world.address("provider")
        await agent.ask(address)
        asking = asyncio.gather(front.relay(agent.address, address), agent.ask(address))
        await asyncio.sleep(900)
        snapshot = world.federation.snapshot()
        (wait,) = [each for each in snapshot.waits if each.state == "quota"]
        assert (wait.caller, wait.callee, snapshot.stuck) == (agent.address, address, [])
        (tenant,) = snapshot.quotas[0].tenants
        assert (tenant.tenant, tenant.used, tenant.waiting) == ("acme", {"requests": 1}, 1)
        assert tenant.waited == 900
        assert sorted(await asking) == about(1000.5, 2001)
        assert not world.seen("turn.stalled") + world.seen("deadlock.detected")


async def test_a_stop_ends_the_waits_and_a_respawn_forgets_nothing(open_world):
    async with open_world() as world:
        quota = await spawn(world, requests=2)
        await take(quota), await take(quota)
        waiting = asyncio.create_task(take(quota))
        await asyncio.sleep(10)
        await stop(quota)
        with pytest.raises(ActorStopped):
            await waiting
        await spawn(world, requests=3, tokens=5)
        assert [await take(quota), await take(quota)] == about(10, WINDOW)


async def test_a_hosted_quota_stays_while_anyone_waits_and_remembers_when_it_has_gone():
    async with Federation() as federation:
        llm = await federation.domain("llm")
        await llm.host(lambda: Quota(per=60, requests=1), "key", idle=5)
        first, second = (llm.ref(Quota, f"llm/key/{each}") for each in "ab")
        assert await asyncio.gather(take(first), take(first), take(second)) == about(0, WINDOW, 0)
        await asyncio.sleep(20)
        assert federation.snapshot().quotas == []
        assert [await take(first)] == about(2 * WINDOW)


async def test_allow_covers_a_quota():
    async with Federation() as federation:
        llm, web = await federation.domain("llm"), await federation.client("web")
        await llm.spawn(lambda: Quota(per=60, requests=1), "provider", allow=["shop"])
        with pytest.raises(CallDenied):
            await take(web.ref(Quota, "llm/provider"))


@pytest.mark.parametrize("seed", range(12))
async def test_no_window_ever_holds_more_than_a_limit(seed):
    rng, limits, counted, ends = (
        random.Random(seed),
        {"requests": 20, "tokens": 2000},
        [],
        Counter(),
    )

    async def one(quota):
        await asyncio.sleep(rng.choice([0, rng.uniform(0, 100)]))
        asked = rng.choice([0, 10, 100, 100, 700])
        try:
            with call_options(timeout=rng.choice([None, 3, 30])):
                async with (
                    asyncio.timeout(rng.choice([None, None, rng.uniform(0, 30)])),
                    reserve(quota, tenant=rng.choice("aaabc"), tokens=asked) as grant,
                ):
                    counted.append(entry := [now(), asked])
                    await asyncio.sleep(rng.uniform(0, 15))
                    if rng.random() < 0.7:
                        entry[1] = rng.uniform(0, asked)
                        grant.settle(tokens=entry[1])
                    if rng.random() < 0.02:
                        grant.back_off(3)
        except (SLALoadAssumptionUncertifiable, DeadlineExceeded, TimeoutError) as error:
            ends[type(error)] += 1

    async with Federation() as federation:
        llm, web = await federation.domain("llm"), await federation.client("web")
        await llm.spawn(lambda: Quota(per=10, **limits), "provider")
        refs = [each.ref(Quota, "llm/provider") for each in (llm, web)]
        await asyncio.gather(*(one(rng.choice(refs)) for _ in range(300)))
        await asyncio.sleep(11)
        (at_rest,) = federation.snapshot().quotas
    assert (at_rest.waiting, at_rest.tenants, at_rest.used["tokens"]) == (0, [], 0)
    assert len(counted) > 100
    assert ends[SLALoadAssumptionUncertifiable]
    for start, _ in counted:
        inside = [tokens for time, tokens in counted if start <= time <= start + 10]
        assert len(inside) <= limits["requests"]
        assert sum(inside) <= limits["tokens"] + 1e-6
