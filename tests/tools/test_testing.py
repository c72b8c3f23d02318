import asyncio
import os
import random
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

from tests.tools import explored_app as app
from unknot import Actor, DeadlockError, DomainUnreachable, Recovery, RecoveryInterlockError
from unknot.testing import Crash, Faults, Partition, SimulationFailed, explore, simulate


class Ledger(Actor):
    def __init__(self, log):
        self.log = log
        self.count = 0

    async def on_stop(self):
        self.log.append("stopped")

    async def add(self, entry: int, seconds: float = 0.0) -> int:
        self.log.append(entry)
        await asyncio.sleep(seconds)
        self.count += 1
        return self.count


def now():
    return asyncio.get_running_loop().time()


async def remote_ledger(federation):
    log = []
    alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
    await beta.spawn(partial(Ledger, log), "ledger")
    return alpha.ref(Ledger, "beta/ledger"), log


def test_one_seed_gives_the_same_events_in_any_process():
    def events(seed, hash_seed):
        env = {**os.environ, "PYTHONHASHSEED": hash_seed}
        command = [sys.executable, app.__file__, seed]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    first = events("7", "1")
    assert first.count("DeadlockBroken(") >= 4
    assert first == events("7", "2")
    assert first != events("8", "1")


def test_time_is_virtual_and_the_callers_random_state_is_kept():
    async def scenario(federation):
        await asyncio.sleep(3600)
        return now(), random.random()

    state = random.getstate()
    time, draw = simulate(scenario, seed=3)
    assert (time, draw) == (pytest.approx(3600), random.Random(3).random())
    assert random.getstate() == state


def test_a_hang_fails_with_the_wait_graph():
    with pytest.raises(SimulationFailed, match="seed 4: it hangs") as failure:
        simulate(app.hangs, seed=4)
    assert "The wait graph:\n  alpha -> alpha/agent.stick (running)" in str(failure.value)
    assert [wait.method for wait in failure.value.snapshot.waits] == ["stick"]


def test_a_lost_call_fails_with_the_wait_graph():
    with pytest.raises(SimulationFailed) as failure:
        simulate(app.loses)
    assert "nobody awaited the LookupError from alpha/agent.fail" in str(failure.value)
    assert "beta -> beta/agent.stick" in str(failure.value)


def test_an_app_whose_timer_rings_at_each_look_is_not_taken_to_hang():
    async def scenario(federation):
        for _ in range(1000):
            await asyncio.sleep(0.5)
        return "finished"

    assert [simulate(scenario, seed=seed) for seed in range(3)] == ["finished"] * 3


def test_a_hang_is_reported_even_if_the_clean_up_hangs_too():
    async def scenario(federation):
        try:
            await app.hangs(federation)
        finally:
            await asyncio.Event().wait()

    with pytest.raises(SimulationFailed, match="it hangs"):
        simulate(scenario)


@pytest.mark.parametrize(("pause", "problem"), [(0, "it spins"), (1, "still running after 50 ")])
def test_polling_for_ever_fails(pause, problem):
    async def scenario(federation):
        while True:  # noqa: ASYNC110
            await asyncio.sleep(pause)

    with pytest.raises(SimulationFailed, match=problem):
        simulate(scenario, limit=50)


def test_many_calls_in_one_instant_are_no_spin():
    async def scenario(federation):
        [agent] = await app.agents(federation, "alpha")
        for _ in range(80):
            await agent.advise()
            for _ in range(1000):
                await asyncio.sleep(0)
        return now()

    assert simulate(scenario) == 0


def test_a_call_takes_the_delay_each_way():
    async def scenario(federation):
        ledger, _ = await remote_ledger(federation)
        await ledger.add(0)  # the first call also pays for the greeting
        began = now()
        await ledger.add(1)
        return now() - began

    trips = {simulate(scenario, seed=seed, faults=Faults((0.05, 0.1))) for seed in range(10)}
    assert len(trips) == 10
    assert 0.1 <= min(trips) < max(trips) <= 0.2


@pytest.mark.parametrize(("loss", "duplicate"), [(0.2, 0.0), (0.0, 1.0), (0.2, 0.5)])
def test_calls_run_once_and_in_order_under_loss_and_duplication(loss, duplicate):
    async def scenario(federation):
        ledger, log = await remote_ledger(federation)
        replies = [await ledger.add(entry) for entry in range(20)]
        assert (log, replies) == (list(range(20)), list(range(1, 21)))
        return now(), federation.snapshot().counters.repeats_dropped

    for seed in range(10):
        took, repeats = simulate(scenario, seed=seed, faults=Faults((0, 0), loss, duplicate))
        assert (took > 0) == (loss > 0)  # only a resend takes time
        assert repeats > 0 or not duplicate


def test_under_heavy_loss_a_call_runs_at_most_once_or_fails_by_name():
    outcomes = set()

    async def scenario(federation):
        ledger, log = await remote_ledger(federation)
        for entry in range(10):
            try:
                await ledger.add(entry)
                runs, outcome = {1}, "replied"
            except DomainUnreachable as error:
                runs, outcome = {0} if error.started is False else {0, 1}, "failed"
            await asyncio.sleep(1)
            assert log.count(entry) in runs
            outcomes.add(outcome)
        assert len(log) == len(set(log))

    assert explore(scenario, seeds=20, faults=Faults((0, 0.05), 0.7, 0.3)).failures == []
    assert outcomes == {"replied", "failed"}


def test_total_loss_lets_nothing_through_until_it_ends():
    async def scenario(federation):
        ledger, _ = await remote_ledger(federation)
        await ledger.add(0)
        return now()

    assert 1 <= simulate(scenario, faults=Faults(loss=1.0, duplicate=1.0, until=1.0)) < 2


def test_a_short_partition_only_delays_and_a_long_one_fails_by_name():
    async def scenario(federation):
        ledger, log = await remote_ledger(federation)
        await ledger.add(0)
        assert 1 <= now() < 2
        await asyncio.sleep(10 - now())
        with pytest.raises(DomainUnreachable, match="beta") as failure:
            await ledger.add(1)
        assert failure.value.started is False
        await asyncio.sleep(20)
        await ledger.add(2)
        return list(log)

    cuts = [Partition(["beta"], end=1), Partition(["beta"], start=9, end=30)]
    assert simulate(scenario, faults=Faults(partitions=cuts)) == [0, 2]


def test_domains_on_one_side_of_a_partition_reach_each_other():
    async def scenario(federation):
        one, _, _ = await app.agents(federation, "alpha", "beta", "gamma")
        with pytest.raises(DomainUnreachable):
            await one.work("gamma/agent")
        return await one.work("beta/agent")

    faults = Faults(partitions=[Partition(["alpha", "beta"])])
    assert simulate(scenario, faults=faults) == "beta/agent"


@pytest.mark.parametrize("restart_after", [None, 0.0, 1.0, 8.0])
def test_a_crash_fails_open_calls_and_a_restart_brings_new_instances(restart_after):
    async def scenario(federation):
        ledger, log = await remote_ledger(federation)
        assert await ledger.add(0) == 1
        with pytest.raises(DomainUnreachable) as failure:
            await ledger.add(1, 60.0)
        assert failure.value.started is not False
        assert now() < 10
        await asyncio.sleep(10)
        count = None
        with suppress(DomainUnreachable):
            count = await ledger.add(2)
        return count, list(log)

    faults = Faults((0.001, 0.005), crashes=[Crash("beta", 1.0, restart_after)])
    expected = (None, [0, 1]) if restart_after is None else (1, [0, 1, 2])
    assert [simulate(scenario, seed=seed, faults=faults) for seed in range(5)] == [expected] * 5


def test_each_finding_gives_the_seed_that_repeats_it():
    ticks = []
    found = explore(app.racy, seeds=30, progress=lambda: ticks.append(None))
    failed = [finding.seed for finding in found.failures]
    assert found.runs == len(ticks) == 30
    assert 0 < len(failed) < 30
    assert [finding.seed for finding in found.deadlocks] == failed
    assert {finding.cycle for finding in found.deadlocks} == {("alpha/agent", "beta/agent")}
    for seed in range(30):
        if seed in failed:
            with pytest.raises(DeadlockError):
                simulate(app.racy, seed=seed, faults=found.faults)
        else:
            simulate(app.racy, seed=seed, faults=found.faults)


@pytest.mark.parametrize("error", [SystemExit, asyncio.CancelledError, KeyError])
def test_whatever_the_scenario_raises_is_a_finding(error):
    async def scenario(federation):
        await app.agents(federation, "alpha")
        raise error

    found = explore(scenario, seeds=[5, 9]).failures
    assert [(one.seed, one.message) for one in found] == [(5, error.__name__), (9, error.__name__)]


def test_a_task_groups_failure_is_named_by_its_cause():
    async def scenario(federation):
        async with asyncio.TaskGroup() as group:
            group.create_task(app.shouts(federation))

    [finding] = explore(scenario, seeds=1).failures
    assert finding.message.startswith("ValueError: ")
    assert finding.where.endswith(f"explored_app.py:{app.shouts.__code__.co_firstlineno + 1}")


def explore_with(**faults):
    return explore(app.sound, faults=Faults(**faults))


@pytest.mark.parametrize(
    ("attempt", "error", "cause"),
    [
        (lambda: Faults(delay=0.1), TypeError, "delay is a range"),
        (lambda: Faults(delay=(2, 1)), ValueError, "least, greatest"),
        (lambda: Faults(loss=10), ValueError, "loss is a share"),
        (lambda: Faults(duplicate=float("nan")), ValueError, "duplicate"),
        (lambda: Faults(partitions=Partition(["a"])), TypeError, "partitions must be a list"),
        (lambda: Faults(crashes=iter([Crash("a", 1)])), TypeError, "crashes must be a list"),
        (lambda: Faults(crashes=["a"]), TypeError, "must be a Crash"),
        (lambda: Partition("alpha"), TypeError, "list of domains"),
        (lambda: Partition(["a"], start=2, end=1), ValueError, "end - start"),
        (lambda: Partition(["a"], end="1"), TypeError, "end must be a number"),
        (lambda: Crash("a", at=-1), ValueError, "at must be"),
        (lambda: simulate(app.plain), TypeError, "async def"),
        (lambda: simulate(app.sound, seed=-1), ValueError, "seed"),
        (lambda: simulate(app.sound, recovery="off"), TypeError, "must be a Recovery"),
        (lambda: simulate(app.sound, faults=Faults((0, 1))), RecoveryInterlockError, "timeout"),
        (lambda: explore(app.takes_nothing), TypeError, "takes one argument"),
        (lambda: explore(app.ignores_its_federation), ValueError, "started no domain"),
        (lambda: explore(app.sound, seeds=0), ValueError, "seeds"),
        (lambda: explore(app.sound, seeds=[]), ValueError, "seeds is empty"),
        (lambda: explore(app.sound, recovery=Recovery(), limit=0), ValueError, "limit"),
        (lambda: explore_with(partitions=[Partition(["btea"])]), ValueError, "btea.*alpha, beta"),
        (lambda: explore_with(crashes=[Crash("btea", 0.001)]), ValueError, "btea.*alpha, beta"),
        (lambda: explore_with(crashes=[Crash("btea", 99)]), ValueError, "btea.*alpha, beta"),
    ],
)
def test_bad_settings_get_named_errors(attempt, error, cause):
    with pytest.raises(error, match=cause):
        attempt()


@pytest.mark.parametrize("run", [simulate, explore])
async def test_a_running_loop_is_refused(run):
    with pytest.raises(RuntimeError, match="plain `def` test"):
        run(app.sound)


def test_a_restart_leaves_it_to_an_actor_to_spawn_what_its_background_work_spawned():
    class Helper(Actor):
        async def ping(self) -> str:
            return "pong"

    class Starter(Actor):
        async def on_start(self):
            self.start_soon(self.domain.spawn, Helper, "helper")

    async def scenario(federation):
        home = await federation.domain("home")
        await home.spawn(Starter, "starter")
        await asyncio.sleep(3)
        return await home.ref(Helper, "home/helper").ping()

    assert simulate(scenario, faults=Faults(crashes=[Crash("home", 1, 1)])) == "pong"
