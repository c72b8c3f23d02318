"""Hooks, timers, background work, compensations, restarts and stopping."""

import asyncio

import pytest

from tests.actors.puppet import Puppet, Stage
from tests.world import passes, until
from unknot import ActorStopped, DeadlockError, Restart, call_options, stop, tell

pytestmark = pytest.mark.virtual


class Hooked(Puppet):
    async def on_start(self):
        await self.run("start")

    async def on_stop(self):
        await self.run("stop")


@pytest.fixture
def staged(open_world):
    return lambda **settings: Stage(open_world(**settings))


async def test_stop_finishes_what_was_taken_and_refuses_the_rest(staged):
    async with (stage := staged()).world:
        a = await stage.spawn("a", Hooked)
        await tell(a.run, "hold")
        await tell(a.run, "queued")
        stops = asyncio.gather(stop(a), stop(a))
        await passes()
        with pytest.raises(ActorStopped) as caught:
            await a.run("late")
        assert caught.value.started is False
        stage.gate.set()
        await stops
        await stop(a)
        assert stage.log == ["start", "hold", "queued", "stop"]
        await stage.spawn("a")
        assert await a.run("again") == "again"


async def test_a_handler_awaits_its_own_stop(staged):
    async with (stage := staged()).world:
        a = await stage.spawn("a", Hooked)

        @stage.script
        async def quit(actor):
            await stop(a)
            return await actor.run("after")

        assert await a.run("quit") == "after"
        await passes()
        assert stage.log == ["start", "quit", "after", "stop"]


async def test_a_stopping_parent_refuses_the_child_that_it_waits_for(staged):
    async with (stage := staged()).world as world:
        a, b = await stage.spawn("a", Hooked), await stage.spawn("b")

        async def late(actor):
            await asyncio.sleep(1)
            await a.run("never")

        stage.scripts.update(stop=lambda _: stop(b), late=late)
        refused, _ = await asyncio.gather(b.run("late"), stop(a), return_exceptions=True)
        assert isinstance(refused, ActorStopped)
        assert world.federation.snapshot().counters.actors == 0


@pytest.mark.parametrize("restart", [None, Restart()])
@pytest.mark.parametrize("script", ["fail", "hold"])
async def test_a_failed_or_cancelled_spawn_frees_the_name(staged, restart, script):
    async with (stage := staged()).world:
        stage.scripts["start"] = lambda actor: actor.run(script)
        with pytest.raises(ValueError if script == "fail" else TimeoutError):
            async with asyncio.timeout(1):
                await stage.spawn("a", Hooked, restart=restart)
        assert await (await stage.spawn("a")).run("ok") == "ok"
        assert "stop" not in stage.log


async def test_a_restarted_actor_calls_its_caller_from_on_start(staged):
    async with (stage := staged()).world:
        a, b = await stage.spawn("a"), await stage.spawn("b", Hooked, restart=Restart())
        stage.scripts.update(start=lambda _: a.run("hello"), use=lambda _: b.run("fail"))
        with pytest.raises(ValueError, match="boom"):
            await a.run("use")
        await b.run("ready")
        assert stage.log == ["start", "use", "fail", "stop", "start", "hello", "ready"]


async def test_restarts_keep_the_mailbox_up_to_their_limit(staged):
    async with (stage := staged()).world as world:
        a = await stage.spawn("a", restart=Restart(limit=1, within=10))
        stage.scripts["ours"] = lambda _: world.ref(Puppet, "client").run("x")

        async def outcomes(*names):
            results = await asyncio.gather(*map(a.run, names), return_exceptions=True)
            return [type(result).__name__ for result in results]

        assert await outcomes("ours", "fail", "x") == ["ActorNotFound", "ValueError", "str"]
        await asyncio.sleep(11)
        assert await outcomes("fail", "fail", "x") == ["ValueError", "ValueError", "ActorStopped"]
        assert len(world.seen("actor.restarted")) == 2


async def test_a_restart_that_keeps_failing_stops_the_actor(staged):
    async with (stage := staged()).world:
        a = await stage.spawn("a", Hooked, restart=Restart(limit=2))
        stage.scripts["start"] = stage.scripts["fail"]
        _, queued = await asyncio.gather(a.run("fail"), a.run("x"), return_exceptions=True)
        assert (type(queued), stage.log.count("start")) == (ActorStopped, 3)


async def test_ticks_never_pile_up_and_chores_end_with_the_instance(staged):
    async with (stage := staged()).world:

        @stage.script
        async def start(actor):
            actor.every(1, lambda: actor.run("tick"))
            actor.start_soon(actor.hold)

        stage.scripts["slow"] = lambda _: asyncio.sleep(5.5)
        a = await stage.spawn("a", Hooked, restart=Restart())
        await a.run("slow")
        await asyncio.sleep(1)
        await tell(a.run, "fail")
        await asyncio.sleep(1.2)
        await stop(a)
        await asyncio.sleep(5)
        ending = ["cancelled", "stop"]
        first = ["start", "slow", "tick", "tick", "fail", *ending]
        assert stage.log == [*first, "start", "tick", *ending]


async def test_background_work_begins_a_chain_and_its_errors_are_reported(staged):
    async with (stage := staged()).world as world:
        a = await stage.spawn("a")

        async def later():
            await asyncio.sleep(5)
            await a.run("fail")

        @stage.script
        async def begin(actor):
            actor.start_soon(later)

        with call_options(timeout=1, max_hops=1):
            await a.run("begin")
        await asyncio.sleep(6)
        assert [(e.method, e.error) for e in world.seen("call.lost")] == [("later", "boom")]


@pytest.mark.parametrize("ending", ["fail", "hold", "fine"])
async def test_compensations_run_newest_first_once_the_slot_is_free(staged, ending):
    async with (stage := staged()).world:
        a, b = await stage.spawn("a"), await stage.spawn("b")

        @stage.script
        async def book(actor):
            actor.compensate(a.run, "undo 1")
            actor.compensate(b.run, "fail")
            actor.compensate(b.run, script="undo 2")
            await actor.run(ending)

        with call_options(timeout=1):
            await asyncio.gather(a.run("book"), return_exceptions=True)
        await asyncio.sleep(1)
        undone = [entry for entry in stage.log if entry.startswith("undo")]
        assert undone == ([] if ending == "fine" else ["undo 2", "undo 1"])


async def test_on_stop_that_raises_still_stops(staged):
    async with (stage := staged()).world as world:
        stage.scripts["stop"] = stage.scripts["fail"]
        await stop(await stage.spawn("a", Hooked, restart=Restart()))
        await until(lambda: world.seen("call.lost"))
        assert stage.log == ["start", "stop"]


async def test_a_class_given_in_place_of_a_ref_is_named_as_the_mistake():
    with pytest.raises(TypeError, match="takes a ref from spawn"):
        await stop(Puppet)


async def test_a_caller_that_retries_at_once_gives_way_to_the_restart(staged):
    async with (stage := staged()).world:
        a, b = await stage.spawn("a"), await stage.spawn("b", Hooked, restart=Restart())
        stage.scripts["start"] = lambda _: a.run("hello")

        @stage.script
        async def use(actor):
            await asyncio.sleep(1)
            with pytest.raises(ValueError, match="boom"):
                await b.run("fail")
            await b.run("again")

        with pytest.raises(DeadlockError):
            await a.run("use")
        assert await b.run("ready") == "ready"


async def test_a_restart_whose_own_call_fails_is_tried_again(staged):
    async with (stage := staged()).world as world:
        a = await stage.spawn("a", Hooked, restart=Restart(limit=2))
        stage.scripts["start"] = lambda _: world.ref(Puppet, "client").run("x")
        await asyncio.gather(a.run("fail"), a.run("x"), return_exceptions=True)
        assert (stage.log.count("start"), len(world.seen("actor.failed"))) == (3, 1)


async def test_an_error_that_escapes_in_a_group_has_started(staged):
    async with (stage := staged()).world as world:

        @stage.script
        async def grouped(actor):
            async with asyncio.TaskGroup() as group:
                group.create_task(world.ref(Puppet, "client").run("x"))

        with pytest.raises(ExceptionGroup) as caught:
            await (await stage.spawn("a")).run("grouped")
        assert [error.started for error in caught.value.exceptions] == [True]
