"""Which calls enter a reentrant actor as call-backs."""

import asyncio

import pytest

from tests.actors.puppet import Stage
from tests.world import passes, until
from unknot import Actor, DeadlockError, Federation, tell
from unknot.transport.nats import NatsTransport


async def test_a_call_of_the_same_chain_that_is_no_call_back_queues(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a", reentrant=True)
        b, desk = await stage.spawn("b"), await stage.spawn("desk")

        @stage.script
        async def serve(actor):
            first = asyncio.create_task(a.run("out"))
            await until(lambda: "hold" in stage.log)
            second = asyncio.create_task(a.run("sibling"))
            await passes()
            stage.log.append("opened")
            stage.gate.set()
            await asyncio.gather(first, second)

        stage.scripts.update(out=lambda _: b.run("hold"))
        await desk.run("serve")
        assert stage.log[-2:] == ["opened", "sibling"]


async def test_a_knot_through_a_sibling_is_broken(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a", reentrant=True)
        b, desk = await stage.spawn("b"), await stage.spawn("desk")

        async def cross(other):
            await until(lambda: {"left", "right"} <= set(stage.log))
            await other.run("leaf")

        @stage.script
        async def serve(actor):
            ends = await asyncio.gather(a.run("left"), b.run("right"), return_exceptions=True)
            return sum(isinstance(end, DeadlockError) for end in ends)

        stage.scripts.update(left=lambda _: cross(b), right=lambda _: cross(a))
        assert await desk.run("serve") == 1


@pytest.mark.parametrize("how", ["own tell", "callee's tell", "own call", "callee's call"])
async def test_what_follows_from_an_ended_call_queues(open_world, how):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a", reentrant=True)
        b, c = await stage.spawn("b"), await stage.spawn("c")
        go, left = asyncio.Event(), []

        async def late(actor):
            await go.wait()
            stage.log.append("sent")
            await a.run("back")

        @stage.script
        async def leave(actor):
            left.append(asyncio.create_task(late(actor)))

        def begin():
            return tell(c.run, "late") if how.endswith("tell") else c.run("leave")

        @stage.script
        async def middle(actor):
            if how.startswith("callee"):
                await begin()
            go.set()
            await until(lambda: "sent" in stage.log)
            await passes()

        @stage.script
        async def out(actor):
            if how.startswith("own"):
                await begin()
            await b.run("middle")
            stage.log.append("ended")

        stage.scripts.update(late=late)
        await a.run("out")
        await until(lambda: "back" in stage.log)
        await asyncio.gather(*left)
        assert stage.log[-2:] == ["ended", "back"]


async def test_a_child_that_starts_can_call_its_spawner_back(open_world):
    class Parent(Actor):
        async def grow(self) -> None:
            await self.domain.spawn(lambda: Child(self.ref(Parent, self.address)), "child")

        async def name(self) -> str:
            return "ann"

    class Child(Actor):
        def __init__(self, parent):
            self.parent = parent

        async def on_start(self):
            names.append(await self.parent.name())

    names = []
    async with open_world() as world:
        await (await world.spawn(Parent, "parent", reentrant=True)).grow()
    assert names == ["ann"]


@pytest.mark.one_loop
async def test_a_call_back_enters_from_another_node(nats_server):
    class Relay(Actor):
        async def relay(self, path: list[str]) -> int:
            return 1 + await self.ref(Relay, path[0]).relay(path[1:]) if path else 0

    def node():
        return Federation(transport=NatsTransport(nats_server.url, dead_after=30))

    async with node() as east, node() as west:
        first = await (await east.domain("east")).spawn(Relay, "a", reentrant=True)
        await (await west.domain("west")).spawn(Relay, "b", reentrant=True)
        assert await first.relay(["west/b", "east/a"] * 2) == 4
