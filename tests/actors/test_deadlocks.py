"""Knots of every kind, inside one domain and across domains."""

import asyncio

import pytest

from tests.actors.cast import Agent, Cast, failures, outcomes
from tests.world import passes, until
from unknot import Actor, DeadlockError, Recovery, RWLock, call_options, stop, tell


@pytest.mark.parametrize("reentrant", [False, True])
async def test_a_call_back_through_three_actors(open_world, reentrant):
    async with open_world() as world:
        cast = Cast(world)
        (a,) = await cast.spawn("a", reentrant=reentrant)
        b, c = await cast.spawn("b", "c")
        errors = []
        cast.scripts.update(first=lambda me: b.run("second"), second=lambda me: c.run("third"))

        @cast.script
        async def third(me):
            try:
                return await a.run("back")
            except DeadlockError as error:
                errors.append(error)
                raise

        if reentrant:
            assert await a.run("first") == "back"
            assert world.events == []
            return
        with pytest.raises(DeadlockError) as escaped:
            await a.run("first")
        cycle = tuple(map(world.address, "abc"))
        assert (errors[0].cycle, errors[0].retryable, errors[0].started) == (cycle, False, False)
        assert (escaped.value.cycle, escaped.value.started) == (cycle, True)
        assert " -> ".join(f"{address}.run" for address in (*cycle, cycle[0])) in str(errors[0])
        assert ("a", "back") not in cast.ran
        (broken,) = world.seen("deadlock.broken")
        assert (broken.cycle, broken.victim) == (cycle, f"{cycle[0]}.run")


@pytest.mark.parametrize("reentrant", [False, True])
async def test_of_two_crossing_calls_exactly_one_fails(open_world, reentrant):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b", reentrant=reentrant)
        cast.crossing(a, b)
        results = await outcomes(a.run("to_b"), b.run("to_a"))
        (error,) = failures(results)
        assert isinstance(error, DeadlockError)
        assert error.retryable
        assert "ping" in results
        assert len(world.seen("deadlock.broken")) == 1


async def test_calling_oneself_fails_at_once_but_telling_does_not(open_world):
    class Selfish(Actor):
        told = False

        async def outer(self):
            await self.ref(Selfish, self.address).inner()

        async def tells(self):
            await tell(self.ref(Selfish, self.address).inner)

        async def inner(self):
            Selfish.told = True

    async with open_world(recovery=Recovery("off")) as world:
        await world.spawn(Selfish, "a")
        a = world.ref(Selfish, "a")
        with pytest.raises(DeadlockError, match=r"a\.outer called .*a\.inner") as caught:
            await a.outer()
        assert (caught.value.retryable, Selfish.told) == (False, False)
        await a.tells()
        await until(lambda: Selfish.told)


async def test_a_parallel_call_outside_the_cycle_is_spared(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b, c = await cast.spawn("a", "b", "c")
        broken = asyncio.Event()
        world.federation.subscribe(lambda event: event.kind == "deadlock.broken" and broken.set())
        cast.scripts.update(back=lambda me: a.run("ping"), slow=lambda me: broken.wait())

        @cast.script
        async def both(me):
            results = await outcomes(b.run("back"), c.run("slow"))
            return [type(result).__name__ for result in results]

        assert await a.run("both") == ["DeadlockError", "bool"]
        assert len(world.seen("deadlock.broken")) == 1


async def test_a_reply_on_its_way_is_no_wait(open_world):
    async with open_world(recovery=Recovery(probe_after=1e-9)) as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.scripts.update(ask=lambda me: b.run("reply"), next=lambda me: a.run("ping"))

        @cast.script
        async def reply(me):
            with call_options(new_chain=True):
                await tell(me.run, "next")

        for _ in range(50):
            await a.run("ask")
            await b.run("ping")
        assert cast.ran.count(("a", "ping")) == 50
        assert world.events == []


async def test_a_pool_that_calls_itself_loses_one_call(open_world):
    async with open_world() as world:
        cast = Cast(world)
        (pool,) = await cast.spawn("pool", concurrency=4)
        all_in = asyncio.Barrier(4)

        @cast.script
        async def parent(me):
            await all_in.wait()
            return await pool.run("child")

        results = await outcomes(*(pool.run("parent") for _ in range(4)))
        assert [type(error) for error in failures(results)] == [DeadlockError]
        assert results.count("child") == 3


@pytest.mark.virtual
async def test_a_cycle_through_a_pool_with_a_slot_that_will_free_is_no_deadlock(open_world):
    async with open_world() as world:
        cast = Cast(world)
        (pool,) = await cast.spawn("pool", concurrency=2)
        (b,) = await cast.spawn("b")
        cast.scripts.update(
            slow=lambda me: asyncio.sleep(10),
            out=lambda me: b.run("back"),
            back=lambda me: pool.run("ping"),
        )
        assert await outcomes(pool.run("slow"), pool.run("out")) == [None, "ping"]
        assert world.events == []


async def test_tells_into_each_others_full_mailboxes(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b", mailbox=1)
        filled = asyncio.Event()

        async def tell_when_full(other):
            await filled.wait()
            await tell(other.run, "told")

        cast.crossing(a, b, tell_when_full)
        running = outcomes(a.run("to_b"), b.run("to_a"))
        await until(lambda: len(cast.ran) == 2)
        await tell(a.run, "filler")
        await tell(b.run, "filler")
        filled.set()
        assert [type(error) for error in failures(await running)] == [DeadlockError]
        await passes()
        assert sorted(name for _, name in cast.ran[2:]) == ["filler", "filler", "told"]
        assert not world.seen("call.lost")


async def test_a_reader_that_calls_a_writer(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        lock = RWLock()

        @cast.script
        async def read(me):
            async with lock.read():
                return await b.run("write")

        @cast.script
        async def write(me):
            async with lock.write():
                return "written"

        with pytest.raises(DeadlockError, match=r"lock\.write") as caught:
            await a.run("read")
        assert set(caught.value.cycle) == {world.address("a"), world.address("b")}
        assert await b.run("write") == "written"
        assert len(world.seen("deadlock.broken")) == 1


async def test_readers_parked_behind_a_writer_that_gave_way_are_woken(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b, c = await cast.spawn("a", "b", "c")
        lock, writer_waits = RWLock(), asyncio.Event()

        @cast.script
        async def read_twice(me):
            async with lock.read():
                await writer_waits.wait()
                with call_options(priority=1):
                    return await c.run("read")

        @cast.script
        async def read(me):
            async with lock.read():
                return "read"

        @cast.script
        async def write(me):
            writer_waits.set()
            async with lock.write():
                pass

        first = asyncio.ensure_future(a.run("read_twice"))
        await passes()
        with pytest.raises(DeadlockError):
            await b.run("write")
        assert await first == "read"


@pytest.mark.virtual
async def test_sibling_tasks_that_take_a_lock_in_order_are_no_deadlock(open_world):
    async with open_world(recovery=Recovery(grace=0.5)) as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        lock = RWLock()
        cast.scripts["slow"] = lambda me: asyncio.sleep(0.2)

        async def locked_call():
            async with lock.write():
                await b.run("slow")

        cast.scripts["siblings"] = lambda me: outcomes(*(locked_call() for _ in range(5)))
        assert await a.run("siblings") == [None] * 5
        assert not world.seen("deadlock.detected")


async def test_a_lock_held_outside_any_actor_is_in_the_graph(open_world):
    async with open_world() as world:
        cast = Cast(world)
        (a,) = await cast.spawn("a")
        lock = RWLock()

        @cast.script
        async def write(me):
            async with lock.write():
                pass

        async with lock.read():
            with pytest.raises(DeadlockError):
                await (await world.domain_of("a")).ref(Agent, a.address).run("write")


async def test_a_stream_whose_writer_calls_its_reader(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.scripts["back"] = lambda me: a.run("ping")

        @cast.script
        async def read(me):
            return [item async for item in b.items("back", 3)]

        with pytest.raises(DeadlockError):
            await a.run("read")


@pytest.mark.parametrize("inside_a_turn", [True, False])
async def test_a_reader_that_calls_its_writer_once_the_buffer_is_full(open_world, inside_a_turn):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")

        @cast.script
        async def read(me):
            async for _ in b.items("item", 1000):
                await b.run("ping")

        with pytest.raises(DeadlockError):
            await (a.run("read") if inside_a_turn else read(None))
        assert await b.run("ping") == "ping"


async def test_an_on_start_that_calls_its_spawner(open_world):
    class Child(Actor):
        async def on_start(self):
            await self.ref(Agent, world.address("a")).run("ping")

    async with open_world() as world:
        cast = Cast(world)
        (a,) = await cast.spawn("a")
        cast.scripts["spawn"] = lambda me: world.spawn(Child, "child")
        with pytest.raises(DeadlockError, match=r"child\.on_start"):
            await a.run("spawn")


async def test_stopping_an_actor_whose_turn_calls_the_stopper(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b, lambda other: stop(b) if other is b else a.run("ping"))
        stopped, error = await outcomes(a.run("to_b"), b.run("to_a"))
        assert (stopped, type(error)) == (None, DeadlockError)


@pytest.mark.virtual
async def test_a_knot_with_nothing_to_withdraw_is_escalated(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b, stop)
        running = outcomes(a.run("to_b"), b.run("to_a"))
        await asyncio.sleep(1)
        assert "has started" in world.seen("recovery.escalated")[0].reason
        waits = world.federation.snapshot().waits
        assert await world.federation.abort(next(w.call_id for w in waits if w.state == "stopping"))
        assert len(failures(await running)) == 1


async def test_a_reader_that_has_left_its_stream_may_call_the_writer(open_world):
    async with open_world(recovery=Recovery(probe_after=1e-9)) as world:
        (b,) = await Cast(world).spawn("b")
        async for _ in b.items("item", 1000):
            await passes()
            break
        assert await b.run("ping") == "ping"
