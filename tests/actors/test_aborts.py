"""Aborts and drains whose turns do not end, and calls that are held at the border."""

import asyncio
from contextlib import suppress

import pytest

from tests.world import passes
from unknot import Actor, DeadlockError, Federation, reader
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
