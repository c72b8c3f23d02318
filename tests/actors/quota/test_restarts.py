"""A quota where it meets the store, crashes, moves and runs."""

import asyncio
import random
import time
from dataclasses import dataclass

import pytest

from tests.actors.quota.test_quota import WINDOW, now, refusal_of, take
from tests.deploys.test_standby import open_site
from tests.spread.cluster import simulated_cluster
from tests.spread.test_real_parts import on
from tests.world import passes
from unknot import (
    DurableActor,
    Federation,
    InvalidCall,
    Quota,
    UnknotError,
    receive,
    reserve,
    resumable,
    start,
    step,
    stop,
)
from unknot.testing import Crash, Faults, simulate


def most_in_a_window(times, per):
    return max(sum(first <= each <= first + per for each in times) for first in times)


@pytest.mark.one_loop
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_the_next_process_goes_on_from_grants_debts_and_pauses(kind, tmp_path, request):
    store = tmp_path / "app.db"
    if kind == "postgres":
        server = request.getfixturevalue("postgres_server")
        store = server.url(server.empty_database())

    async def spawn(federation):
        llm = await federation.domain("llm")
        return [await llm.spawn(lambda: Quota(per=100, tokens=10), name) for name in "abc"]

    began = time.monotonic()
    async with Federation(store=store) as federation:
        full, owing, paused = await spawn(federation)
        await take(full, tokens=10)
        async with reserve(paused) as grant:
            grant.back_off(500)
        await take(owing, used=25)
    async with Federation(store=store) as federation:
        waits = [(await refusal_of(it, 50, tokens=1)).retry_after for it in await spawn(federation)]
    for wait, whole in zip(waits, [100.5, 201, 500], strict=True):
        assert whole - (time.monotonic() - began) <= wait <= whole


@pytest.mark.parametrize("seed", range(8))
def test_the_limit_holds_through_crashes_and_a_slow_store_that_fails(seed):
    async def scenario(federation):
        llm, web = await federation.domain("llm"), await federation.domain("web")
        await llm.spawn(lambda: Quota(per=10, requests=8), "provider")
        quota, times = web.ref(Quota, "llm/provider"), []

        async def work():
            while now() < 120:
                try:
                    times.append(await take(quota))
                except UnknotError:
                    await asyncio.sleep(0.5)

        await asyncio.gather(*(work() for _ in range(4)))
        return times

    rng = random.Random(seed)
    crashes = [Crash("llm", at + rng.uniform(0, 10), restart_after=1) for at in (0, 30, 60)]
    faults = Faults((0, 0.02), crashes=crashes, store_delay=(0, 0.6), store_failure=0.05)
    times = simulate(scenario, seed=seed, faults=faults)
    assert most_in_a_window(times, 10) <= 8
    assert len(times) > 60


@pytest.mark.virtual
async def test_waiters_follow_a_quota_from_node_to_node_and_none_fails():
    async def setup(shop):
        await shop.spawn(lambda: Quota(per=60, requests=3), "provider")

    async with simulated_cluster() as cluster:
        await cluster.start(0, setup)
        quota = cluster.web.ref(Quota, "shop/provider")
        waits = asyncio.gather(*(take(quota) for _ in range(12)))
        for process in range(1, 4):
            await asyncio.sleep(50)
            await cluster.start(process, setup)
            began = now()
            await (cluster.kill if process == 3 else cluster.stop)(process - 1)
            assert now() - began < 1
        times = await waits
    assert most_in_a_window(times, 60) == 3
    assert max(times) < 3 * WINDOW + 2


@pytest.mark.virtual
async def test_waiters_follow_a_quota_to_its_standby():
    def spawn(domain):
        return domain.spawn(lambda: Quota(per=60, requests=1), "provider")

    async with open_site() as site:
        for process in ("old", "new"):
            await site.start(process, before_spawning=spawn)
        quota = site.client.ref(Quota, "shop/provider")
        waits = asyncio.gather(*(take(quota) for _ in range(3)))
        await asyncio.sleep(5)
        began = now()
        await site.stop("old")
        assert now() - began < 1
        first, second, third = await waits
    assert [second - first, third - second] == pytest.approx([WINDOW, WINDOW], abs=0.2)


async def test_on_a_real_loop_many_waiters_can_give_up_at_once(caplog):
    async with Federation() as federation:
        llm = await federation.domain("llm")
        quota = await llm.spawn(lambda: Quota(per=600, requests=1), "provider")
        await take(quota)
        waits = [asyncio.create_task(take(quota)) for _ in range(3)]
        await passes()
        for wait in waits:
            wait.cancel()
        ends = await asyncio.gather(*waits, return_exceptions=True)
        assert [type(each) for each in ends] == [asyncio.CancelledError] * 3
        assert federation.snapshot().quotas[0].waiting == 0
    assert not caplog.records


async def test_over_nats_a_client_reserves_settles_and_is_refused(nats_server):
    async with on(nats_server) as one, on(nats_server) as other:
        await (await one.domain("llm")).spawn(lambda: Quota(per=600, tokens=10), "provider")
        quota = (await other.client("web")).ref(Quota, "llm/provider")
        await take(quota, tenant="Müller & Söhne", tokens=10, used=4)
        await take(quota, tokens=6)
        refusal = await refusal_of(quota, 30, tokens=1)
        assert refusal.counters[0].deadline > refusal.retry_after > 500
        assert [each.tenant for each in one.snapshot().quotas[0].tenants] == ["", "Müller & Söhne"]


@dataclass
class Nothing:
    pass


class Researcher(DurableActor[Nothing]):
    @resumable
    async def research(self) -> int:
        quota = self.ref(Quota, "llm/provider")
        await step("ask", take, quota)
        return await receive("go", int)

    @resumable
    async def careless(self) -> None:
        await take(self.ref(Quota, "llm/provider"))


def test_a_replayed_step_reserves_nothing_and_outside_a_step_it_is_refused():
    async def scenario(federation):
        llm, lab, web = [await federation.domain(name) for name in ("llm", "lab", "web")]
        await llm.spawn(lambda: Quota(per=1000, requests=9), "provider")
        await lab.host(Researcher, "agent")
        agent = web.ref(Researcher, "lab/agent/one")
        run = await start(agent.research)()
        await asyncio.sleep(30)
        await run.signal("go", 7)
        assert await run.result() == 7
        with pytest.raises(InvalidCall, match="step"):
            await agent.careless()
        return federation.snapshot().quotas[0].used

    crash = Crash("lab", at=5, restart_after=5)
    assert simulate(scenario, faults=Faults(crashes=[crash])) == {"requests": 1}


def test_stopping_a_hosted_quota_fails_no_waiter():
    async def scenario(federation):
        llm = await federation.domain("llm")
        await llm.host(lambda: Quota(per=60, requests=1), "key", idle=5)
        quota = llm.ref(Quota, "llm/key/a")
        takers = asyncio.gather(*(take(quota) for _ in range(3)))
        await asyncio.sleep(1)
        await stop(quota)
        stopped_at, granted = now(), await takers
        await asyncio.sleep(20)
        assert federation.snapshot().quotas == []
        return [stopped_at, *granted]

    assert simulate(scenario) == pytest.approx([1, 0, WINDOW, 2 * WINDOW], abs=0.1)
