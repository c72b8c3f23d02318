"""Order, mailboxes, streams, chains and cancellation."""

import asyncio
import contextvars
import sys

import anyio
import pytest

from tests.actors.puppet import Stage
from tests.world import passes, until
from unknot import DeadlineExceeded, HopLimitExceeded, RemoteError, RWLock, call_options, tell


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_calls_and_tells_start_in_order(open_world, concurrency):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a", mailbox=2, concurrency=concurrency)
        names = [str(index) for index in range(200)]
        sent = [tell(a.run, name) if int(name) % 3 else a.run(name) for name in names]
        await asyncio.gather(*sent, a.run("last"))
        assert stage.log == [*names, "last"]


async def test_slots_and_mailbox_are_bounded(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a", concurrency=2, mailbox=1)
        for name in ("hold", "hold", "queued"):
            await tell(a.run, name)
        dropped, kept = (asyncio.create_task(tell(a.run, name)) for name in ("dropped", "kept"))
        await passes()
        assert (stage.log, dropped.done(), kept.done()) == (["hold", "hold"], False, False)
        dropped.cancel()
        await passes()
        stage.gate.set()
        await kept
        await a.run("last")
        assert stage.log[2:] == ["queued", "kept", "last"]


async def test_reentrancy_lets_in_only_the_waiting_chain(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a, b = await stage.spawn("a", reentrant=True), await stage.spawn("b")

        async def back(actor):
            await stage.gate.wait()
            return await a.run("own")

        stage.scripts.update(out=lambda _: b.run("back"), back=back)
        both = asyncio.gather(a.run("out"), a.run("other"))
        await passes()
        stage.gate.set()
        assert await both == ["own", "other"]
        assert stage.log == ["out", "back", "own", "other"]


@pytest.mark.parametrize("send", [lambda method, name: method(name), tell], ids=["call", "tell"])
async def test_endless_handoff_meets_the_hop_limit(open_world, send):
    async with open_world() as world:
        stage = Stage(world)
        a, b = await stage.spawn("a", reentrant=True), await stage.spawn("b", reentrant=True)
        stage.scripts.update(ping=lambda _: send(b.run, "pong"), pong=lambda _: send(a.run, "ping"))
        await tell(a.run, "ping")
        await until(lambda: world.seen("call.lost"))
        [lost] = world.seen("call.lost")
        first, second = (f"{world.address(name)}.run" for name in "ab")
        assert f"repeating {first} -> {second} -> {first}" in lost.error
        assert (lost.error_type, len(stage.log)) == ("HopLimitExceeded", 128)


async def test_hop_limit_is_set_lifted_and_left_behind(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a", reentrant=True)

        @stage.script
        async def dive(actor):
            return await a.run("dive") if len(stage.log) < 200 else "bottom"

        @stage.script
        async def fresh(actor):
            with call_options(new_chain=True):
                await tell(a.run, "free")

        with call_options(max_hops=3), pytest.raises(HopLimitExceeded) as caught:
            await a.run("dive")
        assert (len(stage.log), caught.value.started) == (3, True)
        with call_options(max_hops=None):
            assert await a.run("dive") == "bottom"
        with call_options(max_hops=1):
            await a.run("fresh")
        await until(lambda: "free" in stage.log)


async def by_options(call):
    with call_options(timeout=1), pytest.raises(DeadlineExceeded):
        await call()


async def by_timeout(call):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await call()


async def by_wait_for(call):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call(), 1)


async def by_anyio_scope(call):
    with anyio.move_on_after(1):
        await call()


async def by_anyio_group(call):
    async with anyio.create_task_group() as group:
        group.start_soon(call)
        await anyio.sleep(1)
        group.cancel_scope.cancel()


@pytest.mark.virtual
@pytest.mark.parametrize(
    "give_up", [by_options, by_timeout, by_wait_for, by_anyio_scope, by_anyio_group]
)
async def test_giving_up_reaches_every_level(open_world, give_up):
    async with open_world() as world:
        stage = Stage(world)
        a, b, c = [await stage.spawn(name) for name in "abc"]
        stage.scripts.update(
            top=lambda _: b.run("middle"),
            middle=lambda _: asyncio.gather(c.run("hold"), c.run("queued")),
        )
        await give_up(lambda: a.run("top"))
        await passes()
        assert stage.log == ["top", "middle", "hold", "cancelled"]
        assert [await ref.run("free") for ref in (a, b, c)] == ["free"] * 3
        assert not world.seen("call.lost")


@pytest.mark.virtual
async def test_a_deadline_that_escapes_a_handler_keeps_its_type(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a, b = await stage.spawn("a"), await stage.spawn("b")

        @stage.script
        async def hurry(actor):
            with call_options(timeout=0):
                await b.run("never")

        with pytest.raises(DeadlineExceeded, match="never started") as caught:
            await a.run("hurry")
        assert (caught.value.started, stage.log) == (True, ["hurry"])


@pytest.mark.virtual
async def test_an_inner_timeout_extends_no_outer_one(open_world):
    async with open_world() as world:
        a = await Stage(world).spawn("a")
        with call_options(timeout=1), call_options(timeout=9), pytest.raises(DeadlineExceeded):
            await a.run("hold")
        assert asyncio.get_running_loop().time() == 1


@pytest.mark.parametrize("ending", ["fail", "return"])
async def test_open_calls_are_cancelled_only_if_their_turn_fails(open_world, ending):
    async with open_world() as world:
        stage, tasks = Stage(world), []
        a, b = await stage.spawn("a"), await stage.spawn("b")

        @stage.script
        async def leave(actor):
            tasks.append(asyncio.create_task(b.run("hold")))
            await passes()
            await actor.run(ending)

        await asyncio.gather(a.run("leave"), return_exceptions=True)
        await passes()
        stage.gate.set()
        await asyncio.wait(tasks)
        assert tasks[0].cancelled() == ("cancelled" in stage.log) == (ending == "fail")


async def test_a_lost_error_is_logged_and_published(open_world, caplog):
    async with open_world() as world:
        await tell((await Stage(world).spawn("a")).run, "fail")
        await passes()
        [lost] = world.seen("call.lost")
        assert (lost.address, lost.error) == (world.address("a"), "boom")
        assert 'raise ValueError("boom")' in caplog.text


async def test_a_turn_leaves_nothing_to_the_next(open_world):
    async with open_world() as world:
        stage, tasks = Stage(world), []
        a = await stage.spawn("a")
        variable = contextvars.ContextVar("variable", default="clean")

        @stage.script
        async def soil(actor):
            variable.set("soiled")

        @stage.script
        async def keep_task(actor):
            tasks.append(asyncio.current_task())

        @stage.script
        async def cancel_own(actor):
            asyncio.current_task().cancel()

        @stage.script
        async def look(actor):
            for task in tasks:
                task.cancel()
            await passes(3)
            return variable.get()

        variable.set("the caller's")
        for script in ("soil", "keep_task", "cancel_own"):
            assert await asyncio.gather(a.run(script), a.run("look")) == [None, "clean"]


async def test_turns_that_leave_no_trace_share_a_task(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a")

        @stage.script
        async def number_task(actor):
            return hash(asyncio.current_task())

        assert len(set(await asyncio.gather(*(a.run("number_task") for _ in range(50))))) == 1


async def test_a_handlers_own_cancellation_does_not_cancel_the_caller(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a")

        @stage.script
        async def quit(actor):
            raise asyncio.CancelledError

        with pytest.raises(RemoteError) as caught:
            await a.run("quit")
        assert (caught.value.type_name, caught.value.started) == ("CancelledError", True)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
@pytest.mark.virtual
async def test_eager_task_factory(open_world):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    async with open_world() as world:
        stage = Stage(world)
        a, b = await stage.spawn("a"), await stage.spawn("b")
        stage.scripts["fan"] = lambda _: asyncio.gather(b.run("x"), b.run("y"))
        call = asyncio.create_task(a.run("fan"))
        assert stage.log == []
        assert await call == ["x", "y"]


async def test_a_stream_gives_every_item_and_then_its_error(open_world):
    async with open_world() as world:
        a = await Stage(world).spawn("a")
        assert [item async for item in a.count(100)] == list(range(100))
        stream = a.count(2, then="fail")
        assert [await anext(stream), await anext(stream)] == [0, 1]
        with pytest.raises(ValueError, match="boom"):
            await anext(stream)


@pytest.mark.parametrize("how", ["break", "cancel"])
async def test_a_stream_is_bounded_and_closes_with_its_reader(open_world, how):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a")

        async def read():
            async for _ in a.count(10**9):
                await stage.gate.wait()
                break

        reader = asyncio.create_task(read())
        await passes(100)
        assert len(stage.log) == 16
        stage.gate.set() if how == "break" else reader.cancel()
        await a.run("next")
        assert stage.log[16:] == ["closed", "next"]


async def test_lock_shares_reads_and_survives_a_cancelled_writer():
    lock, order = RWLock(), []

    async def take(side):
        async with side():
            order.append(side.__name__)

    async with lock.read():
        await asyncio.create_task(take(lock.read))
        writer, reader = (asyncio.create_task(take(side)) for side in (lock.write, lock.read))
        await passes()
        assert order == ["read"]
        writer.cancel()
        await reader
        with pytest.raises(RuntimeError, match="upgrade"):
            await take(lock.write)
    await take(lock.write)
    assert order == ["read", "read", "write"]


def test_call_options_used_twice_names_the_cause():
    options = call_options(timeout=1)
    with options:
        pass
    with pytest.raises(RuntimeError, match="call it anew for each block"), options:
        pass


def test_call_options_as_a_decorator_is_refused_since_its_terms_would_be_lost():
    with pytest.raises(TypeError, match="no decorator"):

        @call_options(timeout=1)
        async def work(): ...


@pytest.mark.parametrize("side", ["read", "write"])
async def test_a_lock_block_used_twice_names_the_cause_and_holds_nothing(side):
    lock = RWLock()
    block = getattr(lock, side)()
    async with block:
        pass
    with pytest.raises(RuntimeError, match=rf"lock\.{side}\(\) has been used"):
        async with block:
            pass
    async with asyncio.timeout(1), lock.write():
        pass
