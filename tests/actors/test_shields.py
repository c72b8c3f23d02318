"""What outlives the block or turn that made it: shielded calls, and streams."""

import asyncio
from contextlib import nullcontext

import pytest

from tests.actors.puppet import Puppet, Stage
from unknot import DeadlineExceeded, HopLimitExceeded, call_options, stop

pytestmark = pytest.mark.virtual


async def _later(call):
    task = asyncio.create_task(call)
    await asyncio.sleep(0.1)
    await asyncio.shield(task)


async def _in_a_group(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call)


SHIELDS = {
    "direct": asyncio.shield,
    "of a running task": _later,
    "around gather": lambda call: asyncio.shield(asyncio.gather(call)),
    "around a task group": lambda call: asyncio.shield(_in_a_group(call)),
    "inside gather": lambda call: asyncio.gather(asyncio.shield(call)),
    "inside wait_for": lambda call: asyncio.wait_for(asyncio.shield(call), 0.5),
}


async def _fail_soon():
    await asyncio.sleep(0.6)
    raise ValueError("a sibling failed")


@pytest.mark.parametrize("ending", ["cancelled", "timeout", "sibling", "background"])
@pytest.mark.parametrize("shield", SHIELDS.values(), ids=SHIELDS)
async def test_a_shielded_call_outlives_its_turn_and_a_bare_one_does_not(
    open_world, shield, ending
):
    async with open_world() as world:
        stage = Stage(world)
        a, b, c = [await stage.spawn(name) for name in "abc"]

        @stage.script
        async def commit(actor):
            await asyncio.sleep(2)
            stage.log.append("committed")

        async def work():
            bare = asyncio.create_task(c.run("hold"))
            async with asyncio.timeout(0.6 if ending == "timeout" else None):
                siblings = [_fail_soon()] if ending == "sibling" else []
                await asyncio.gather(shield(b.run("commit")), *siblings)
            await bare

        @stage.script
        async def handle(actor):
            await work() if ending != "background" else actor.start_soon(work)

        request = asyncio.create_task(a.run("handle"))
        await asyncio.sleep(1)
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)
        if ending == "background":
            await stop(a)
        await asyncio.sleep(2)
        assert stage.log[-2:] == ["cancelled", "committed"]


async def _two_calls(ref):
    return [await ref.run("slow"), await ref.run("slow")]


async def _late_call(ref):
    await asyncio.sleep(1.5)
    return [await ref.run("slow")]


async def _two_at_once(ref):
    return await asyncio.gather(ref.run("slow"), ref.run("slow"))


async def _read(items):
    return [item async for item in items]


@pytest.mark.parametrize(
    ("work", "ending", "result"),
    [
        (_two_calls, "cancelled", ["slept"] * 2),
        (_two_calls, "wait_for", ["slept"] * 2),
        (_late_call, "cancelled", ["slept"]),
        (_two_at_once, "wait_for", ["slept"] * 2),
        (lambda ref: _read(ref.count(1, then="slow")), "cancelled", [0]),
    ],
)
async def test_a_shield_holds_while_its_turn_cleans_up(open_world, work, ending, result):
    async with open_world() as world:
        stage = Stage(world)
        a, b = await stage.spawn("a"), await stage.spawn("b")
        stage.scripts["slow"] = lambda _: asyncio.sleep(2, "slept")
        shielded = []

        @stage.script
        async def handle(actor):
            shielded.append(asyncio.create_task(work(b)))
            timeout = 0.5 if ending == "wait_for" else None
            try:
                await asyncio.wait_for(asyncio.shield(shielded[0]), timeout)
            finally:
                await asyncio.sleep(2)

        request = asyncio.create_task(a.run("handle"))
        await asyncio.sleep(1)
        if ending == "cancelled":
            request.cancel()
        await asyncio.gather(request, return_exceptions=True)
        assert await shielded[0] == result


async def test_a_stream_that_a_shielded_task_reads_on_outlives_the_turn_that_opened_it(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a, b = await stage.spawn("a"), await stage.spawn("b")
        stage.scripts["slow"] = lambda _: asyncio.sleep(2)
        shielded = []

        @stage.script
        async def handle(actor):
            items = b.count(2, then="slow")
            await anext(items)
            shielded.append(asyncio.create_task(_read(items)))
            await asyncio.wait_for(asyncio.shield(shielded[0]), 1)

        await asyncio.gather(a.run("handle"), return_exceptions=True)
        assert await shielded[0] == [1]


async def test_a_shielded_call_is_still_bound_by_its_deadline(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a, b = await stage.spawn("a"), await stage.spawn("b")
        shielded = []

        @stage.script
        async def handle(actor):
            shielded.append(asyncio.create_task(b.run("hold")))
            await asyncio.shield(shielded[0])

        with call_options(timeout=5):
            request = asyncio.create_task(a.run("handle"))
        await asyncio.sleep(1)
        request.cancel()
        with pytest.raises(DeadlineExceeded):
            await shielded[0]
        assert asyncio.get_running_loop().time() == 5


@pytest.mark.parametrize(
    ("made", "read", "ends"), [(5, None, 5), (None, 3, 3), (5, 3, 3), (2, 9, 2)]
)
async def test_a_stream_keeps_the_timeout_under_which_it_was_made(open_world, made, read, ends):
    def under(timeout):
        return call_options(timeout=timeout) if timeout else nullcontext()

    async with open_world() as world:
        a = await Stage(world).spawn("a")
        with under(made):
            items = a.count(1, then="hold")
        with under(read), pytest.raises(DeadlineExceeded):
            [item async for item in items]
        assert asyncio.get_running_loop().time() == ends


async def test_a_stream_keeps_its_hop_limit_and_leaks_it_to_no_other_call(open_world):
    async with open_world() as world:
        stage = Stage(world)
        a, _ = await stage.spawn("a"), await stage.spawn("b")
        stage.scripts["out"] = lambda _: world.ref(Puppet, "c").run("x")
        await stage.spawn("c")
        with call_options(max_hops=1):
            items = a.count(1, then="out")
        assert await anext(items) == 0
        assert await world.ref(Puppet, "b").run("out") == "x"
        with pytest.raises(HopLimitExceeded):
            await anext(items)
