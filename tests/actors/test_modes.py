"""The recovery modes side by side, the alarm, and the timeout rule."""

import asyncio
from functools import partial

import pytest

from unknot import (
    Actor,
    DeadlineExceeded,
    DeadlockError,
    Recovery,
    RecoveryInterlockError,
    call_options,
    stop,
)
from unknot.testing import Faults, Partition, simulate

DOMAINS = ["alpha", "beta", "gamma"]
LINKS = Faults(delay=(0.020, 0.025))
DETECTING_MODES = ["ticketed", "coordinated", "detect", "autonomous"]


class Agent(Actor):
    async def ask(self, peer: str, think: float) -> str:
        await asyncio.sleep(think)
        return await self.ref(Agent, peer).answer()

    async def dismiss(self, peer: str) -> None:
        await asyncio.sleep(0.1)
        await stop(self.ref(Agent, peer))

    async def answer(self) -> str:
        return "answered"


def scanning(mode):
    return Recovery(mode, probe_after=0.5, scan_interval=0.5, unsafe=mode == "autonomous")


class Ring:
    """One knot between each domain and the next, with its victim in the next."""

    def __init__(self, federation):
        self.federation, self.events, self.domains, self.agents = federation, [], {}, {}
        federation.subscribe(self.events.append)

    async def start(self, names=DOMAINS):
        for name in names:
            self.domains[name] = await self.federation.domain(name)
            await self.spawn(name, "low", "high")
        return self

    async def spawn(self, domain, *names):
        for name in names:
            self.agents[f"{domain}/{name}"] = await self.domains[domain].spawn(Agent, name)

    def tie(self, low, high):
        return [self._ask(low, high, 0.2, priority=0), self._ask(high, low, 0.1, priority=1)]

    def tie_all(self):
        names = list(self.domains)
        pairs = zip(names, names[1:] + names[:1], strict=True)
        jobs = [job for here, there in pairs for job in self.tie(f"{here}/low", f"{there}/high")]
        return asyncio.gather(*jobs, return_exceptions=True)

    def _ask(self, agent, peer, think, priority):
        with call_options(priority=priority):
            return asyncio.ensure_future(self.agents[agent].ask(peer, think))

    def seen(self, kind):
        return [event for event in self.events if event.kind == kind]

    def raised(self, kind):
        return sorted(event.domain for event in self.seen(kind))

    def assert_at_rest(self):
        snapshot = self.federation.snapshot()
        assert (snapshot.waits, snapshot.recoveries, snapshot.counters.pins) == ([], [], 0)


def test_autonomous_is_refused_unless_unsafe():
    with pytest.raises(RecoveryInterlockError, match="unsafe=True"):
        Recovery("autonomous")
    assert Recovery("autonomous", unsafe=True).mode == "autonomous"


@pytest.mark.parametrize("names", [DOMAINS[:2], DOMAINS])
def test_the_interlock_forms_raises_both_alarms_and_ends_with_a_drain(names):
    async def scenario(federation):
        ring = await Ring(federation).start(names)
        for round_ in (1, 2):  # the alarms are armed again after a drain
            jobs = ring.tie_all()
            await asyncio.sleep(30)
            assert not jobs.done()
            assert ring.raised("recovery.stalled") == sorted(names * round_)
            assert ring.raised("recovery.interlocked") == sorted(names * round_)
            await federation.drain()
            assert {type(result) for result in await jobs} == {DeadlockError}
            await asyncio.sleep(1)
            ring.assert_at_rest()
        assert tuple(names) in [event.domains for event in ring.seen("recovery.interlocked")]
        assert ring.seen("recovery.escalated") == ring.seen("deadlock.broken") == []
        assert await ring.agents["alpha/low"].ask("beta/high", 0) == "answered"

    simulate(scenario, faults=LINKS, recovery=scanning("autonomous"))


def test_an_abort_in_flight_is_never_a_workload_edge():
    async def scenario(federation):
        ring = await Ring(federation).start()
        jobs = ring.tie_all()
        await asyncio.sleep(0.4)
        before = federation.snapshot()
        await asyncio.sleep(30)
        during = federation.snapshot()
        aborts = {r.domain: r.waiting_for for r in during.recoveries if r.phase == "aborting"}
        assert aborts == {"alpha": ("beta",), "beta": ("gamma",), "gamma": ("alpha",)}
        assert (before.recoveries, len(before.waits)) == ([], 12)
        assert during.waits == before.waits
        assert {len(event.cycle) for event in ring.seen("deadlock.detected")} == {2}
        jobs.cancel()

    simulate(scenario, faults=LINKS, recovery=scanning("autonomous"))


def test_the_alarm_sees_an_interlock_that_outlives_its_knots():
    """Timeouts free the actors, and they go on with local work. The domains stay cut off."""

    async def scenario(federation):
        ring = await Ring(federation).start()
        with call_options(timeout=3):
            assert {type(result) for result in await ring.tie_all()} == {DeadlineExceeded}
        for _ in range(100):
            await asyncio.gather(asyncio.sleep(0.1), *(a.answer() for a in ring.agents.values()))
        assert ring.raised("recovery.interlocked") == DOMAINS
        with call_options(timeout=3), pytest.raises(DeadlineExceeded):
            await ring.agents["alpha/low"].ask("beta/high", 0)

    simulate(scenario, faults=LINKS, recovery=scanning("autonomous"))


def test_a_growing_pile_of_knots_does_not_put_off_the_alarm():
    async def scenario(federation):
        ring = await Ring(federation).start(["alpha"])
        jobs = []
        for number in range(10):
            await ring.spawn("alpha", f"a{number}", f"b{number}")
            await ring.agents[f"alpha/a{number}"].answer()
            jobs += ring.tie(f"alpha/a{number}", f"alpha/b{number}")
            await asyncio.sleep(1)
        (alarm,) = ring.seen("recovery.stalled")
        assert 6 <= alarm.time <= 7
        asyncio.gather(*jobs, return_exceptions=True).cancel()

    simulate(scenario, recovery=Recovery("detect"))


@pytest.mark.parametrize("mode", DETECTING_MODES)
def test_the_alarm_fires_in_every_mode_for_a_knot_that_cannot_be_broken(mode):
    async def scenario(federation):
        ring = await Ring(federation).start(["alpha"])
        low, high = ring.agents.values()
        jobs = asyncio.gather(
            low.dismiss("alpha/high"), high.dismiss("alpha/low"), return_exceptions=True
        )
        await asyncio.sleep(20)
        (alarm,) = ring.seen("recovery.stalled")
        assert alarm.in_progress == 1
        assert 6 <= alarm.seconds <= 6.5
        assert ring.seen("recovery.interlocked") == []
        await federation.drain()
        await jobs

    simulate(scenario, recovery=scanning(mode))


@pytest.mark.parametrize("mode", ["ticketed", "coordinated", "autonomous"])
def test_the_alarm_stays_quiet_under_a_steady_flow_of_recoveries(mode):
    async def scenario(federation):
        ring = await Ring(federation).start(["alpha", "beta"])

        async def tie_again_and_again(number):
            await ring.spawn("alpha", f"a{number}")
            await ring.spawn("beta", f"b{number}")
            await asyncio.sleep(number / 10)
            while asyncio.get_running_loop().time() < 15:
                jobs = ring.tie(f"alpha/a{number}", f"beta/b{number}")
                await asyncio.gather(*jobs, return_exceptions=True)

        await asyncio.gather(*map(tie_again_and_again, range(6)))
        assert len(ring.seen("deadlock.broken")) > 50
        assert {event.kind for event in ring.events} == {"deadlock.detected", "deadlock.broken"}

    simulate(scenario, faults=LINKS, recovery=Recovery(mode, unsafe=mode == "autonomous"))


def test_a_timeout_known_to_be_too_short_is_refused_at_start():
    with pytest.raises(RecoveryInterlockError, match="raise timeout"):
        Recovery(probe_after=0.5, timeout=0.5)

    async def scenario(federation):
        await federation.domain("alpha")

    slow = Faults(delay=(0.1, 0.5))
    with pytest.raises(RecoveryInterlockError, match="Use 4 or more"):
        simulate(scenario, faults=slow, recovery=Recovery(timeout=3.9))
    simulate(scenario, faults=slow, recovery=Recovery(timeout=4.0))


def test_slow_round_trips_lengthen_the_wait_instead_of_ending_it():
    async def scenario(federation):
        ring = await Ring(federation).start(["alpha", "beta"])
        jobs = asyncio.gather(*ring.tie("alpha/low", "beta/high"), return_exceptions=True)
        low, high = await jobs
        assert (type(low), high) == (DeadlockError, "answered")
        assert ring.raised("recovery.slow") == ["alpha", "beta"]
        for event in ring.seen("recovery.slow"):
            assert (event.round_trip, event.timeout) == pytest.approx((1.8, 7.2))
        assert ring.seen("recovery.escalated") == ring.seen("recovery.stalled") == []

    # `unsafe` lets it start, as if the link had become slow only later.
    simulate(scenario, faults=Faults(delay=(0.9, 0.9)), recovery=Recovery(timeout=2.0, unsafe=True))


async def interlocks(names, federation):
    ring = await Ring(federation).start(names)
    jobs = ring.tie_all()
    await asyncio.wait([jobs], timeout=20)
    if ring.seen("recovery.interlocked"):
        jobs.cancel()
        return True
    assert [type(result) for result in jobs.result()] == [DeadlockError, str] * len(names)
    await asyncio.sleep(5)
    ring.assert_at_rest()
    assert ring.seen("recovery.stalled") == []
    return False


@pytest.mark.parametrize("names", [DOMAINS[:2], DOMAINS])
@pytest.mark.parametrize("mode", ["autonomous", "coordinated", "ticketed"])
def test_only_the_autonomous_mode_interlocks(mode, names):
    lossy = Faults(delay=(0.001, 0.025), loss=0.02, duplicate=0.05)
    count = sum(
        simulate(partial(interlocks, names), seed=seed, faults=faults, recovery=scanning(mode))
        for seed in range(20)
        for faults in (LINKS, lossy)
    )
    assert count > 10 if mode == "autonomous" else count == 0


def test_a_snapshot_does_not_upset_the_release_that_follows_the_victims_error(caplog):
    async def scenario(federation):
        ring = await Ring(federation).start()
        jobs = ring.tie_all()
        await asyncio.sleep(9)
        assert len(federation.snapshot().recoveries) == 6
        assert [type(result) for result in await jobs] == [DeadlockError, str] * 3
        await asyncio.sleep(1)
        ring.assert_at_rest()

    outage = Faults(LINKS.delay, partitions=[Partition(["coordinator"], end=10)])
    simulate(scenario, faults=outage, recovery=scanning("coordinated"))
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
