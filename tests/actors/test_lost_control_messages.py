import asyncio

import msgspec
import pytest

from tests.actors.cast import Cast, failures, outcomes
from tests.world import World
from unknot.transport.inprocess import InProcessTransport


class LosesTheFirstOfEachKind(InProcessTransport):
    def __init__(self):
        super().__init__()
        self.lost = set()

    async def attach(self, domain, receiver):
        link = await super().attach(domain, receiver)
        send = link.send_control

        def send_unless_first(peer, frame, topic):
            kind = (domain, msgspec.msgpack.decode(frame)[1][0])
            if kind in self.lost:
                send(peer, frame, topic)
            self.lost.add(kind)

        link.send_control = send_unless_first
        return link


async def test_a_knot_is_broken_though_its_first_messages_are_lost_and_nothing_follows():
    transport = LosesTheFirstOfEachKind()
    world = await World(across=True, transport=transport).__aenter__()
    try:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b)
        async with asyncio.timeout(30):
            assert len(failures(await outcomes(a.run("to_b"), b.run("to_a")))) == 1
        assert {kind for _, kind in transport.lost} >= {"Probe", "Claim", "Granted"}
        assert not world.seen("recovery.escalated")
    finally:
        await world.federation.__aexit__(None, None, None)


@pytest.mark.virtual
async def test_turns_that_poll_in_alternation_never_wait_at_once():
    async def poll(call, offset):
        task = asyncio.ensure_future(call)
        await asyncio.sleep(offset)
        for _ in range(200):
            await asyncio.wait([task], timeout=0.004)
            await asyncio.sleep(0.006)
        task.cancel()

    async with World(across=True) as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b, lambda other: poll(other.run("ping"), 0.005 * (other is a)))
        assert await outcomes(a.run("to_b"), b.run("to_a")) == [None, None]
        assert not world.seen("deadlock.broken")
