"""Aborts and drains whose turns do not end, and calls that are held at the border."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import pytest

from tests.spread.cluster import simulated_cluster
from tests.world import passes
from unknot import (
    Actor,
    DeadlockError,
    DurableActor,
    Federation,
    Restart,
    reader,
    resumable,
    sleep,
    start,
    step,
)
from unknot.actors.api import aborts
from unknot.storage.simulated import SimulatedStore
from unknot.transport.inprocess import InProcessTransport

pytestmark = pytest.mark.virtual


@pytest.fixture
async def world(open_world):
    async with open_world() as world:
        yield world


class Stubborn(Actor):
    async def clean_up(self, seconds: float) -> None:
        try:
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(seconds)

    async def swallow(self, times: int) -> None:
        for _ in range(times):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(3600)

    async def fail(self) -> None:
        raise ValueError

    @reader
    async def read(self, seconds: float) -> None:
        await self.clean_up(seconds)


async def begin(world, call):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0.1)
    (wait,) = world.federation.snapshot().waits
    return task, wait.call_id


async def spawn(world):
    await world.spawn(Stubborn, "x")
    return world.ref(Stubborn, "x")


@pytest.mark.parametrize("method", ["clean_up", "read"])
@pytest.mark.parametrize("tool", ["abort", "drain"])
async def test_a_hung_clean_up_is_stuck_until_a_second_abort(world, caplog, tool, method):
    federation = world.federation
    task, call_id = await begin(world, getattr(await spawn(world), method)(3600))
    assert await federation.abort(call_id) if tool == "abort" else not await federation.drain()
    with pytest.raises(DeadlockError):
        await task
    await asyncio.sleep(2.1)
    (turn,) = federation.snapshot().stuck
    assert (turn.call_id, turn.cancelled) == (call_id, True)
    assert turn.awaits_at.endswith("in Stubborn.clean_up")
    assert f"({call_id}) has not ended" in caplog.text
    assert await federation.abort(call_id) is False
    await passes()
    assert federation.snapshot().stuck == []


async def test_an_abort_that_is_sent_twice_spares_a_sound_clean_up(world, caplog):
    federation = world.federation
    task, call_id = await begin(world, (await spawn(world)).clean_up(1))
    assert [await federation.abort(call_id) for _ in range(2)] == [True, False]
    await asyncio.gather(task, asyncio.sleep(0.9), return_exceptions=True)
    assert [actor.running for actor in federation.snapshot().actors] == [1]
    await asyncio.sleep(5)
    assert (federation.snapshot().stuck, "has not ended" in caplog.text) == ([], False)


async def test_a_drain_fails_another_processs_calls_that_are_held():
    transport, gate = InProcessTransport(), asyncio.Event()

    async def setup(domain):
        await domain.spawn(Stubborn, "x")
        await gate.wait()

    async with Federation(transport=transport) as one, Federation(transport=transport) as other:
        events = []
        one.subscribe(events.append)
        starting = asyncio.create_task(one.domain("a", setup=setup))
        ref = (await other.domain("b")).ref(Stubborn, "a/x")
        await asyncio.sleep(0.1)
        call = asyncio.ensure_future(ref.swallow(0))
        await asyncio.sleep(0.1)
        assert [wait.state for wait in one.snapshot().waits] == ["held"]
        await one.drain()
        await asyncio.sleep(0.1)
        gate.set()
        with pytest.raises(DeadlockError, match="drain") as raised:
            await call
        assert raised.value.started is False
        assert [each.calls for each in events if each.kind == "operator.drained"] == [1]
        await starting
        await ref.swallow(0)


@dataclass
class Count:
    value: int = 0


async def hang() -> None:
    await Stubborn.clean_up(None, 3600)


class Job(DurableActor[Count]):
    @resumable
    async def run(self, hangs: bool) -> None:
        await (step("hang", hang) if hangs else sleep(3600))

    async def add(self) -> None:
        self.state.value += 1


class Slow(SimulatedStore):
    seconds = 0

    async def commit(self, lease, changes):
        await asyncio.sleep(self.seconds)
        await super().commit(lease, changes)


async def test_a_drain_names_the_run_whose_step_hangs_and_not_the_one_that_sleeps():
    async with Federation(store=SimulatedStore()) as federation:
        domain = await federation.domain("a")
        for name, hangs in [("sleeps", False), ("hangs", True)]:
            await start((await domain.spawn(Job, name)).run)(hangs)
        await asyncio.sleep(1)
        (turn,), omitted = await aborts.drain(federation)
        assert (turn.address, turn.cancelled, omitted) == ("a/hangs", True, 0)
        assert await aborts.abort(federation, turn.call_id) == (True, False, [])


async def test_a_commit_outlives_every_abort_and_is_not_said_to_be_cancelled():
    store = Slow()
    async with Federation(store=store) as federation:
        job = await (await federation.domain("a")).spawn(Job, "job")
        store.seconds = 5
        call = asyncio.gather(job.add(), return_exceptions=True)
        await asyncio.sleep(0.1)
        (wait,) = federation.snapshot().waits
        for _ in range(2):
            (turn,) = (await aborts.abort(federation, wait.call_id)).unended
            assert (turn.cancelled, turn.waits_for) == (False, ("the store",))
        await asyncio.gather(call, asyncio.sleep(2))
        assert not (await aborts.abort(federation, wait.call_id)).was_found


async def stubborn_keys(shop):
    for name in range(8):
        await shop.spawn(Stubborn, f"x{name}", restart=Restart(limit=1))


async def test_a_clients_abort_says_that_the_turn_is_elsewhere_and_its_node_ends_it():
    async with simulated_cluster() as cluster:
        await cluster.start("a", stubborn_keys)
        ref = cluster.web.ref(Stubborn, "shop/x0")
        call = asyncio.gather(ref.clean_up(3600), return_exceptions=True)
        await asyncio.sleep(1)
        (wait,) = cluster.outside.snapshot().waits
        assert await aborts.abort(cluster.outside, wait.call_id) == (True, True, [])
        await asyncio.gather(call, asyncio.sleep(1))
        assert await aborts.abort(cluster.federations["a"], wait.call_id) == (True, False, [])
        await ref.swallow(0)


async def test_a_node_lists_as_stopped_only_the_actors_that_stay_so():
    async with simulated_cluster() as cluster:
        await cluster.start("a", stubborn_keys)
        refs = [cluster.web.ref(Stubborn, f"shop/x{name}") for name in range(8)]
        await asyncio.gather(*(ref.fail() for ref in refs * 3), return_exceptions=True)
        await cluster.start("b", stubborn_keys)
        await asyncio.sleep(10)
        answers = await asyncio.gather(*(ref.swallow(0) for ref in refs), return_exceptions=True)
        dead = {ref.address for ref, answer in zip(refs, answers, strict=True) if answer}
        assert {each.address for each in cluster.federations["a"].snapshot().failed} == dead
        assert 0 < len(dead) < 8
