"""Which ways of awaiting a call make a certain wait, and which a presumed one."""

import asyncio

import anyio
import pytest

from tests.actors.cast import Cast, outcomes
from unknot import DeadlockError, Recovery


async def _awaited_task(call):
    return await asyncio.create_task(call)


async def _asyncio_group(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call)


async def _anyio_group(call):
    async with anyio.create_task_group() as group:
        group.start_soon(_awaited_task, call)
        await asyncio.Event().wait()


async def _wait(call, **how):
    (task,), _ = await asyncio.wait([asyncio.create_task(call)], **how)
    return task.result()


async def _nested(call):
    await asyncio.gather(asyncio.wait_for(asyncio.shield(_asyncio_group(call)), 1000))


CERTAIN = {
    "direct": lambda call: call,
    "gather": asyncio.gather,
    "task": _awaited_task,
    "asyncio group": _asyncio_group,
    "anyio group": _anyio_group,
    "wait_for": lambda call: asyncio.wait_for(call, 1000),
    "shield": asyncio.shield,
    "wait for all": _wait,
    "nested": _nested,
}


async def _through_an_event(call):
    done = asyncio.Event()
    task = asyncio.create_task(call)
    task.add_done_callback(lambda _: done.set())
    await done.wait()
    return task.result()


PRESUMED = {
    "first completed": lambda call: _wait(call, return_when=asyncio.FIRST_COMPLETED),
    "event": _through_an_event,
}


async def _time_to_break(world, join):
    cast = Cast(world)
    a, b = await cast.spawn("a", "b")
    cast.scripts.update(out=lambda me: join(b.run("back")), back=lambda me: a.run("ping"))
    with pytest.raises((DeadlockError, ExceptionGroup)):
        await a.run("out")
    return world.seen("deadlock.broken")[0].time


@pytest.mark.virtual
@pytest.mark.parametrize("join", CERTAIN.values(), ids=CERTAIN)
async def test_a_certain_wait_is_broken_at_once(open_world, join):
    async with open_world() as world:
        start = asyncio.get_running_loop().time()
        assert await _time_to_break(world, join) - start == pytest.approx(0.002)


@pytest.mark.virtual
@pytest.mark.parametrize("join", PRESUMED.values(), ids=PRESUMED)
async def test_a_presumed_wait_is_reported_at_once_and_broken_after_grace(open_world, join):
    async with open_world(recovery=Recovery(grace=10.0)) as world:
        start = asyncio.get_running_loop().time()
        assert 10.0 <= await _time_to_break(world, join) - start <= 10.6
        (detected,) = world.seen("deadlock.detected")
        assert not detected.certain
        assert detected.time - start < 0.01


@pytest.mark.virtual
@pytest.mark.parametrize("how", ["task", "start_soon"])
async def test_a_call_that_the_turn_never_joins_is_not_failed(open_world, how):
    async with open_world(recovery=Recovery(grace=None if how == "task" else 1.0)) as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        tasks = []
        cast.scripts["back"] = lambda me: a.run("ping")

        @cast.script
        async def out(me):
            if how == "task":
                tasks.append(asyncio.create_task(b.run("back")))
            else:
                me.start_soon(b.run, "back")
            await asyncio.sleep(100)

        await a.run("out")
        await asyncio.sleep(1)
        assert ("a", "ping") in cast.ran
        assert not world.seen("deadlock.broken")
        assert bool(world.seen("deadlock.detected")) == (how == "task")


@pytest.mark.virtual
async def test_a_wait_that_cannot_be_seen_into_is_reported_and_never_aborted(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.scripts.update(out=lambda me: b.run("slow"), slow=lambda me: asyncio.sleep(100))
        assert await outcomes(a.run("out"), a.run("ping")) == [None, "ping"]
        (stalled,) = world.events
        assert (stalled.kind, stalled.address) == ("turn.stalled", world.address("b"))
        assert 30 <= stalled.seconds <= 30.6
