"""Waits and errors of tools, called with no library in between."""

import asyncio
import itertools
from collections.abc import AsyncIterator

import pytest

from tests.bridges.agent_libraries import Gate, Runner
from tests.world import passes, until
from unknot import (
    SLA,
    Admission,
    DeadlineExceeded,
    Federation,
    Recovery,
    RelaxedDeadline,
    RemoteError,
    call_options,
    stop,
    tell,
)
from unknot.bridges import tools

pytestmark = pytest.mark.virtual

NO_GRACE = Recovery(grace=3600.0)


class OutOfInk(Exception):
    pass


class Worker(Runner):
    async def take(self, seconds: float) -> float:
        await asyncio.sleep(seconds)
        return seconds

    async def count(self, to: int | None = None) -> AsyncIterator[int]:
        for number in itertools.islice(itertools.count(), to):
            yield number

    async def fail(self, built_in: bool) -> None:
        raise (ValueError if built_in else OutOfInk)("no luck")


def tool(ref, name, **settings):
    return tools(ref, only=[name], **settings)[0]


async def unseen(coroutine):
    """Waits as the libraries do, which the wait graph cannot take for certain."""
    task = asyncio.ensure_future(coroutine)
    await asyncio.wait([task], return_when=asyncio.FIRST_COMPLETED)
    return task.result()


def certainty(world, address):
    waits = world.federation.snapshot().waits
    return {wait.method: wait.certain for wait in waits if wait.caller == address}


@pytest.mark.parametrize(
    ("name", "settings"), [("advise", {}), ("advise", {"sla": SLA(60.0)}), ("count", {})]
)
async def test_calls_delegations_and_streams_are_certain_waits(open_world, name, settings):
    async with open_world(recovery=NO_GRACE) as world:
        back = tool(world.ref(Worker, "a"), name, **settings)
        a = await world.spawn(
            lambda: Worker(world.ref(Worker, "b").work), "a", admission=Admission()
        )
        await world.spawn(lambda: Worker(lambda: unseen(back())), "b")
        async with asyncio.timeout(1.0):
            answer = await a.work()
    assert answer.startswith(f"DeadlockError: {a.address} is waiting for you; answer without it")


async def test_a_tool_that_calls_its_own_actor_is_told(open_world):
    async with open_world(recovery=NO_GRACE) as world:
        a = await world.spawn(lambda: Runner(lambda: unseen(tool(a, "advise")())), "a")
        async with asyncio.timeout(1.0):
            assert (await a.work()).startswith("DeadlockError: ")


async def test_certainty_reaches_no_other_call(open_world):
    held, started = Gate(), []

    def accept(counter):
        started.append(asyncio.ensure_future(slow.take(50.0)))
        return False

    async def work():
        await tool(slow, "work")()  # the callee starts a call that it does not await
        await tool(slow, "advise")()
        await tool(executor, "take", sla=SLA(0.9), accept=accept)(1.0)
        started.append(asyncio.ensure_future(gate.enter()))
        await asyncio.sleep(1.0)
        return certainty(world, a.address)

    async def callee():
        started.append(asyncio.ensure_future(gate.enter()))
        await asyncio.sleep(1.0)
        assert certainty(world, slow.address) == {"enter": False}

    async with open_world() as world:
        gate = await world.spawn(lambda: held, "gate")
        slow = await world.spawn(lambda: Worker(callee), "slow", concurrency=9)
        executor = await world.spawn(Worker, "executor", admission=Admission(evictable=["take"]))
        for _ in range(20):
            await executor.take(1.0)
        a = await world.spawn(lambda: Runner(work), "a")
        assert await a.work() == {"take": False, "enter": False}
        held.opened.set()
        await asyncio.gather(*started)


async def test_tools_made_once_call_as_each_turn_that_uses_them():
    async with Federation() as federation:
        bank = await federation.domain("bank", allow=["shop"])
        advise = tool(await bank.spawn(Runner, "clerk"), "advise")
        shop, stranger = [
            await (await federation.domain(name)).spawn(lambda: Runner(advise), "agent")
            for name in ("shop", "stranger")
        ]
        assert await shop.work() == "bank/clerk on it"
        assert (await stranger.work()).startswith("CallDenied: ")
        assert await shop.work() == "bank/clerk on it"


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("ending", ["fails", "returns", "lives on"])
async def test_a_sibling_that_is_left_behind_makes_no_victim(open_world, ending, late):
    """`b` is busy, and then calls `a`. It is a knot only if `a` still waits for `b`."""

    async def sibling():
        await asyncio.sleep(0.2 if late else 0.0)
        return await tool(b, "advise")()

    async def fail():
        await asyncio.sleep(0.1)
        raise KeyError

    async def work():
        left.append(asyncio.ensure_future(sibling()))
        try:
            await asyncio.gather(*left, fail())
        except KeyError:
            if ending == "fails":
                raise
        await asyncio.sleep(5.0 if ending == "lives on" else 0.0)

    async def call_back():
        await asyncio.sleep(1.0)
        return await a.advise()

    left = []
    async with open_world() as world:
        a = await world.spawn(lambda: Runner(work), "a")
        b = await world.spawn(lambda: Runner(call_back), "b")
        answers = await asyncio.gather(b.work(), a.work(), return_exceptions=True)
        await asyncio.wait(left)
        assert answers[0] == f"{a.address} on it"
        assert world.seen("deadlock.broken") == []
    if ending == "fails" and not late:
        assert left[0].cancelled()
    else:
        assert left[0].result() == f"{b.address} on it"


@pytest.mark.parametrize("settings", [{}, {"sla": SLA(60.0)}])
async def test_cancellation_is_not_swallowed(open_world, settings):
    gate = Gate()
    async with open_world() as world:
        await world.spawn(lambda: gate, "gate", admission=Admission())
        call = asyncio.ensure_future(tool(world.ref(Gate, "gate"), "enter", **settings)())
        await until(lambda: gate.log)
        call.cancel()
        await passes()
        assert (call.cancelled(), gate.log) == (True, ["entered", "cancelled"])


async def test_a_handlers_own_exception_is_raised(open_world):
    async with open_world() as world:
        await world.spawn(Worker, "worker")
        fail = tool(world.ref(Worker, "worker"), "fail")
        with pytest.raises(ValueError, match="no luck"):
            await fail(built_in=True)
        with pytest.raises(RemoteError if world.across else OutOfInk, match="no luck"):
            await fail(built_in=False)


async def test_a_peer_that_is_gone_is_a_result(open_world):
    async with open_world() as world:
        await stop(await world.spawn(Worker, "worker"))
        answer = await tool(world.ref(Worker, "worker"), "advise")()
    assert answer.startswith(("ActorNotFound: ", "ActorStopped: "))
    assert "had started" not in answer


async def test_a_deadline_is_a_result_only_while_the_turn_has_time_left(open_world):
    results = []

    async def work():
        results.append(await tool(worker, "take", sla=SLA(1.0))(9.0))
        with call_options(timeout=1.0):
            results.append(await tool(worker, "take")(9.0))
        try:
            await asyncio.sleep(9.0)
        finally:
            results.extend(await asyncio.gather(tool(worker, "take")(0), return_exceptions=True))

    async with open_world() as world:
        worker = await world.spawn(Worker, "worker", admission=Admission())
        a = await world.spawn(lambda: Runner(work), "a")
        with pytest.raises(DeadlineExceeded), call_options(timeout=5.0):
            await a.work()
    assert [each.partition(":")[0] for each in results[:2]] == ["DeadlineExceeded"] * 2
    assert isinstance(results[2], DeadlineExceeded)


async def test_a_deadlock_from_further_down_does_not_claim_to_wait_for_the_model(open_world):
    async with open_world() as world:
        a = await world.spawn(lambda: Runner(world.ref(Runner, "b").work), "a")
        b = await world.spawn(lambda: Runner(a.advise), "b")
        assert await tool(world.ref(Runner, "a"), "work")() == (
            f"DeadlockError: a call further down deadlocked ({a.address} -> {b.address} -> "
            f"{a.address}). Your call had started, so part of its work may be done. "
            "Answer without it: it would deadlock again."
        )


async def test_parallel_calls_at_the_hop_limit_are_one_warning(open_world):
    async def work():
        return await asyncio.gather(*(tool(b, "work")() for _ in range(10)))

    async with open_world() as world:
        a = await world.spawn(lambda: Runner(work), "a")
        b = await world.spawn(lambda: Runner(a.advise), "b")
        for max_hops, words in [(1, "Do not hand it on again"), (2, "too many times further down")]:
            with call_options(max_hops=max_hops):
                assert [words in answer for answer in await a.work()] == [True] * 10


async def test_each_tell_gets_its_own_warnings(open_world):
    answers = []

    async def ask():
        with call_options(max_hops=1):
            answers.append(await tool(a, "advise")())

    async def work():
        await asyncio.create_task(ask())
        await asyncio.sleep(0)  # the task is freed, and the turn seems to have left no trace

    async with open_world() as world:
        a = await world.spawn(lambda: Runner(work), "a")
        for _ in range(20):
            await tell(a.work)
        await a.advise()
    assert [answer.partition(":")[0] for answer in answers] == ["HopLimitExceeded"] * 20


async def test_an_endless_stream_is_cut(open_world):
    async with open_world() as world:
        await world.spawn(Worker, "worker")
        count = tool(world.ref(Worker, "worker"), "count")
        assert await count(10_000) == list(range(10_000))
        assert "streamed over 10,000 items" in await count()
        assert await count(1) == [0]


async def test_a_refusal_shows_its_counters_and_accept_takes_one(open_world):
    offers = []

    def accept(counter):
        offers.append(counter)
        return isinstance(counter, RelaxedDeadline)

    async with open_world() as world:
        await world.spawn(Worker, "worker", admission=Admission())
        worker = world.ref(Worker, "worker")
        for _ in range(20):
            await worker.take(1.0)
        refusal = await tool(worker, "take", sla=SLA(0.9))(1.0)
        assert await tool(worker, "take", sla=SLA(0.9), accept=accept)(1.0) == 1.0
    assert refusal.startswith("SLALoadAssumptionUncertifiable: ")
    assert f"You can {offers[0]}, or try again in" in refusal
    assert refusal.endswith(", or answer without it.")
