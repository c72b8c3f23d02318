"""Tells and asks in a busy mailbox may share a task. Each must still be a turn of its own."""

import asyncio
import contextvars
from collections import Counter

import pytest

from tests.actors.puppet import Puppet, Stage
from tests.world import World, passes, until
from unknot import (
    ActorStopped,
    DeadlockError,
    HopLimitExceeded,
    InvalidCall,
    Restart,
    call_options,
    stop,
    tell,
)

variable = contextvars.ContextVar("variable", default="clean")


@pytest.fixture
async def stage():
    async with World(across=False) as world:
        yield Stage(world)


async def tell_amid_others(ref, *scripts):
    for script in ["before"] * 4 + [*scripts] + ["after"] * 4:
        await tell(ref.run, script)
    await ref.run("end")


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("mailbox", [5, 1024])
async def test_tells_and_calls_start_in_order(stage, slots, mailbox):
    ref = await stage.spawn("a", concurrency=slots, mailbox=mailbox)
    for index in range(500):
        await (ref.run(str(index)) if index % 170 == 169 else tell(ref.run, str(index)))
        assert stage.world.federation.snapshot().counters.queued <= mailbox
    await ref.run("end")
    assert stage.log == [*map(str, range(500)), "end"]
    assert stage.world.federation.snapshot().counters.completed == 501


async def test_a_context_variable_does_not_reach_the_next_tell(stage):
    @stage.script
    async def soil(actor):
        variable.set("soiled")

    @stage.script
    async def look(actor):
        stage.log.append(variable.get())

    await tell_amid_others(await stage.spawn("a"), "soil", "look", "soil", "look")
    assert (stage.log.count("clean"), stage.log.count("soiled")) == (2, 0)


@pytest.mark.parametrize("with_options", [False, True])
async def test_a_task_that_one_tell_leaves_is_no_part_of_the_next(stage, with_options):
    ref, other, children = await stage.spawn("a"), await stage.spawn("b"), []

    @stage.script
    async def leave_task(actor):
        children.append(asyncio.create_task(other.run("hold")))
        if with_options:
            with call_options(priority=1):
                pass

    @stage.script
    async def fail_later(actor):
        await passes()
        raise ValueError("boom")

    await tell_amid_others(ref, "leave_task", "fail_later")
    stage.gate.set()
    assert await children[0] == "hold"


async def test_a_cancel_meant_for_one_tell_does_not_reach_the_next(stage):
    tasks = []

    @stage.script
    async def keep_task(actor):
        tasks.append(asyncio.current_task())

    @stage.script
    async def cancel_kept(actor):
        tasks[0].cancel()
        await passes()
        stage.log.append("survived")

    await tell_amid_others(await stage.spawn("a"), "keep_task", "cancel_kept")
    assert "survived" in stage.log


async def test_a_failure_is_reported_once_and_undoes_only_its_own_turn(stage):
    ref, other = await stage.spawn("a", restart=Restart()), await stage.spawn("b")

    @stage.script
    async def book(actor):
        actor.compensate(other.run, "undone")

    await tell_amid_others(ref, "book", "fail")
    await passes()
    assert (stage.log.count("after"), stage.log.count("undone")) == (4, 0)
    assert [event.error for event in stage.world.seen("call.lost")] == ["boom"]


async def test_each_tell_begins_a_chain_of_its_own(stage):
    ref, errors = await stage.spawn("a"), []
    lender = await stage.spawn("lender", reentrant=True)

    @stage.script
    async def wait_inside(actor):
        await stage.world.ref(Puppet, "idle").run("hold")

    @stage.script
    async def enter(actor):
        await tell(lender.run, "wait_inside")

    @stage.script
    async def try_to_join(actor):
        await passes()
        with call_options(timeout=0.01), pytest.raises(TimeoutError) as error:
            await lender.run("joined")
        errors.append(error.value)

    await stage.spawn("idle")
    await tell_amid_others(ref, "enter", "try_to_join")
    stage.gate.set()
    assert (len(errors), "joined" in stage.log) == (1, False)


async def test_tells_between_turns_count_hops(stage):
    ref, errors = await stage.spawn("a"), []

    @stage.script
    async def again(actor):
        try:
            await tell(ref.run, "again")
        except HopLimitExceeded as error:
            errors.append(error)

    for _ in range(5):
        await tell(ref.run, "again")
    await until(lambda: len(errors) == 5)
    assert len(stage.log) == 5 * 128


async def test_a_knot_that_a_tell_begins_is_broken(stage):
    ref, other = await stage.spawn("a"), await stage.spawn("b")

    @stage.script
    async def there(actor):
        with pytest.raises(DeadlockError):
            await other.run("back")
        stage.log.append("broken")

    @stage.script
    async def back(actor):
        await ref.run("never")

    await tell_amid_others(ref, "there", "there")
    assert (stage.log.count("broken"), stage.log.count("never")) == (2, 0)


async def test_stop_finishes_waiting_tells_and_drain_reports_each(stage):
    ref = await stage.spawn("a")
    for script in ["hold"] + ["dropped"] * 10:
        await tell(ref.run, script)
    with pytest.raises(InvalidCall):
        await tell(ref.run)
    await passes()
    await stage.world.federation.drain()
    assert len(stage.world.seen("call.lost")) == 11
    for _ in range(10):
        await tell(ref.run, "served")
    await stop(ref)
    with pytest.raises(ActorStopped):
        await tell(ref.run, "late")
    assert Counter(stage.log) == {"hold": 1, "cancelled": 1, "served": 10}


async def test_endless_tells_let_the_loop_run(stage):
    ref = await stage.spawn("a", mailbox=10_000)
    for _ in range(5000):
        await tell(ref.run, "one")
    await passes(3)
    assert 0 < len(stage.log) < 500
    await ref.run("end")


async def ask_amid_others(ref, *scripts):
    """The tasks that ask for `scripts`, queued between others, and then those others."""
    asks = [asyncio.create_task(ref.run(script)) for script in ["x"] * 4 + [*scripts] + ["y"] * 4]
    await asyncio.sleep(0)
    return asks[4:-4], asks[:4] + asks[-4:]


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("mailbox", [5, 1024])
async def test_each_asker_gets_its_own_reply_between_tells(stage, slots, mailbox):
    ref = await stage.spawn("a", concurrency=slots, mailbox=mailbox)
    sends = [ref.run(str(n)) if n % 5 < 3 else tell(ref.run, str(n)) for n in range(500)]
    assert await asyncio.gather(*sends) == [str(n) if n % 5 < 3 else None for n in range(500)]
    await ref.run("end")
    assert stage.log == [*map(str, range(500)), "end"]
    assert stage.world.federation.snapshot().counters.completed == 501


async def test_a_failure_reaches_only_its_own_asker(stage):
    (failing,), others = await ask_amid_others(await stage.spawn("a"), "fail")
    assert await asyncio.gather(*others) == [*"xxxxyyyy"]
    with pytest.raises(ValueError, match="boom"):
        await failing


@pytest.mark.parametrize("looked_at", [False, True])
async def test_cancelled_askers_leave_the_mailbox_and_stop_the_running_turn(stage, looked_at):
    (held, *queued), others = await ask_amid_others(await stage.spawn("a"), "hold", *["no"] * 100)
    await until(lambda: "hold" in stage.log)
    if looked_at:
        assert len(stage.world.federation.snapshot().waits) == 105
    for ask in queued:
        ask.cancel()
    await passes()
    assert stage.world.federation.snapshot().counters.queued == 4
    held.cancel()
    assert await asyncio.gather(*others) == [*"xxxxyyyy"]
    assert stage.log == [*"xxxx", "hold", "cancelled", *"yyyy"]


@pytest.mark.parametrize("victim", [0, 1, 2])
async def test_a_cancel_that_comes_as_a_turn_ends_harms_no_other_turn(stage, victim):
    @stage.script
    async def cancel(actor):
        asks[victim].cancel()
        return "cancel"

    @stage.script
    async def slow(actor):
        await passes()
        return "slow"

    scripts = ["before", "cancel", "after", "slow"]
    asks, others = await ask_amid_others(await stage.spawn("a"), *scripts)
    outcomes = await asyncio.gather(*asks, return_exceptions=True)
    assert isinstance(outcomes.pop(victim), asyncio.CancelledError)
    assert outcomes == scripts[:victim] + scripts[victim + 1 :]
    assert ("after" in stage.log) == (victim != 2)
    assert await asyncio.gather(*others) == [*"xxxxyyyy"]


async def test_drain_fails_each_waiting_asker(stage):
    asks, others = await ask_amid_others(await stage.spawn("a"), "hold")
    await until(lambda: "hold" in stage.log)
    await stage.world.federation.drain()
    errors = await asyncio.gather(*asks, *others[4:], return_exceptions=True)
    assert [error.started for error in errors] == [True, False, False, False, False]


async def test_a_handler_that_a_turn_replaces_runs_no_more(stage):
    @stage.script
    async def become(actor):
        actor.run = lambda script: asyncio.sleep(0)

    await tell_amid_others(await stage.spawn("a"), "become")
    assert stage.log[-1] == "become"
