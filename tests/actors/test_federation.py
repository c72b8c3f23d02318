"""Shutdown, the operator's tools, and bad settings."""

import asyncio
import re

import anyio
import pytest

import unknot
from tests.actors.puppet import Puppet, Stage
from tests.world import passes
from unknot import (
    Actor,
    ActorStopped,
    DeadlockError,
    Federation,
    InvalidCall,
    Restart,
    call_options,
    stop,
    tell,
)

pytestmark = pytest.mark.virtual


class Closing(Puppet):
    async def on_stop(self):
        await self.run(f"stop_{self.address[-1]}")


def now():
    return asyncio.get_running_loop().time()


async def test_shutdown_finishes_accepted_work_then_stops_newest_first(open_world):
    async with (world := open_world()):
        stage = Stage(world)
        a, b, _ = [await stage.spawn(name, Closing) for name in "abc"]
        stage.scripts["stop_b"] = lambda _: a.run("goodbye")

        @stage.script
        async def slow(actor):
            await asyncio.sleep(2)
            await tell(b.run, "passed on")

        await tell(a.run, "slow")
    assert stage.log == ["slow", "passed on", "stop_c", "stop_b", "goodbye", "stop_a"]
    assert now() < 2.1
    with pytest.raises(ActorStopped):
        await a.run("late")


async def test_shutdown_cancels_late_work_and_hung_hooks(open_world):
    async with (world := open_world(shutdown=2)):
        stage = Stage(world)
        await stage.spawn("a", Closing)
        b = await stage.spawn("b", Closing)
        stage.scripts["stop_b"] = Puppet.hold
        await tell(b.run, "hold")
    assert sorted(stage.log) == ["cancelled", "cancelled", "hold", "stop_a", "stop_b"]
    assert 4 <= now() < 4.1


@pytest.mark.parametrize("how", ["error", "asyncio", "anyio", "twice"])
async def test_a_failed_or_cancelled_body_leaves_no_task(how):
    stage, before = Stage(None), asyncio.all_tasks()

    async def main():
        with anyio.move_on_after(1 if how == "anyio" else None):
            async with Federation() as federation:
                a = await (await federation.domain("d")).spawn(lambda: Closing(stage), "a")
                await tell(a.run, "hold")
                if how == "error":
                    raise KeyError("bare")
                await asyncio.Event().wait()

    task = asyncio.create_task(main())
    for _ in range({"asyncio": 1, "twice": 2}.get(how, 0)):
        await asyncio.sleep(1)
        task.cancel()
    [outcome] = await asyncio.gather(task, return_exceptions=True)
    expected = {"error": KeyError, "anyio": type(None)}.get(how, asyncio.CancelledError)
    assert type(outcome) is expected
    assert stage.log == ["hold", "cancelled", "stop_a"][: 2 if how == "twice" else 3]
    assert asyncio.all_tasks() == before


async def test_an_idle_federation_has_no_timer_or_task(open_world):
    async with open_world() as world:
        a = await Stage(world).spawn("a")
        with call_options(timeout=100):
            await asyncio.gather(*(a.run("x") for _ in range(5)))
        await asyncio.sleep(1)
        loop = asyncio.get_running_loop()
        assert [timer for timer in loop._scheduled if not timer.cancelled()] == []
        assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_abort_fails_one_call_and_drain_the_rest(open_world):
    async with open_world() as world:
        stage = Stage(world)
        domain = await world.domain_of("a")
        own = await domain.spawn(lambda: Puppet(stage), 'a"]-->x;<b>`|', mailbox=1)
        a = world.client.ref(Puppet, own.address)
        calls = [asyncio.create_task(a.run(name)) for name in ("hold", "queued", "no room")]
        await passes()
        snapshot = world.federation.snapshot()
        ids = {wait.state: wait.call_id for wait in snapshot.waits}
        assert ids.keys() == {"running", "queued", "no room"}
        assert not re.search("[<`]|-->x", snapshot.to_mermaid())
        assert await world.federation.abort(ids["queued"])
        assert not await world.federation.abort(ids["queued"])
        assert not await world.federation.abort("nonsense")
        await passes()
        assert [call.done() for call in calls] == [False, True, False]
        await world.federation.drain()
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {DeadlockError}
        assert [error.started for error in errors] == [True, False, False]
        assert await a.run("x") == "x"


async def test_drain_fails_a_wait_for_a_stop(open_world):
    async with open_world() as world:
        stage = Stage(world)
        stage.scripts["stop_a"] = Puppet.hold
        stopping = asyncio.create_task(stop(await stage.spawn("a", Closing)))
        await passes()
        await world.federation.drain()
        with pytest.raises(DeadlockError, match="drain"):
            await asyncio.wait_for(stopping, 1)
        stage.gate.set()


async def test_a_subscriber_that_raises_spoils_nothing(open_world, caplog):
    async with open_world() as world:
        a, seen = await Stage(world).spawn("a"), []
        world.federation.subscribe(lambda event: 1 / 0)
        unsubscribe = world.federation.subscribe(seen.append)
        for _ in range(2):
            await tell(a.run, "fail")
            await passes()
            unsubscribe()
        assert [event.kind for event in seen] == ["call.lost"]
        assert "ZeroDivisionError" in caplog.text


class Sloppy(Actor):
    def plain(self): ...

    async def work(self, amount: int): ...

    async def items(self):
        yield 1

    async def tick_plainly(self):
        self.every(1, self.plain)

    async def stream_in_background(self):
        self.start_soon(self.items)


class PlainHook(Actor):
    def on_start(self): ...


BAD = {
    "shutdown": lambda f, d, a: Federation(shutdown=float("nan")),
    "recovery": lambda f, d, a: Federation(recovery="ticketed"),
    "transport": lambda f, d, a: Federation(transport="nats"),
    "only once": lambda f, d, a: f.__aenter__(),
    "async with": lambda f, d, a: Federation().domain("x"),
    "cannot name a domain": lambda f, d, a: f.domain("a.b"),
    "domain named 'd' is already": lambda f, d, a: f.domain("d"),
    "allow takes": lambda f, d, a: f.domain("e", allow="d"),
    "allow takes a list": lambda f, d, a: f.domain("e", allow=True),
    "plain function": lambda f, d, a: f.subscribe(passes),
    "call_id": lambda f, d, a: f.abort(1),
    "cannot name an actor": lambda f, d, a: d.spawn(Sloppy, "a/b"),
    "d/a is already": lambda f, d, a: d.spawn(Sloppy, "a"),
    "takes a class": lambda f, d, a: d.spawn(Sloppy(), "b"),
    "not an Actor": lambda f, d, a: d.spawn(dict, "b"),
    "on_start `async def`": lambda f, d, a: d.spawn(PlainHook, "b"),
    "concurrency": lambda f, d, a: d.spawn(Sloppy, "b", concurrency=0),
    "mailbox": lambda f, d, a: d.spawn(Sloppy, "b", mailbox=1.5),
    "reentrant": lambda f, d, a: d.spawn(Sloppy, "b", reentrant="yes"),
    "restart": lambda f, d, a: d.spawn(Sloppy, "b", restart=Restart),
    "limit": lambda f, d, a: Restart(limit=-1),
    "within": lambda f, d, a: Restart(within=0),
    "timeout": lambda f, d, a: call_options(timeout=-1),
    "priority": lambda f, d, a: call_options(priority="high"),
    "max_hops": lambda f, d, a: call_options(max_hops=0),
    "not an address": lambda f, d, a: d.ref(Sloppy, "a"),
    "class or a Protocol": lambda f, d, a: d.ref("d/a", Sloppy),
    "not yet called": lambda f, d, a: tell(a.work(1)),
    "takes a ref from": lambda f, d, a: stop("d/a"),
    "not spawned": lambda f, d, a: Sloppy().address,
    "plain `async def`": lambda f, d, a: a.tick_plainly(),
    "items yields": lambda f, d, a: a.stream_in_background(),
    "leave out": lambda f, d, a: unknot.run(passes()),
}


@pytest.mark.parametrize("cause", BAD)
async def test_a_bad_setting_is_named(cause):
    async with Federation() as federation:
        domain = await federation.domain("d")
        a = await domain.spawn(Sloppy, "a")
        with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
            await BAD[cause](federation, domain, a)
        assert await a.work(1) is None


async def test_a_bad_call_is_named_and_never_starts(open_world):
    async with open_world() as world:
        await world.spawn(Sloppy, "a")
        a = world.ref(Sloppy, "a")
        for cause, call in {
            "make it `async def`": lambda: a.plain(),
            "no handler 'wrok'": lambda: a.wrok(),
            "no handler 'run'": lambda: world.ref(Puppet, "a").run("x"),
            "not a handler": lambda: a.on_stop(),
            "missing a required argument": lambda: tell(a.work),
            "unexpected keyword": lambda: a.work(1, extra=2),
            "async for": lambda: tell(a.items),
        }.items():
            with pytest.raises(InvalidCall, match=cause) as caught:
                await call()
            assert caught.value.started is False


@pytest.mark.virtual
async def test_every_healthy_on_stop_finishes_and_hung_ones_cost_a_bounded_time():
    finished, now = [], asyncio.get_running_loop().time

    class Saver(Actor):
        async def on_stop(self):
            await asyncio.sleep(3600 if self.address.endswith("00") else 0.02)
            finished.append(self.address)

    async with Federation() as federation:
        home = await federation.domain("home")
        for number in range(1000, 1400):
            await home.spawn(Saver, str(number))
        began = now()
    assert len(finished) == 396
    assert now() - began < 396 * 0.02 + 2 * 5.0
