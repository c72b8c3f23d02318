"""A faulty peer in live traffic: `odd` is a real domain whose frames and packets are damaged.

`UNKNOT_FUZZ_SEEDS=0:2000 pytest tests/transport/test_fuzz.py` tries more seeds.
"""

import asyncio
import os
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from typing import get_args

import pytest
from msgspec import msgpack

from tests.transport.mutation import Mutator
from unknot import (
    SLA,
    Actor,
    Admission,
    ArrivalBound,
    DeadlockError,
    Recovery,
    RWLock,
    contract,
    delegate,
    residual_capacity,
    stop,
    tell,
)
from unknot.actors.kernel import events as domain_events
from unknot.core.recovery import Control
from unknot.testing import Crash, Faults
from unknot.testing.simulation import Simulation
from unknot.transport.port import Frame
from unknot.transport.reliable.packets import WIRE_VERSION, Packet
from unknot.transport.workload import Workload

SEEDS = range(*map(int, os.environ.get("UNKNOT_FUZZ_SEEDS", "0:12").split(":")))
HONEST = ("alpha", "beta")
NAMES = (*HONEST, "odd")
STEPS = 60
DECODERS = {"work": msgpack.Decoder(Frame[Workload]), "control": msgpack.Decoder(Frame[Control])}


class Agent(Actor):
    def __init__(self):
        self.lock = RWLock()

    async def work(self, value: int = 0, peer: "Agent | None" = None) -> int:
        async with self.lock.write():
            await asyncio.sleep(0.005)
        return value

    async def relay(self, path: list[str]) -> str:
        await asyncio.sleep(0.01)
        return await self.ref(Agent, path[0]).relay(path[1:4]) if path else "done"

    async def count(self) -> AsyncIterator[int]:
        for index in range(20):
            yield index

    async def fail(self) -> None:
        raise ExceptionGroup("two", [KeyError("one"), DeadlockError("two", cycle=["a/b"])])


async def spawn_actors(domain):
    """Those that are missing: any domain that may call an actor may stop it."""
    pool = {"concurrency": 2, "admission": Admission(evictable=["work"])}
    for name, settings in {"agent": {}, "pool": pool}.items():
        with suppress(ValueError):
            await domain.spawn(Agent, name, **settings)


def knot(domains):
    calls = (
        domain.ref(Agent, f"{domain.name}/agent").relay([f"{after.name}/agent"])
        for domain, after in zip(domains, [*domains[1:], domains[0]], strict=True)
    )
    return asyncio.gather(*calls, return_exceptions=True)


async def use(domains, rng):
    caller, callee, third = rng.sample(domains, 3)
    agent, pool = (caller.ref(Agent, f"{callee.name}/{name}") for name in ("agent", "pool"))
    sla = SLA(rng.choice([0.006, 0.02, 1.0]), latency_p99=rng.choice([None, 0.5]))
    match rng.randrange(11):
        case 0:
            await agent.work(1, peer=pool)
        case 1:
            await tell(agent.relay, [f"{third.name}/agent"])
        case 2:
            async with aclosing(agent.count()) as items:
                _ = [item async for item in items]
        case 3:
            await agent.fail()
        case 4:
            await asyncio.wait_for(agent.relay([]), 0.005)
        case 5:
            key, size = rng.choice([None, "key"]), rng.choice([None, 3.0])
            run = delegate(pool.work, sla, size=size, key=key, accept=lambda _: rng.random() < 0.5)
            await asyncio.gather(*map(run, range(5)), return_exceptions=True)
        case 6:
            async with contract(pool.work, SLA(1.0), ArrivalBound(1.0, 2)) as run:
                await run(1)
                await residual_capacity(pool)
        case 7:
            await agent.relay([f"{third.name}/agent", f"{callee.name}/agent"])
        case 8:
            await knot([caller, callee])
        case 9:
            await knot([caller, callee, third])
        case 10 if rng.random() < 0.2:
            await stop(agent)


class Saboteur:
    """It sits in `odd`'s link, above the sessions and below them."""

    def __init__(self, network, rng):
        self.rng, self.mutator, self.sent = rng, Mutator(rng), []
        link = network.links["odd"]
        self._send_work, self._send_control = link.send_work, link.send_control
        self._send_packet = link.wire.send
        link.send_work = lambda peer, frame: self._frame(peer, "work", frame)
        link.send_control = lambda peer, frame, topic: self._frame(peer, "control", frame)
        link.wire.send = self._packet

    def make_up(self):
        rng, invent, peer = self.rng, self.mutator.invent, self.rng.choice(HONEST)
        for lane, family in (("work", Workload), ("control", Control)):
            for cls in rng.sample(get_args(family), 3):
                self._send(peer, lane, msgpack.encode([0, invent(cls)]))
        lane = rng.choice(["work", "control"])
        self._send_packet(peer, lane, msgpack.encode([WIRE_VERSION, invent(Packet)]))
        if self.sent:
            self._send_packet(*rng.choice(self.sent))

    def _frame(self, peer, lane, frame):
        self.mutator.learn(frame)
        frames = [self.mutator.damage(frame) for _ in range(self.rng.choice([0, 0, 1, 3]))]
        if self.rng.random() < 0.4:
            frames.insert(0, self.mutator.stretch(frame, DECODERS[lane].decode))
        for each in [*frames, frame]:
            self._send(peer, lane, each)

    def _send(self, peer, lane, frame):
        if self.rng.random() < 0.02:
            lane = "work" if lane == "control" else "control"
        if lane == "work":
            self._send_work(peer, frame)
        else:
            self._send_control(peer, frame, object())

    def _packet(self, peer, lane, packet):
        self.sent.append((peer, lane, packet))
        if self.rng.random() < 0.05:  # more would leave no session standing for the frames
            self._send_packet(peer, lane, self.mutator.damage(packet))
        self._send_packet(peer, lane, packet)


async def fuzz(federation, seed):
    loop, rng, raised, refused = asyncio.get_running_loop(), random.Random(seed), [], []
    loop.set_exception_handler(lambda loop, context: raised.append(context))
    federation.subscribe(lambda event: event.kind == "message.refused" and refused.append(event))
    domains = [await federation.domain(name) for name in NAMES]
    saboteur, tasks = Saboteur(federation._network, rng), []
    for _ in range(STEPS):
        for step in (*map(spawn_actors, domains), use(domains, rng)):
            # With a limit, since `odd` may stay alive and never answer.
            tasks.append(asyncio.create_task(asyncio.wait_for(step, 0.3)))
        await asyncio.sleep(rng.choice([0.003, 0.013, 0.05]))
        saboteur.make_up()
    await asyncio.gather(*tasks, return_exceptions=True)
    await federation.suffer(Crash("odd", at=0))
    await asyncio.sleep(100)  # every lease and presumed wait runs out

    for context in raised:
        raise context.get("exception") or AssertionError(context)
    # What `odd` said must not make the others say anything to each other that is refused.
    assert {event.sender for event in refused if event.domain in HONEST} == {"odd"}, [
        event for event in refused if event.domain in HONEST and event.sender != "odd"
    ]
    snapshot = federation.snapshot()
    assert (snapshot.waits, snapshot.recoveries, snapshot.counters.pins) == ([], [], 0)
    await check_that_they_serve(federation, *domains[:2])


async def check_that_they_serve(federation, alpha, beta):
    for domain in (alpha, beta):
        await spawn_actors(domain)
    broken = federation.snapshot().counters.deadlocks_broken
    async with asyncio.timeout(1):
        assert await delegate(beta.ref(Agent, "alpha/pool").work, SLA(10.0))(7) == 7
        outcomes = await knot([alpha, beta])
    assert Counter(map(type, outcomes)) == {str: 1, DeadlockError: 1}
    assert federation.snapshot().counters.deadlocks_broken == broken + 1


@pytest.mark.parametrize("seed", SEEDS)
def test_domains_outlive_a_peer_that_sends_anything(seed, monkeypatch):
    monkeypatch.setattr(domain_events, "_MAX_REFUSALS_PER_SECOND", 10**9)
    recovery = Recovery("coordinated", coordinator="alpha") if seed % 3 == 2 else Recovery()
    simulation = Simulation(
        partial(fuzz, seed=seed), seed, Faults(delay=(0, 0.001)), recovery, 1000
    )
    simulation.allow_lost_calls = True
    simulation.run()
