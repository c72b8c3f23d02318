"""The coordinated mode on the real runtime, with its coordinator in and out of reach."""

import asyncio

import pytest

from unknot import Actor, DeadlockError, Recovery
from unknot.testing import Crash, Faults, Partition, simulate

COORDINATED = Recovery("coordinated")
LINKS = (0.001, 0.005)
BACK_AT = 20.0
OUTAGES = {
    "partition": Faults(LINKS, partitions=[Partition(["coordinator"], end=BACK_AT)]),
    "crash": Faults(LINKS, crashes=[Crash("coordinator", at=0.0, restart_after=BACK_AT)]),
}


class Agent(Actor):
    async def work(self, peer: str) -> str:
        await asyncio.sleep(0.1)
        try:
            return await self.ref(Agent, peer).advise()
        except DeadlockError:
            return "gave way"

    async def advise(self) -> str:
        return "advice"


async def tie(federation, *knots):
    """Each knot is a ring through the named domains."""
    events, jobs = [], []
    federation.subscribe(events.append)
    names = dict.fromkeys(name for knot in knots for name in knot)
    domains = {name: await federation.domain(name) for name in names}
    for number, knot in enumerate(knots):
        for place, name in enumerate(knot):
            agent = await domains[name].spawn(Agent, f"{number}-{place}")
            following = (place + 1) % len(knot)
            jobs.append(agent.work(f"{knot[following]}/{number}-{following}"))
    return asyncio.gather(*jobs), events


def seen(events, kind):
    return [event for event in events if event.kind == kind]


async def assert_at_rest(federation):
    await asyncio.sleep(6)  # a lease
    snapshot = federation.snapshot()
    assert (snapshot.waits, snapshot.recoveries, snapshot.counters.pins) == ([], [], 0)


@pytest.mark.parametrize("outage", OUTAGES)
def test_without_its_coordinator_it_escalates_aborts_nothing_and_recovers_on_return(outage):
    async def scenario(federation):
        jobs, events = await tie(federation, ["alpha", "beta", "gamma"])
        await asyncio.sleep(BACK_AT - 0.01)
        escalations = seen(events, "recovery.escalated")
        assert {event.reason for event in escalations} == {
            "the coordinator (coordinator) does not answer"
        }
        assert 2 <= escalations[0].time < 3
        assert len(escalations) == len({event.domain for event in escalations})
        assert seen(events, "deadlock.detected")
        assert not seen(events, "deadlock.broken")
        assert [wait.state for wait in federation.snapshot().waits].count("queued") == 3

        assert sorted(await jobs) == ["advice", "advice", "gave way"]
        [broken] = seen(events, "deadlock.broken")
        assert BACK_AT <= broken.time < BACK_AT + 7.5  # lease + timeout + scan_interval
        await assert_at_rest(federation)

    for seed in range(8):
        simulate(scenario, seed=seed, faults=OUTAGES[outage], recovery=COORDINATED)


def test_a_knot_inside_one_domain_needs_no_coordinator():
    async def scenario(federation):
        jobs, events = await tie(federation, ["alpha", "alpha"])
        assert sorted(await jobs) == ["advice", "gave way"]
        assert not seen(events, "recovery.escalated")
        return seen(events, "deadlock.broken")[0].time

    assert simulate(scenario, faults=OUTAGES["partition"], recovery=COORDINATED) < 1


def test_a_named_coordinator_that_never_started_is_escalated():
    async def scenario(federation):
        jobs, events = await tie(federation, ["alpha", "beta"])
        await asyncio.sleep(10)
        assert "(hq) does not answer" in seen(events, "recovery.escalated")[0].reason
        assert not jobs.done()
        await federation.domain("hq")
        return sorted(await jobs)

    recovery = Recovery("coordinated", coordinator="hq")
    assert simulate(scenario, recovery=recovery) == ["advice", "gave way"]


@pytest.mark.parametrize(
    "faults",
    [Faults(LINKS), Faults(LINKS, loss=0.1, duplicate=0.2), *OUTAGES.values()],
    ids=["sound", "lossy", *OUTAGES],
)
def test_knots_that_could_interlock_cost_one_victim_each(faults):
    async def scenario(federation):
        knots = ["alpha", "beta"], ["beta", "gamma"], ["gamma", "alpha"]
        jobs, events = await tie(federation, *knots)
        assert sorted(await jobs) == ["advice"] * 3 + ["gave way"] * 3
        assert not seen(events, "recovery.interlocked")
        await assert_at_rest(federation)

    for seed in range(8):
        simulate(scenario, seed=seed, faults=faults, recovery=COORDINATED)
