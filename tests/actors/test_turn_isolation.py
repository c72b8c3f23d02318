"""No turn can tell that its task is not its own, and each starts from the federation's context."""

import asyncio
import contextvars
import time
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass

import anyio
import pytest

from tests.actors.puppet import Stage
from tests.world import World, passes
from unknot import Actor, DeadlineExceeded, DurableActor, Federation, call_options, once, tell
from unknot.actors.kernel import scheduler
from unknot.testing import simulate

variable = contextvars.ContextVar("variable", default="unset")


@pytest.fixture(params=[True, False], ids=["reuse", "no-reuse"], autouse=True)
def _with_and_without_reuse(request, monkeypatch):
    monkeypatch.setattr(scheduler, "REUSE_TASKS", request.param)


def _keyed_weakly(task, kept):
    kept.setdefault("table", weakref.WeakKeyDictionary())[task] = "first"


TRACES = {
    "weak key": (_keyed_weakly, lambda task, kept: task in kept["table"]),
    "weak reference": (
        lambda task, kept: kept.update(weak=weakref.ref(task)),
        lambda task, kept: kept["weak"]() is task,
    ),
    "strong reference": (
        lambda task, kept: kept.update(task=task),
        lambda task, kept: kept["task"] is task,
    ),
    "its coroutine": (
        lambda task, kept: kept.update(coroutine=task.get_coro()),
        lambda task, kept: kept["coroutine"] is task.get_coro(),
    ),
    "done-callback": (
        lambda task, kept: task.add_done_callback(lambda _: kept.update(done=True)),
        lambda task, kept: "done" not in kept,
    ),
    "new name": (
        lambda task, kept: task.set_name("first"),
        lambda task, kept: task.get_name() == "first",
    ),
    "name as a key": (
        lambda task, kept: kept.update(name=task.get_name()),
        lambda task, kept: task.get_name() == kept["name"],
    ),
    "attribute": (
        lambda task, kept: setattr(task, "user", "first"),
        lambda task, kept: hasattr(task, "user"),
    ),
    "swallowed cancel": (
        lambda task, kept: task.cancel(),
        lambda task, kept: task.cancelling() > 0,
    ),
}


@pytest.mark.parametrize("suspends", [False, True])
@pytest.mark.parametrize("trace", TRACES)
async def test_what_a_turn_does_to_its_task_reaches_no_other_turn(trace, suspends):
    leave, find = TRACES[trace]
    kept = {}

    class Tenant(Actor):
        async def first(self) -> None:
            if suspends:
                await asyncio.sleep(0)
            leave(asyncio.current_task(), kept)

        async def second(self) -> bool:
            await passes(3)
            return find(asyncio.current_task(), kept)

    async with Federation() as federation:
        tenant = await (await federation.domain("a")).spawn(Tenant, "tenant")
        assert await asyncio.gather(tenant.first(), tenant.second()) == [None, False]


async def test_a_turns_result_is_not_kept_during_the_next_turn():
    class Maker(Actor):
        async def make(self) -> object:
            self.made = weakref.ref(result := asyncio.Event())
            return result

        async def is_kept(self) -> bool:
            return self.made() is not None

    async with Federation() as federation:
        maker = await (await federation.domain("a")).spawn(Maker, "maker")
        await tell(maker.make)
        assert not await maker.is_kept()


async def test_turns_hooks_ticks_and_background_work_start_from_the_federations_context():
    outer, seen, all_seen = ["outer"], [], asyncio.Event()

    class Reader(Actor):
        async def on_start(self):
            await self.look()
            self.start_soon(self.look)
            self.every(0.001, self.look)

        async def look(self) -> None:
            seen.append(variable.get())
            variable.set(["outer"])  # equal, but not the same
            if len(seen) > 8:
                all_seen.set()

    variable.set(outer)
    async with Federation() as federation:
        variable.set("set after entering")
        reader = await (await federation.domain("a")).spawn(Reader, "reader")
        await asyncio.gather(*(reader.look() for _ in range(5)), all_seen.wait())
    assert all(each is outer for each in seen)


@pytest.mark.virtual
async def test_a_federation_that_is_entered_under_call_options_does_not_pass_them_to_turns():
    with call_options(timeout=1):
        world = await World(across=False).__aenter__()
    stage = Stage(world)
    a, b = await stage.spawn("a"), await stage.spawn("b")
    stage.scripts.update(out=lambda _: b.run("slow"), slow=lambda _: asyncio.sleep(5, "slept"))
    assert await a.run("out") == "slept"
    await world.__aexit__(None, None, None)


def test_a_simulation_sees_the_context_around_it():
    class Reader(Actor):
        async def look(self) -> str:
            return variable.get()

    async def scenario(federation):
        return await (await (await federation.domain("a")).spawn(Reader, "reader")).look()

    context = contextvars.copy_context()
    context.run(variable.set, "override")
    assert context.run(simulate, scenario) == "override"


class Blocker(Actor):
    def __init__(self, log):
        self.log = log

    async def block(self) -> None:
        self.log.append("turn")
        time.sleep(0.003)  # noqa: ASYNC251 - stands for work that never awaits

    async def block_then_wait(self, gate: asyncio.Event) -> None:
        await self.block()
        await gate.wait()

    async def items(self) -> AsyncIterator[int]:
        for index in range(100):
            await self.block()
            yield index


@pytest.mark.parametrize("actors", [1, 10])
async def test_the_loop_goes_round_between_turns_that_never_await(open_world, actors):
    async with open_world() as world:
        log = []
        refs = [await world.spawn(lambda: Blocker(log), f"a{index}") for index in range(actors)]
        for index in range(10):
            await tell(refs[index % actors].block)
        while log.count("turn") < 10:
            log.append("pass")
            await asyncio.sleep(0)
        assert "turn turn" not in " ".join(log)


async def test_the_loop_goes_round_between_turns_that_block_before_they_await():
    async with World(across=False) as world:
        log, gate = [], asyncio.Event()
        refs = [await world.spawn(lambda: Blocker(log), f"a{index}") for index in range(10)]
        for ref in refs:
            await tell(ref.block_then_wait, gate)
        while log.count("turn") < 10:
            log.append("pass")
            await asyncio.sleep(0)
        gate.set()
        assert "turn turn turn" not in " ".join(log)  # the first may begin as a slice ends


async def test_a_call_that_expires_behind_blocking_turns_never_starts(open_world):
    async with open_world() as world:
        log = []
        await world.spawn(lambda: Blocker(log), "a")
        with call_options(timeout=0.02):
            calls = [world.ref(Blocker, "a").block() for _ in range(100)]
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert len(log) <= 10  # 20 ms of turns, and what a clock in milliseconds may add
        assert isinstance(outcomes[-1], DeadlineExceeded)


async def test_a_stream_that_never_awaits_is_held_to_its_deadline(open_world):
    async with open_world() as world:
        log = []
        await world.spawn(lambda: Blocker(log), "a")
        with call_options(timeout=0.01), pytest.raises(DeadlineExceeded):
            [item async for item in world.ref(Blocker, "a").items()]
        assert len(log) <= 8


@dataclass
class Nothing:
    pass


async def test_turns_that_a_store_wakes_together_share_the_loop_and_keep_their_deadlines(tmp_path):
    log = []

    class DurableBlocker(DurableActor[Nothing]):
        async def block(self, seconds: float) -> None:
            log.append("turn")
            time.sleep(seconds)  # noqa: ASYNC251 - stands for work that never awaits

    async with Federation(store=tmp_path / "app.db") as federation:
        home = await federation.domain("home")
        await home.host(DurableBlocker, "blocker")
        refs = [home.ref(DurableBlocker, f"home/blocker/{index}") for index in range(40)]
        await asyncio.gather(*(ref.block(0) for ref in refs))
        log.clear()
        with call_options(timeout=0.05):  # `once` reads its receipt before the handler runs
            calls = [once(ref.block, key="key")(0.005) for ref in refs]
            outcomes = asyncio.gather(*calls, return_exceptions=True)
        while not outcomes.done():
            log.append("pass")
            await asyncio.sleep(0)
    assert "turn turn turn" not in " ".join(log)
    assert log.count("turn") <= 12


async def test_a_call_that_expires_while_other_code_blocks_the_loop_never_starts():
    async with World(across=False) as world:
        log = []
        blocker = await world.spawn(lambda: Blocker(log), "a")
        # It runs in the next pass of the loop, just before the turn would start.
        asyncio.get_running_loop().call_soon(time.sleep, 0.02)
        with call_options(timeout=0.01), pytest.raises(DeadlineExceeded, match="never started"):
            await blocker.block()
        assert log == []


@pytest.mark.virtual
@pytest.mark.parametrize("scope", ["anyio", "asyncio"])
async def test_a_scope_of_one_turn_cancels_no_other(open_world, scope):
    async with open_world() as world:
        stage = Stage(world)
        a = await stage.spawn("a")

        @stage.script
        async def leave_open(actor):
            if scope == "anyio":
                anyio.move_on_after(1).__enter__()
            else:
                await asyncio.timeout(1).__aenter__()

        stage.scripts["slow"] = lambda _: asyncio.sleep(5, "slept")
        assert await asyncio.gather(a.run("leave_open"), a.run("slow")) == [None, "slept"]
