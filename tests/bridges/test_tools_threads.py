import asyncio
import threading
from contextlib import suppress
from functools import partial

import anyio
import pytest

from tests.bridges.agent_libraries import Gate, Runner, eventually
from unknot import ActorStopped, DeadlineExceeded, DeadlockError, Recovery, call_options
from unknot.bridges import from_thread, tools


async def test_a_thread_calls_with_arguments_outside_any_turn(open_world):
    async with open_world() as world:
        a = await world.spawn(Runner, "a")
        answer = await asyncio.to_thread(
            from_thread, world.ref(Runner, "a").advise, topic="threads"
        )
    assert answer == f"{a.address} on threads"
    with pytest.raises(ActorStopped, match="has shut down"):
        await asyncio.to_thread(from_thread, a.advise)


async def test_a_refs_method_raises_its_deadlock_at_once(open_world):
    async with open_world(recovery=Recovery(grace=3600.0)) as world:
        a = await world.spawn(lambda: Runner(lambda: asyncio.to_thread(from_thread, a.advise)), "a")
        with pytest.raises(DeadlockError):
            await a.work()


async def test_the_chains_deadline_frees_the_thread(open_world):
    gate, ended = Gate(), []

    def blocked():
        try:
            from_thread(world.ref(Gate, "gate").enter)
        except (DeadlineExceeded, asyncio.CancelledError) as error:
            ended.append(error)
            raise  # the callee's timer may ring first

    async with open_world() as world:
        await world.spawn(lambda: gate, "gate")
        a = await world.spawn(lambda: Runner(lambda: asyncio.to_thread(blocked)), "a")
        with pytest.raises(DeadlineExceeded), call_options(timeout=0.2):
            await a.work()
        await eventually(lambda: ended and len(gate.log) != 1)


async def test_a_turn_that_cannot_unwind_before_its_thread_can_be_cancelled(open_world):
    gate = Gate()

    async def work():
        async with anyio.create_task_group() as group:  # which waits for a thread, come what may
            group.start_soon(anyio.to_thread.run_sync, from_thread, world.ref(Gate, "gate").enter)

    async with open_world() as world:
        await world.spawn(lambda: gate, "gate")
        a = await world.spawn(lambda: Runner(work), "a")
        turn = asyncio.ensure_future(a.work())
        await eventually(lambda: gate.log)
        turn.cancel()
        assert await a.advise() == f"{a.address} on it"
        await eventually(lambda: gate.log == ["entered", "cancelled"])


async def test_a_thread_whose_turn_was_cancelled_makes_no_further_call(open_world):
    gate, ended = Gate(), []
    started, go_on = threading.Event(), threading.Event()

    def late():
        started.set()
        go_on.wait(30)
        try:
            from_thread(world.ref(Gate, "gate").enter)
        except asyncio.CancelledError:
            ended.append("cancelled")

    async with open_world() as world:
        await world.spawn(lambda: gate, "gate")
        a = await world.spawn(lambda: Runner(lambda: asyncio.to_thread(late)), "a")
        turn = asyncio.ensure_future(a.work())
        await eventually(started.is_set)
        turn.cancel()
        await a.advise()
        go_on.set()
        await eventually(lambda: ended)
    assert gate.log == []


async def under_asyncio_timeout(run, expire):
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            expire.append(lambda: timeout.reschedule(0))
            await run()


async def under_anyio_scope(run, expire):
    with anyio.CancelScope() as scope:
        expire.append(scope.cancel)
        await run()


async def in_a_task(run, expire):
    async def under_an_idle_scope():  # anyio gives the thread this scope, in place of its own
        with anyio.CancelScope():
            await run()

    task = asyncio.create_task(under_an_idle_scope())
    expire.append(task.cancel)
    await asyncio.wait([task])


@pytest.mark.parametrize("abandon", [False, True], ids=["awaited", "abandoned"])
@pytest.mark.parametrize("give_up", [under_asyncio_timeout, under_anyio_scope, in_a_task])
async def test_a_call_ends_when_a_live_turn_gives_up_on_its_thread(open_world, give_up, abandon):
    gate, expire = Gate(), []

    async def work():
        call = partial(from_thread, world.ref(Gate, "gate").enter)
        await give_up(partial(anyio.to_thread.run_sync, call, abandon_on_cancel=abandon), expire)
        await eventually(lambda: "cancelled" in gate.log)

    async with open_world() as world, asyncio.timeout(30):
        await world.spawn(lambda: gate, "gate")
        a = await world.spawn(lambda: Runner(work), "a")
        turn = asyncio.ensure_future(a.work())
        await eventually(lambda: gate.log)
        expire[0]()
        await turn
    assert gate.log == ["entered", "cancelled"]


@pytest.mark.parametrize("give_up", [under_asyncio_timeout, under_anyio_scope, in_a_task])
async def test_a_thread_that_was_given_up_on_makes_no_further_call(open_world, give_up):
    gate, expire = Gate(), []
    started, go_on = threading.Event(), threading.Event()
    gate.opened.set()

    def late():
        started.set()
        go_on.wait(30)
        from_thread(world.ref(Gate, "gate").enter)

    async with open_world() as world:
        await world.spawn(lambda: gate, "gate")
        run = partial(anyio.to_thread.run_sync, late)
        a = await world.spawn(lambda: Runner(lambda: give_up(run, expire)), "a", concurrency=2)
        turn = asyncio.ensure_future(a.work())
        await eventually(started.is_set)
        expire[0]()
        await a.advise()
        go_on.set()
        await turn
    assert gate.log == []


async def test_a_cancelled_task_can_clean_up_through_a_thread(open_world):
    answers = []

    async def clean_up():
        with anyio.CancelScope():
            try:
                asyncio.current_task().cancel()
                await asyncio.Event().wait()
            finally:
                answers.append(await anyio.to_thread.run_sync(from_thread, a.advise))

    async with open_world() as world:
        a = await world.spawn(Runner, "a")
        await asyncio.wait([asyncio.create_task(clean_up())])
    assert answers == [f"{a.address} on it"]


async def test_misuse_is_named(open_world):
    async with open_world() as world:
        a = await world.spawn(Runner, "a")
        for method in (a.advise, *tools(a, only=["advise"])):
            with pytest.raises(RuntimeError, match=r"own thread.*use `await advise\(...\)`"):
                from_thread(method)
        with pytest.raises(TypeError, match="not yet called"):
            await asyncio.to_thread(from_thread, a.advise())
