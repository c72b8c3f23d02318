"""Each trouble of a real app gets a headline for as long as it lasts, and a busy app gets none."""

import asyncio
import random
from contextlib import suppress
from itertools import groupby

import pytest

from tests.actors.durable import test_runs
from tests.tools.dashboard.apps import Agent, record
from unknot import (
    SLA,
    Admission,
    Quota,
    Restart,
    SLALoadAssumptionUncertifiable,
    call_options,
    delegate,
    group,
    reserve,
    sleep,
    start,
    step,
    tell,
)
from unknot.dashboard.journals import merge
from unknot.storage.simulated import SimulatedStore

CALM = "No deadlock"


@pytest.fixture
def headlines(tmp_path):
    def headlines(scene, seconds=2, **settings):
        (run,) = merge([record(tmp_path / "j", scene, seconds=seconds, **settings)]).runs
        return [each for each, _ in groupby(moment.headline for moment in run.moments)]

    return headlines


async def fail_for_good(ref):
    for _ in range(20):
        with suppress(Exception):
            await ref.fail()


def test_an_actor_has_stopped_for_good_until_it_is_spawned_again(headlines):
    async def scene(cast):
        await cast.spawn("a/x", restart=Restart())
        await fail_for_good(cast.refs["a/x"])
        await asyncio.sleep(600)
        await cast.spawn("a/x")

    assert headlines(scene) == [CALM, "1 actor has stopped for good", CALM]


def test_a_hosted_actor_that_fails_is_started_again_and_gets_no_headline(headlines):
    async def scene(cast):
        domain = await cast.federation.domain("a")
        await domain.host(Agent, "agent", restart=Restart())
        await fail_for_good(domain.ref(Agent, "a/agent/ann"))
        await domain.ref(Agent, "a/agent/ann").answer()

    assert headlines(scene) == [CALM]


@pytest.mark.parametrize("address", ["a/x", "a/agent/ann"])
def test_calls_are_backed_up_until_their_queue_is_short(headlines, address):
    async def scene(cast):
        await cast.spawn("a/x")
        await cast.domains["a"].host(Agent, "agent")
        ref = cast.domains["a"].ref(Agent, address)
        await tell(ref.work, 5)
        for _ in range(513):
            await tell(ref.work, 0.05)

    seen = headlines(scene, 35)
    assert (seen[:2], seen[-1]) == ([CALM, "513 calls are backed up"], CALM)


def test_a_third_of_requests_are_refused_until_a_minute_after_the_last(headlines):
    async def scene(cast):
        await cast.spawn("a/x", admission=Admission())
        ref = cast.refs["a/x"]
        for _ in range(30):
            await ref.work(0.1)
        for deadline in [5, 5, 0.01] * 10:
            with suppress(SLALoadAssumptionUncertifiable):
                await delegate(ref.work, SLA(deadline))(0.1)

    seen = headlines(scene, 100)
    assert seen[-2:] == ["33% of requests to a/x are refused", CALM]


def test_a_quota_is_paused_and_refuses(headlines):
    async def scene(cast):
        domain = await cast.federation.domain("a")
        quota = await domain.spawn(lambda: Quota(per=60, requests=100), "llm")
        async with reserve(quota) as grant:
            grant.back_off(20)
        await asyncio.sleep(1)
        for _ in range(9):
            with suppress(SLALoadAssumptionUncertifiable), call_options(timeout=1):
                async with reserve(quota):
                    pass

    refused = "90% of requests to a/llm are refused"
    seen = headlines(scene, 100)
    assert (seen[:3], seen[-1]) == ([CALM, "1 quota is paused", refused], CALM)


def test_a_run_is_paused_until_it_is_cancelled(headlines, monkeypatch):
    arguments = iter(["first", "changed"])

    async def script(agent):
        await step("a", test_runs.work, next(arguments))
        await sleep(100)

    async def scene(cast):
        domain = await cast.federation.domain("a")
        await domain.host(test_runs.Agent, "agent", idle=1)
        run = await start(domain.ref(test_runs.Agent, "a/agent/ann").run)()
        await asyncio.sleep(130)
        await run.cancel()

    monkeypatch.setitem(test_runs.SCRIPTS, "main", script)
    assert headlines(scene, 10, store=SimulatedStore()) == [CALM, "1 run is paused", CALM]


def test_a_healthy_busy_app_stays_calm(headlines):
    """Bursts that soon clear, a wide pool, many hosted actors, and a group with promised queues."""
    chance = random.Random(1)

    async def scene(cast):
        await cast.spawn("a/bursts")
        await cast.spawn("a/pool", concurrency=100)
        await cast.spawn("a/one", "a/two", admission=Admission())
        domain, refs = cast.domains["a"], cast.refs
        await domain.host(Agent, "agent")
        for name in ["a/one", "a/two"] * 20:
            await refs[name].work(0.2)
        run = delegate(group([refs["a/one"], refs["a/two"]]).work, SLA(60))

        async def keep_calling(method, seconds):
            for _ in range(3):
                await method(seconds * chance.uniform(0.9, 1.1))

        async def bursts():
            for _ in range(4):
                await asyncio.gather(*(refs["a/bursts"].work(0.005) for _ in range(400)))
                await asyncio.sleep(3)

        await asyncio.gather(
            bursts(),
            *(keep_calling(refs["a/pool"].work, 5) for _ in range(180)),
            *(keep_calling(domain.ref(Agent, f"a/agent/{n // 2}").work, 5) for n in range(200)),
            *(keep_calling(run, 0.2) for _ in range(100)),
        )

    assert headlines(scene) == [CALM]
