"""Under contention some job always finishes, and the order of dispatch stays fair to senders."""

import asyncio
import logging
from functools import partial

import pytest

from benchmarks.jobs import Load, contend, in_a_loop, with_retrying
from tests.actors.cast import Agent, Cast, outcomes
from unknot import Actor, DeadlockError, call_options, tell
from unknot.testing import Faults, simulate


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "unknot")


@pytest.mark.parametrize(
    ("load", "client", "seconds", "victims"),
    [
        (Load(50), in_a_loop, 12.5, 300),
        (Load(), with_retrying, 20, 200),
        (Load(20, domains=3, spread=2.0), in_a_loop, 7, 150),
    ],
    ids=["in a loop", "retrying", "three domains"],
)
def test_jobs_that_contend_all_finish(load, client, seconds, victims):
    outcome = simulate(partial(contend, load, client), faults=Faults(delay=(0.001, 0.002)))
    assert outcome.finished == load.jobs
    assert outcome.seconds <= seconds
    assert 0 < outcome.victims <= victims
    assert outcome.events.keys() == {"deadlock.detected", "deadlock.broken"}


class Relay(Actor):
    async def go(self, route: list[str], at: float = 0.0) -> None:
        if len(route) == 1:
            await asyncio.sleep(at - asyncio.get_running_loop().time())
        if route:
            await self.ref(Relay, route[0]).go(route[1:], at)


def test_a_chain_stays_the_older_however_many_links_it_has_crossed():
    async def scenario(federation):
        first, _, a, b = [
            await (await federation.domain(name)).spawn(Relay, "x") for name in "pqab"
        ]
        older = asyncio.ensure_future(first.go(["q/x", "a/x", "b/x"], at=1.0))
        await asyncio.sleep(0.001)
        return await outcomes(older, b.go([a.address], at=1.0))

    older, younger = simulate(scenario, faults=Faults(delay=(0.05, 0.05)))
    assert (older, type(younger)) == (None, DeadlockError)


@pytest.mark.virtual
async def test_the_youngest_gives_way_though_an_older_call_would_dissolve_more(open_world):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")
        cast.crossing(a, b, lambda to: to.run("ping") if to is b else outcomes(*map(a.run, "xyz")))
        older = asyncio.ensure_future(a.run("to_b"))
        await asyncio.sleep(1)

        @cast.script
        async def young(me):
            await cast.scripts["to_a"](me)

        assert await outcomes(older, b.run("young")) == ["ping", None]
        assert len(world.seen("deadlock.broken")) == 3


@pytest.mark.virtual
@pytest.mark.parametrize(("tries", "answer"), [(20, str), (1000, DeadlockError)])
async def test_a_younger_turn_that_insists_gets_past_the_oldest_only_as_a_last_resort(
    open_world, tries, answer
):
    async with open_world() as world:
        cast = Cast(world)
        a, b = await cast.spawn("a", "b")

        async def insist(to):
            for _ in range(tries if to is a else 0):
                if await outcomes(a.run("ping")) == ["ping"]:
                    break
            return await b.run("ping") if to is b else None

        cast.crossing(a, b, insist)
        older = asyncio.ensure_future(a.run("to_b"))
        await asyncio.sleep(1)
        assert type((await outcomes(older, b.run("to_a")))[0]) is answer
        assert "call again" in world.seen("recovery.escalated")[0].reason


async def _order_of_starts(world, *, knot, send):
    """While `a` is busy, a young chain queues there and then an old one."""
    cast = Cast(world)
    a, b, c = await cast.spawn("a", "b", "c")
    cast.scripts["back"] = lambda me: _call_back(a)

    @cast.script
    async def hold(me):
        await asyncio.sleep(2)
        if knot:
            await b.run("back")

    @cast.script
    async def old(me):
        await asyncio.sleep(1)
        await send(a)

    jobs = outcomes(a.run("hold"), c.run("old"))
    await asyncio.sleep(0.5)
    await asyncio.gather(jobs, a.run("young"))
    await asyncio.sleep(1)
    return cast, a, [name for actor, name in cast.ran if actor == "a"][1:]


async def _call_back(ref):
    await outcomes(ref.run("ping"))


@pytest.mark.virtual
@pytest.mark.parametrize(("knot", "order"), [(False, "young late"), (True, "late young")])
async def test_only_an_actor_that_was_in_a_knot_serves_the_oldest_first(open_world, knot, order):
    async with open_world() as world:
        cast, a, started = await _order_of_starts(world, knot=knot, send=lambda a: a.run("late"))
        assert started == order.split()

        cast.ran.clear()  # its queue has emptied, so the first to come is served first again
        cast.scripts["hold"] = lambda me: asyncio.sleep(2)
        jobs = outcomes(a.run("hold"), world.ref(Agent, "c").run("old"))
        await asyncio.sleep(0.5)
        await asyncio.gather(jobs, a.run("young"))
        assert [name for actor, name in cast.ran if actor == "a"] == ["hold", "young", "late"]


@pytest.mark.virtual
async def test_calls_from_one_task_start_in_order_whatever_their_chains(open_world):
    async def send(a):
        with call_options(new_chain=True):
            await tell(a.run, "first")
        await tell(a.run, "second")
        await a.run("third")

    async with open_world() as world:
        *_, started = await _order_of_starts(world, knot=True, send=send)
        assert started == ["first", "second", "third", "young"]


class Loser(Actor):
    async def job(self, knot: bool) -> None:
        if knot:
            await self.ref(Relay, "a/x").go(["a/y", "a/x"])

    async def other(self) -> None: ...


@pytest.mark.parametrize(("finishing", "alarms"), [("none", 2), ("others", 2), ("some", 0)])
def test_jobs_that_keep_losing_raise_the_alarm_while_it_lasts(finishing, alarms):
    async def scenario(federation):
        events = []
        federation.subscribe(events.append)
        domain = await federation.domain("a")
        for name in "xy":
            await domain.spawn(Relay, name)
        loser = await domain.spawn(Loser, "loser")
        for number in range(80):
            await outcomes(loser.job(finishing != "some" or number % 5 > 0), asyncio.sleep(0.5))
            if finishing == "others":
                await loser.other()
        return [event for event in events if event.kind == "recovery.thrashing"]

    events = simulate(scenario)
    assert [(e.address, e.method, e.finished) for e in events] == [("a/loser", "job", 0)] * alarms
    assert all(event.victims >= 50 for event in events)


def test_knots_that_recur_across_domains_are_each_broken_at_once():
    async def scenario(federation):
        domains = [await federation.domain(name) for name in "abc"]
        a, b, _ = [await domain.spawn(Relay, "x") for domain in domains]
        await domains[2].spawn(Relay, "y")
        front = await domains[0].spawn(Relay, "front", concurrency=2)
        clock, times = asyncio.get_running_loop().time, []
        for _ in range(30):
            at = clock() + 0.2  # until then, the calls from `front` set off probes in vain
            knot = outcomes(a.go(["c/x", "b/x"], at), b.go(["c/y", "a/x"], at))
            await asyncio.sleep(0.01)
            await outcomes(knot, front.go(["a/x"]), front.go(["b/x"]))
            times.append(clock() - at)
        assert federation.snapshot().counters.deadlocks_broken == 30
        return times

    assert max(simulate(scenario, faults=Faults(delay=(0.001, 0.001)))) < 0.05
