import asyncio
import threading

import anyio
import pytest

from tests.facade.bridges.agent_libraries import Gate, Host, eventually
from unknot import ActorStopped, DeadlineExceeded, DeadlockError, Recovery, call_options
from unknot.bridges import from_thread, tools


async def test_a_thread_calls_with_arguments_outside_any_turn(open_world):
    async with open_world() as world:
        a = await world.spawn(Host, "a")
        answer = await asyncio.to_thread(from_thread, world.ref(Host, "a").advise, topic="threads")
    assert answer == f"{a.address} on threads"
    with pytest.raises(ActorStopped, match="has shut down"):
        await asyncio.to_thread(from_thread, a.advise)


async def test_a_refs_method_raises_its_deadlock_at_once(open_world):
    async with open_world(recovery=Recovery(grace=3600.0)) as world:
        a = await world.spawn(lambda: Host(lambda: asyncio.to_thread(from_thread, a.advise)), "a")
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
        a = await world.spawn(lambda: Host(lambda: asyncio.to_thread(blocked)), "a")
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
        a = await world.spawn(lambda: Host(work), "a")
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
        a = await world.spawn(lambda: Host(lambda: asyncio.to_thread(late)), "a")
        turn = asyncio.ensure_future(a.work())
        await eventually(started.is_set)
        turn.cancel()
        await a.advise()
        go_on.set()
        await eventually(lambda: ended)
    assert gate.log == []


async def test_misuse_is_named(open_world):
    async with open_world() as world:
        a = await world.spawn(Host, "a")
        for method in (a.advise, *tools(a, only=["advise"])):
            with pytest.raises(RuntimeError, match=r"own thread.*use `await advise\(...\)`"):
                from_thread(method)
        with pytest.raises(TypeError, match="not yet called"):
            await asyncio.to_thread(from_thread, a.advise())
