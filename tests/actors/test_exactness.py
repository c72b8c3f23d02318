"""A program that finishes within `grace` with recovery off loses no call with it on.

The random programs race, cancel and abandon their calls, and no timeout or error ends a call.
"""

import asyncio
import gc
import logging
import random
from collections import Counter, defaultdict
from contextlib import aclosing, suppress

import anyio

from unknot import Actor, Recovery, RWLock
from unknot.testing import Faults
from unknot.testing.simulation import Simulation

GRACE = 30.0


async def gather(one, other):
    await asyncio.gather(one(), other())


async def task_group(one, other):
    async with asyncio.TaskGroup() as group:
        group.create_task(one())
        await other()


async def body_cancels(one, other):
    async with asyncio.TaskGroup() as group:
        side = group.create_task(one())
        await other()
        side.cancel()


async def sibling_cancels(one, other):
    async def then_cancel():
        await other()
        side.cancel()

    async with asyncio.TaskGroup() as group:
        side = group.create_task(one())
        group.create_task(then_cancel())


async def race(one, other):
    async def then_cancel(work):
        await work()
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(then_cancel, one)
        group.start_soon(then_cancel, other)


async def race_with_the_body(one, other):
    async def then_cancel():
        await other()
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(then_cancel)
        await one()
        group.cancel_scope.cancel()


async def watcher_cancels(one, other):
    async def then_cancel():
        await other()
        side.cancel()

    side = asyncio.create_task(one())
    await asyncio.wait([side, asyncio.create_task(then_cancel())])


def leaving(wait):
    """Whatever has not finished when `wait` ends is left to run."""

    async def join(one, other):
        await wait([asyncio.create_task(one()), asyncio.create_task(other())])

    return join


async def glance(tasks):
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(tasks[0]), 1.5)


async def wait_a_while(tasks):
    with anyio.move_on_after(1.5):
        await asyncio.wait(tasks)


JOINS = [
    gather,
    task_group,
    body_cancels,
    sibling_cancels,
    watcher_cancels,
    race,
    race_with_the_body,
    leaving(lambda tasks: asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)),
    leaving(lambda tasks: next(iter(asyncio.as_completed(tasks)))),
    leaving(lambda tasks: asyncio.wait(tasks, timeout=1.5)),
    leaving(glance),
    leaving(wait_a_while),
]


def random_step(rng, addresses, here, depth):
    kind = rng.choice(("sleep", "call", "call", "join", "join", "join", "lock", "stream"))
    pause, inner = rng.random(), lambda at=here: random_step(rng, addresses, at, depth - 1)
    if not depth or kind == "sleep":
        return ("sleep", pause)
    if kind == "join":
        return (kind, pause, rng.randrange(len(JOINS)), inner(), inner())
    if kind == "lock":
        return (kind, pause, inner())
    there = rng.choice([address for address in addresses if address != here])
    return (kind, pause, there, inner(there))


class Player(Actor):
    def __init__(self, locks):
        self._locks = locks

    async def play(self, step: list) -> None:
        await self._perform(step)

    async def items(self, step: list):
        yield 1
        await self._perform(step)
        yield 2

    async def _perform(self, step):
        await asyncio.sleep(step[1])  # so that no two things ever happen at one instant
        match step:
            case ("call", _, there, inner):
                await self.ref(Player, there).play(inner)
            case ("stream", _, there, inner):
                async with aclosing(self.ref(Player, there).items(inner)) as items:
                    while await asyncio.ensure_future(anext(items, None)):
                        pass
            case ("lock", _, inner):
                async with self._locks[self.domain.name].write():
                    await self._perform(inner)
            case ("join", _, join, one, other):
                await JOINS[join](lambda: self._perform(one), lambda: self._perform(other))


def run_program(seed, mode):
    """Whether it finished in time, and the events that it caused."""
    rng = random.Random(seed)
    addresses = rng.choice((["a/x", "a/y"], ["a/x", "b/y"], ["a/x", "a/y", "b/z"]))
    jobs = [(at, random_step(rng, addresses, at, 4)) for at in addresses[:2]]

    async def scenario(federation):
        events, locks = Counter(), defaultdict(RWLock)
        federation.subscribe(lambda event: events.update([event.kind]))
        domains = {name: await federation.domain(name) for name in "ab"}
        for address in addresses:
            await domains[address[0]].spawn(lambda: Player(locks), address[2:])
        before = asyncio.all_tasks()
        calls = [domains["a"].ref(Player, at).play(step) for at, step in jobs]
        running = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(GRACE)
        finished = running.done() and asyncio.all_tasks() <= before
        errors = [each for each in running.result() if each] if running.done() else []
        outcome = finished and not errors, events.copy()
        await federation.drain()
        return outcome

    simulation = Simulation(scenario, seed, Faults(), Recovery(mode, grace=GRACE), limit=100)
    simulation.allow_lost_calls = True  # those that are drained
    return simulation.run()


def check(seeds):
    counts = Counter()
    for seed in seeds:
        if run_program(seed, "off")[0]:
            finished, events = run_program(seed, "ticketed")
            assert (seed, finished, events["deadlock.broken"]) == (seed, True, 0)
            counts.update(finished=1, looked_stuck=bool(events["deadlock.detected"]))
    return counts


def test_a_program_that_finishes_by_itself_loses_no_call(caplog):
    caplog.set_level(logging.CRITICAL)
    counts = check(range(150))
    gc.collect()  # abandoned tasks log their errors when they go, and the log is quiet only now
    assert counts["finished"] > 50
    assert counts["looked_stuck"] > 15
