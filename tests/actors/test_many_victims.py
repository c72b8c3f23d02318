"""Knots that need many victims, and what is wrongly taken for one."""

import asyncio
from functools import partial
from unittest import mock

import pytest

from benchmarks import knots
from benchmarks.suites.contention import GROWING, POOLS
from tests.actors.cast import Cast, failures, outcomes
from unknot import DeadlockError, Recovery
from unknot.actors.waits.view import View
from unknot.testing import simulate


def nodes_read(program, size):
    """Counts work where a timed test could not. The program checks its own number of victims."""
    read, node = [], View.node

    def counting(view, *args):
        read.append(found := node(view, *args))
        return found

    with mock.patch.object(View, "node", counting):
        simulate(partial(program, size))
    return sum(1 + len(each.edges) for each in read if each is not None)


@pytest.mark.parametrize("name", [name for name in GROWING if "reentrant" not in name])
def test_four_times_the_victims_take_about_four_times_the_reading(name):
    assert nodes_read(GROWING[name], 100) <= 7 * nodes_read(GROWING[name], 25)


def test_a_full_pool_whose_holders_wait_on_nothing_is_never_walked():
    assert nodes_read(POOLS["two pools"], 50) == 0


@pytest.mark.parametrize("name", ["three pools", "three pools in three domains"])
def test_a_healthy_pool_behind_another_is_read_through_one_holder(name):
    assert nodes_read(POOLS[name], 80) <= 6 * nodes_read(POOLS[name], 20)


def test_a_knot_that_fills_a_large_pool_is_found():
    async def scenario(federation):
        a, b = [await federation.domain(name) for name in "ab"]
        pool = await a.spawn(knots.Member, "pool", concurrency=20)
        await b.spawn(knots.Member, "other", concurrency=20)
        calls = (pool.call_back_through("b/other") for _ in range(20))
        await asyncio.gather(*calls)
        return federation.snapshot().counters.deadlocks_broken

    assert simulate(scenario) == 1


async def _call_back(ref):
    await outcomes(ref.run("ping"))


@pytest.mark.virtual
@pytest.mark.parametrize("at_once", [20, 3])
async def test_grace_is_paid_once_for_all_the_victims(open_world, at_once):
    async with open_world(recovery=Recovery(grace=10.0)) as world:
        cast = Cast(world)
        boss, *workers = await cast.spawn("boss", *(f"w{i}" for i in range(20)))
        cast.scripts["job"] = lambda me: _call_back(boss)
        places, results = asyncio.Semaphore(at_once), asyncio.Queue()

        async def ask(worker):
            async with places:
                results.put_nowait(await worker.run("job"))

        @cast.script
        async def fan_out(me):
            tasks = [asyncio.create_task(ask(worker)) for worker in workers]
            for _ in tasks:
                await results.get()

        await boss.run("fan_out")
        times = [event.time for event in world.seen("deadlock.broken")]
        waited = times[0] - world.seen("deadlock.detected")[0].time
        assert (len(times), waited) == (20, pytest.approx(10, abs=0.01))
        assert times[-1] - times[0] < 1


@pytest.mark.virtual
async def test_asking_many_workers_once_each_is_no_retry_loop(open_world):
    async with open_world() as world:
        cast = Cast(world)
        boss, *workers = await cast.spawn("boss", *(f"w{i}" for i in range(20)))
        cast.scripts["job"] = lambda me: boss.run("ping")

        @cast.script
        async def poll(me):
            for worker in workers:
                assert failures(await outcomes(worker.run("job")))

        await boss.run("poll")
        times = [event.time for event in world.seen("deadlock.broken")]
        assert (len(times), world.seen("recovery.escalated")) == (20, [])
        assert times[-1] - times[0] < 0.1


async def _by_gather(one, two):
    await asyncio.gather(anext(one), anext(two))


async def _by_task_group(one, two):
    async with asyncio.TaskGroup() as group:
        for stream in (one, two):
            group.create_task(anext(stream))


async def _by_tasks_in_turn(one, two):
    for stream in (one, two):
        await asyncio.ensure_future(anext(stream))


@pytest.mark.virtual
@pytest.mark.parametrize("read", [_by_gather, _by_task_group, _by_tasks_in_turn])
async def test_a_turn_that_reads_two_streams_of_one_actor_in_step_is_in_a_knot(open_world, read):
    async with open_world() as world:
        cast = Cast(world)
        reader, writer = await cast.spawn("reader", "writer")

        @cast.script
        async def compare(me):
            await read(writer.items("one", 100), writer.items("two", 100))

        with pytest.raises((DeadlockError, ExceptionGroup)):
            async with asyncio.timeout(1):
                await reader.run("compare")
        assert len(world.seen("deadlock.broken")) == 1


@pytest.mark.virtual
async def test_a_stream_whose_last_reader_has_ended_is_presumed_to_wait_for_the_turn(open_world):
    async with open_world(recovery=Recovery(grace=5.0)) as world:
        cast = Cast(world)
        reader, writer = await cast.spawn("reader", "writer")

        @cast.script
        async def read_ahead(me):
            items = writer.items("one", 100)
            first = asyncio.ensure_future(anext(items))
            await asyncio.sleep(1)
            await first
            await writer.run("ping")

        with pytest.raises(DeadlockError):
            async with asyncio.timeout(7):
                await reader.run("read_ahead")
        assert not world.seen("deadlock.detected")[0].certain
