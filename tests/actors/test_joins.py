"""Which ways of awaiting a call make a certain wait, and which a presumed one."""

import asyncio
import gc
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from types import CodeType, FunctionType, SimpleNamespace

import anyio
import pytest

from tests.actors.cast import Cast, outcomes
from tests.world import World, passes
from unknot import DeadlockError, Recovery
from unknot.actors.kernel.wait import current_activity
from unknot.actors.waits import frames, joins
from unknot.policies.recovery.reading import stands


async def _awaited_task(call):
    return await asyncio.create_task(call)


async def _asyncio_group(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call)


async def _anyio_group(call):
    async with anyio.create_task_group() as group:
        group.start_soon(_awaited_task, call)


async def _anyio_body(call):
    async with anyio.create_task_group() as group:
        group.start_soon(asyncio.sleep, 0)
        await call


async def _child_awaited_by_the_body(call):
    async with asyncio.TaskGroup() as group:
        await group.create_task(call)


async def _as_completed(call, *others, **how):
    tasks = [asyncio.ensure_future(each) for each in (call, *others)]
    try:
        return await next(iter(asyncio.as_completed(tasks, **how)))
    finally:
        for task in tasks:
            task.cancel()


async def _wait(call, *others, **how):
    task = asyncio.create_task(call)
    await asyncio.wait([task, *others], **how)
    return task.result()


async def _nested(call):
    await asyncio.gather(asyncio.wait_for(asyncio.shield(_asyncio_group(call)), 1000))


async def _gather_and_clean_up(*calls):
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


CERTAIN = {
    "direct": lambda call: call,
    "gather": asyncio.gather,
    "gather beside a slow task": lambda call: _gather_and_clean_up(call, asyncio.sleep(1000)),
    "task": _awaited_task,
    "asyncio group": _asyncio_group,
    "anyio group": _anyio_group,
    "wait_for": lambda call: asyncio.wait_for(call, 1000),
    "shield": asyncio.shield,
    "wait for all": _wait,
    "nested": _nested,
    "anyio body": _anyio_body,
    "child awaited by the body": _child_awaited_by_the_body,
    "first of one": lambda call: _wait(call, return_when=asyncio.FIRST_COMPLETED),
    "as completed": _as_completed,
    "wait with a long timeout": lambda call: _wait(call, timeout=1000),
}


async def _through_an_event(call):
    done = asyncio.Event()
    task = asyncio.create_task(call)
    task.add_done_callback(lambda _: done.set())
    await done.wait()
    return task.result()


def _never():
    return asyncio.get_running_loop().create_future()


async def _beside_a_sibling(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call)
        group.create_task(asyncio.Event().wait())


async def _beside_the_body(call):
    async with anyio.create_task_group() as group:
        group.start_soon(_awaited_task, call)
        await _never()


async def _in_the_body_beside_a_child(call):
    async with anyio.create_task_group() as group:
        group.start_soon(asyncio.Event().wait)
        await call


async def _in_an_inner_group(call):
    async with anyio.create_task_group() as outer:
        outer.start_soon(asyncio.Event().wait)
        await _anyio_group(call)


def _beside_a_task_that_may_cancel_it(join):
    async def run(call):
        async def watch():
            await _never()
            task.cancel()

        task = asyncio.create_task(call)
        await join(task, watch())

    return run


async def _await_beside(task, watch):
    watcher = asyncio.create_task(watch)
    try:
        await task
    finally:
        watcher.cancel()


async def _await_in_a_group(task, watch):
    async with asyncio.TaskGroup() as group:
        group.create_task(watch)
        await task


async def _beside_a_callback_that_may_cancel_it(call):
    task, other = asyncio.create_task(call), asyncio.create_task(asyncio.sleep(1000))
    other.add_done_callback(lambda _: task.cancel())
    await _gather_and_clean_up(task, other)


def _polling(glance):
    async def poll(call):
        task = asyncio.create_task(call)
        while not task.done():
            with suppress(TimeoutError):
                await glance(task)
        return task.result()

    return poll


async def _under_a_timeout(task):
    async with asyncio.timeout(1):
        await asyncio.shield(task)


async def _wait_under_a_timeout(task):
    async with asyncio.timeout(1):
        await asyncio.wait([task])


async def _moving_on(task):
    with anyio.move_on_after(1):
        await asyncio.shield(task)


@asynccontextmanager
async def _briefly():
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(asyncio.timeout(1))
        yield


async def _under_a_wrapped_timeout(task):
    async with _briefly():
        await asyncio.shield(task)


class _Opaque:
    """It hides the coroutine that it runs, as one that is compiled does."""

    def __init__(self, coroutine):
        self.send, self.throw = coroutine.send, coroutine.throw

    def __await__(self):
        return self

    def __next__(self):
        return self.send(None)


PRESUMED = {
    "shield under a wrapped timeout": _polling(_under_a_wrapped_timeout),
    "shield under a hidden timeout": _polling(lambda task: _Opaque(_under_a_timeout(task))),
    "first completed": lambda call: _wait(call, _never(), return_when=asyncio.FIRST_COMPLETED),
    "as completed": lambda call: _as_completed(call, _never()),
    "beside a sibling": _beside_a_sibling,
    "beside the body": _beside_the_body,
    "in the body beside a child": _in_the_body_beside_a_child,
    "in an inner group": _in_an_inner_group,
    "wait with a timeout": _polling(lambda task: asyncio.wait([task], timeout=1)),
    "wait_for a shield": _polling(lambda task: asyncio.wait_for(asyncio.shield(task), 1)),
    "shield under a timeout": _polling(_under_a_timeout),
    "shield under move_on_after": _polling(_moving_on),
    "wait under a timeout": _polling(_wait_under_a_timeout),
    "wait_for as_completed": _polling(
        lambda task: asyncio.wait_for(next(iter(asyncio.as_completed([task]))), 1)
    ),
    "gathered with a watcher": _beside_a_task_that_may_cancel_it(_gather_and_clean_up),
    "awaited beside a watcher": _beside_a_task_that_may_cancel_it(_await_beside),
    "awaited in a watcher's group": _beside_a_task_that_may_cancel_it(_await_in_a_group),
    "beside a callback": _beside_a_callback_that_may_cancel_it,
    "event": _through_an_event,
}


async def _time_to_break(world, join):
    cast = Cast(world)
    a, b = await cast.spawn("a", "b")
    cast.scripts.update(out=lambda me: join(b.run("back")), back=lambda me: a.run("ping"))
    with pytest.raises((DeadlockError, ExceptionGroup)):
        await a.run("out")
    return world.seen("deadlock.broken")[0].time


@pytest.mark.virtual
@pytest.mark.parametrize("join", CERTAIN.values(), ids=CERTAIN)
async def test_a_certain_wait_is_broken_at_once(open_world, join):
    async with open_world() as world:
        start = asyncio.get_running_loop().time()
        assert await _time_to_break(world, join) - start == pytest.approx(0.002)


@pytest.mark.virtual
@pytest.mark.parametrize("join", PRESUMED.values(), ids=PRESUMED)
async def test_a_presumed_wait_is_reported_at_once_and_broken_after_grace(open_world, join):
    async with open_world(recovery=Recovery(grace=10.0)) as world:
        start = asyncio.get_running_loop().time()
        assert 10.0 <= await _time_to_break(world, join) - start <= 10.01
        (detected,) = world.seen("deadlock.detected")
        assert not detected.certain
        assert detected.time - start < 0.01


def _renamed(code, name):
    def rename(each):
        if isinstance(each, CodeType):
            return _renamed(each, name)
        return "gone" if isinstance(each, str) and each.rpartition(".")[2] == name else each

    names = tuple("gone" if each == name else each for each in code.co_names)
    return code.replace(co_names=names, co_consts=tuple(map(rename, code.co_consts)))


INSIDES = [
    *("_callbacks", "_fut_waiter", "_children", "_tasks", "_parent_task", "_on_completed_fut"),
    *("_on_completion", "_inner_done_callback", "return_when", "timeout_handle", "counter"),
    *("_task_states", "_host_task", "_child_scopes", "_parent_scope", "cancel_scope", "task_done"),
]


@pytest.fixture(params=[*INSIDES, "variables", "blocks"])
def unreadable(request, monkeypatch):
    """As if a later Python or anyio had renamed one thing, or no longer showed it."""
    if request.param in INSIDES:
        functions = [*vars(joins).values(), joins.Group.children, joins.Group.opener.fget]
        ours = [f for f in functions if type(f) is FunctionType and f.__module__ == joins.__name__]
        assert any(_renamed(each.__code__, request.param) != each.__code__ for each in ours)
        for each in ours:
            monkeypatch.setattr(each, "__code__", _renamed(each.__code__, request.param))
    else:

        def shown(*things):
            hidden = request.param == "blocks"
            return [each for each in gc.get_referents(*things) if callable(each) != hidden]

        for module in (frames, joins):
            monkeypatch.setattr(module, "gc", SimpleNamespace(get_referents=shown))
    frames.are_readable.cache_clear()
    yield
    frames.are_readable.cache_clear()


@pytest.mark.virtual
async def test_insides_that_cannot_be_read_make_no_wait_certain_and_leave_no_knot(unreadable):
    for name, join in (CERTAIN | PRESUMED).items():
        async with World(across=False, recovery=Recovery(grace=2.0)) as world:
            start = asyncio.get_running_loop().time()
            took = await _time_to_break(world, join) - start
            assert (2.0 if name in PRESUMED else 0) <= took <= 2.01, name


@pytest.mark.virtual
async def test_a_task_that_is_cancelled_through_an_attribute_loses_no_call(open_world):
    async def give_up_soon(me):
        await asyncio.sleep(1)
        me.asking.cancel()

    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.scripts["back"] = lambda me: a.run("ping")

        @cast.script
        async def ask(me):
            me.asking = asyncio.create_task(b.run("back"))
            await asyncio.gather(me.asking, give_up_soon(me), return_exceptions=True)

        await a.run("ask")
        assert world.federation.snapshot().counters.deadlocks_broken == 0


@pytest.mark.virtual
async def test_tasks_that_could_cancel_each_other_are_certain_once_all_are_stuck(open_world):
    async with open_world(recovery=Recovery(grace=None)) as world:
        cast = Cast(world)
        a, b, c = await cast.spawn("a", "b", "c")
        cast.scripts["back"] = lambda me: a.run("ping")

        @cast.script
        async def hedge(me):
            async def ask(peer):
                await peer.run("back")
                for task in tasks:
                    task.cancel()

            tasks = [asyncio.create_task(ask(peer)) for peer in (b, c)]
            await asyncio.gather(*tasks)

        with pytest.raises(DeadlockError):
            await a.run("hedge")


@pytest.mark.virtual
@pytest.mark.parametrize("how", ["task", "start_soon"])
async def test_a_call_that_the_turn_never_joins_is_not_failed(open_world, how):
    async with open_world(recovery=Recovery(grace=None if how == "task" else 1.0)) as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        tasks = []
        cast.scripts["back"] = lambda me: a.run("ping")

        @cast.script
        async def out(me):
            if how == "task":
                tasks.append(asyncio.create_task(b.run("back")))
            else:
                me.start_soon(b.run, "back")
            await asyncio.sleep(100)

        await a.run("out")
        await asyncio.sleep(1)
        assert ("a", "ping") in cast.ran
        assert not world.seen("deadlock.broken")
        assert bool(world.seen("deadlock.detected")) == (how == "task")


@pytest.mark.virtual
async def test_a_wait_that_cannot_be_seen_into_is_reported_and_never_aborted(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.scripts.update(out=lambda me: b.run("slow"), slow=lambda me: asyncio.sleep(100))
        assert await outcomes(a.run("out"), a.run("ping")) == [None, "ping"]
        await passes()
        stalled, ended = world.events
        assert (ended.kind, ended.address) == ("turn.stall_ended", world.address("b"))
        assert ended.seconds == pytest.approx(100)
        assert (stalled.kind, stalled.address) == ("turn.stalled", world.address("b"))
        assert 30 <= stalled.seconds <= 30.6


@pytest.mark.virtual
async def test_a_claim_may_quote_a_task_group_that_has_since_ended(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.scripts["slow"] = lambda me: asyncio.sleep(2)
        turns = []

        @cast.script
        async def out(me):
            turns.append((me.domain.__unknot__.view, current_activity.get().identify()))
            with anyio.CancelScope():
                await _anyio_group(b.run("slow"))
                await asyncio.sleep(2)

        job = asyncio.ensure_future(a.run("out"))
        await asyncio.sleep(1)
        ((view, turn),) = turns
        group = view.node(view.node(turn).edges[0].key)
        assert stands(view, group)
        await asyncio.sleep(2)
        assert not stands(view, group)
        await job
