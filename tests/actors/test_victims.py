"""Which call gives way, what follows if the knot is rebuilt, and the operator's tools."""

import asyncio
from contextlib import aclosing
from itertools import pairwise

import pytest

from tests.actors.cast import Cast, failures, outcomes
from unknot import Actor, DeadlockError, Recovery, RWLock, call_options


@pytest.mark.virtual
@pytest.mark.parametrize(("priority", "loser"), [(0, 1), (1, 0)])
async def test_the_lower_priority_gives_way_and_then_the_younger(open_world, priority, loser):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b)
        older = asyncio.ensure_future(a.run("to_b"))
        await asyncio.sleep(1)
        with call_options(priority=priority):
            results = await outcomes(older, b.run("to_a"))
        assert isinstance(results[loser], DeadlockError)
        assert results[1 - loser] == "ping"


async def test_calls_queued_behind_a_knot_are_not_failed(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b, c = await cast.spawn("a", "b", "c")
        cast.crossing(a, b)
        cast.scripts["behind"] = lambda me: a.run("bystander")
        with call_options(priority=5):
            knot = outcomes(a.run("to_b"), b.run("to_a"))
        assert await outcomes(c.run("behind"), b.run("too")) == ["bystander", "too"]
        assert len(failures(await knot)) == 1


@pytest.mark.virtual
async def test_a_call_that_queues_behind_a_knot_in_its_task_group_is_not_failed(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")

        async def read_and_ask():
            async with aclosing(b.items("item", 100)) as items:
                await anext(items)
                with pytest.raises(DeadlockError):
                    await b.run("in the knot")

        async def ask_later():
            await asyncio.sleep(1)
            with call_options(priority=-5):
                return await b.run("behind")

        @cast.script
        async def both(me):
            async with asyncio.TaskGroup() as group:
                group.create_task(read_and_ask())
                behind = group.create_task(ask_later())
            return behind.result()

        assert await a.run("both") == "behind"
        assert len(world.seen("deadlock.broken")) == 1


@pytest.mark.virtual
async def test_after_three_rounds_another_member_gives_way(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        rounds = []

        async def stubborn_b(other):
            while other is a:
                try:
                    with call_options(priority=-1):
                        return await a.run("ping")
                except DeadlockError:
                    rounds.append(None)
            return await b.run("ping")

        cast.crossing(a, b, stubborn_b)
        error, answer = await outcomes(a.run("to_b"), b.run("to_a"))
        assert (type(error), answer, len(rounds)) == (DeadlockError, "ping", 3)


@pytest.mark.virtual
async def test_a_knot_that_is_rebuilt_for_ever_is_escalated_and_paced(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.scripts["back"] = lambda me: a.run("ping")

        @cast.script
        async def insist(me):
            for _ in range(8):
                await outcomes(b.run("back"))

        await a.run("insist")
        times = [event.time for event in world.seen("deadlock.broken")]
        assert times[2] - times[0] < 0.1
        assert all(later - earlier >= 0.5 for earlier, later in pairwise(times[2:]))
        assert "call again" in world.seen("recovery.escalated")[0].reason


@pytest.mark.virtual
@pytest.mark.parametrize("mode", ["detect", "off"])
@pytest.mark.parametrize("tool", ["abort", "drain"])
async def test_an_operator_frees_a_knot_that_the_mode_leaves(open_world, mode, tool):
    async with open_world(recovery=Recovery(mode)) as world:
        cast, federation = Cast(world), world.federation
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b)
        running = outcomes(a.run("to_b"), b.run("to_a"))
        await asyncio.sleep(20)
        snapshot = federation.snapshot()
        queued = [wait for wait in snapshot.waits if wait.state == "queued"]
        assert {(wait.caller, wait.callee) for wait in queued} == {
            (a.address, b.address),
            (b.address, a.address),
        }
        assert (
            bool(snapshot.recoveries) == bool(world.seen("recovery.escalated")) == (mode != "off")
        )
        assert bool(world.seen("deadlock.detected")) == (mode != "off")
        if tool == "abort":
            assert await federation.abort(queued[0].call_id)
            assert not await federation.abort(queued[0].call_id)
        else:
            await federation.drain()
        errors = failures(await running)
        assert [type(error) for error in errors] == [DeadlockError] * (1 if tool == "abort" else 2)
        assert await a.run("still serving") == "still serving"


@pytest.mark.virtual
async def test_parallel_calls_that_each_give_way_are_not_taken_for_retries(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.scripts["back"] = lambda me: a.run("ping")

        @cast.script
        async def fan(me):
            await outcomes(*(b.run("back") for _ in range(8)))

        await a.run("fan")
        assert (len(world.seen("deadlock.broken")), world.seen("recovery.escalated")) == (8, [])


@pytest.mark.virtual
async def test_drain_frees_a_tick_that_waits_for_a_lock(open_world):
    lock = RWLock()

    class Ticking(Actor):
        async def on_start(self):
            self.every(10, self._tick)

        async def _tick(self):
            async with lock.write():
                pass

    async with open_world() as world, lock.write():
        await world.spawn(Ticking, "a")
        await asyncio.sleep(11)
        assert [wait.state for wait in world.federation.snapshot().waits] == ["lock"]
        await world.federation.drain()
        assert world.federation.snapshot().waits == []
