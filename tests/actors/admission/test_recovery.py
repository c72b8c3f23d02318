"""An executor that has been slow, starved or refused from inside comes back by itself."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import pytest

from tests.actors.admission.bench import Worker, account, now, outcome
from unknot import (
    SLA,
    Admission,
    ArrivalBound,
    DeadlineExceeded,
    SLALoadAssumptionUncertifiable,
    contract,
    delegate,
)
from unknot.testing import simulate

Refusal = SLALoadAssumptionUncertifiable


async def spawn(federation, name="worker", cls=Worker, *, slots):
    domain = await federation.domain(name)
    return await domain.spawn(lambda: cls([]), name, concurrency=slots, admission=Admission())


async def offer(seconds, gap, task):
    """Start `task()` every `gap()` seconds. Returns how many ended in each way."""
    until, tasks = now() + seconds, []
    while now() < until:
        tasks.append(asyncio.create_task(outcome(task())))
        await asyncio.sleep(gap())
    return Counter(type(result) for result in await asyncio.gather(*tasks))


@pytest.mark.parametrize("sla", [SLA(2.0), SLA(30.0, latency_p99=2.0)], ids=["deadline", "p99"])
@pytest.mark.parametrize("slow_runs", [1, 3, 100])
def test_a_slow_spell_is_forgotten_within_five_minutes(sla, slow_runs):
    async def scenario(federation):
        worker = await spawn(federation, slots=4)
        for seconds in [0.5] * 40 + [60.0] * slow_runs:
            await worker.run(seconds)
        run = delegate(worker.run, sla)
        assert (await offer(300, lambda: 1.0, lambda: run(0.5)))[str]
        return Counter(map(type, await asyncio.gather(*(outcome(run(0.5)) for _ in range(5)))))

    assert simulate(scenario) == {str: 5}, "not only one at a time, and not only on a free slot"


def test_one_warm_up_call_is_forgotten():
    async def scenario(federation):
        worker = await spawn(federation, slots=4)
        await worker.run(60.0)
        run = delegate(worker.run, SLA(2.0))
        assert await offer(200, lambda: 1.0, lambda: run(0.5)) == {str: 200}
        return Counter(map(type, await asyncio.gather(*(outcome(run(0.5)) for _ in range(5)))))

    assert simulate(scenario) == {str: 5}


@pytest.mark.parametrize("gap", [1.0, 0.05])
def test_the_tries_of_an_executor_that_stays_ill_are_within_the_budget(gap):
    async def scenario(federation):
        worker = await spawn(federation, slots=4)
        for _ in range(20):
            await worker.run(10.0)
        return await offer(2000 * gap, lambda: gap, lambda: delegate(worker.run, SLA(2.0))(10.0))

    fates = simulate(scenario)
    assert 0 < fates[DeadlineExceeded] <= 0.01 * fates.total()


def test_tasks_of_many_sizes_and_deadlines_do_not_each_get_a_try():
    async def scenario(federation):
        worker, draw = await spawn(federation, slots=4), random.Random(1)
        for _ in range(20):
            await worker.run(100.0)

        def task():
            sla, size = SLA(draw.uniform(1, 10)), 2 ** draw.uniform(3, 14)
            return delegate(worker.run, sla, size=size)(100.0)

        return await offer(480, lambda: 0.23, task)

    fates = simulate(scenario)
    assert 0 < fates[DeadlineExceeded] <= 0.01 * fates.total()


VARIED_TASKS = {
    "sizes and deadlines": lambda draw: (SLA(draw.uniform(1, 20)), 2 ** draw.uniform(0, 12)),
    "wide ranges": lambda draw: (SLA(2 ** draw.uniform(-2, 6)), 2 ** draw.uniform(0, 20)),
    "deadline follows size": lambda draw: (SLA(time := 2 ** draw.uniform(0, 6)), 100 * time),
    "p99": lambda draw: (SLA(200, latency_p99=draw.uniform(1, 20)), 2 ** draw.uniform(0, 12)),
}


def varied_task(worker, tasks, draw, seconds):
    sla, size = VARIED_TASKS[tasks](draw)
    return delegate(worker.run, sla, size=size)(seconds)


@pytest.mark.parametrize("tasks", VARIED_TASKS)
def test_varied_tasks_share_their_tries_and_still_get_in_once_the_executor_is_well(tasks):
    async def scenario(federation):
        worker, draw = await spawn(federation, slots=4), random.Random(1)
        for _ in range(20):
            await worker.run(100.0)
        ill = await offer(6000, lambda: 1.0, lambda: varied_task(worker, tasks, draw, 100.0))
        return ill, await offer(300, lambda: 1.0, lambda: varied_task(worker, tasks, draw, 0.1))

    ill, well = simulate(scenario)
    assert 0 < ill.total() - ill[Refusal] <= 0.01 * ill.total()
    assert well[str]


@pytest.mark.parametrize("under_contract", [False, True])
def test_a_warm_up_is_forgotten_while_nothing_runs(under_contract):
    async def scenario(federation):
        worker = await spawn(federation, slots=4)
        for seconds in [60.0] + [0.5] * 25:
            await worker.run(seconds)
        await asyncio.sleep(300)
        if under_contract:
            async with contract(worker.run, SLA(2.0), ArrivalBound(0.5, 4)) as run:
                return await asyncio.gather(*(run(0.5) for _ in range(4)))
        return await asyncio.gather(*(delegate(worker.run, SLA(2.0))(0.5) for _ in range(4)))

    assert simulate(scenario) == [""] * 4


def test_a_contract_that_only_new_runs_can_make_fit_does_not_say_to_wait():
    async def scenario(federation):
        worker = await spawn(federation, slots=4)
        for _ in range(20):
            await worker.run(10.0)
        return await outcome(contract(worker.run, SLA(2.0), ArrivalBound(0.5, 1)).__aenter__())

    refusal = simulate(scenario)
    assert refusal.retry_after == 0
    assert "can take 10 s" in str(refusal)


@pytest.mark.parametrize(("contract_in_use", "within"), [(False, 300), (True, 1100)])
def test_a_warm_up_does_not_bar_a_method_for_as_long_as_a_contract_lasts(contract_in_use, within):
    async def scenario(federation):
        worker = await spawn(federation, slots=1)
        for _ in range(20):
            await worker.run(0.5)
        await worker.spare(120.0)
        spare = delegate(worker.spare, SLA(5.0))
        async with contract(worker.run, SLA(5.0), ArrivalBound(0.1, 1)) as run:
            assert 200 < (await outcome(spare(0.1))).retry_after < 241
            _, before = await asyncio.gather(
                offer(within * contract_in_use, lambda: 53.0, lambda: run(0.5)),
                offer(within, lambda: 20.0, lambda: spare(0.1)),
            )
            assert before[Refusal] >= 0.75 * before.total()
            return await offer(50, lambda: 5.0, lambda: spare(0.1))

    assert set(simulate(scenario)) == {str}


def test_an_idle_executor_accepts_when_it_said_it_would():
    async def scenario(federation):
        worker = await spawn(federation, slots=4)
        for _ in range(20):
            await worker.run(10.0)
        run = delegate(worker.run, SLA(2.0))
        for seconds, fate in [(10.0, DeadlineExceeded), (10.0, DeadlineExceeded), (0.5, str)]:
            wait = (await outcome(run(seconds))).retry_after
            assert 0 < wait <= 240
            await asyncio.sleep(wait - 10)
            assert type(await outcome(run(seconds))) is Refusal
            await asyncio.sleep(10)
            assert type(await outcome(run(seconds))) is fate

    simulate(scenario)


def test_a_hopeless_proposer_does_not_use_up_the_tries_of_another():
    async def scenario(federation):
        worker = await spawn(federation, slots=4)
        for _ in range(20):
            await worker.run(10.0)
        hopeless, fair = (delegate(worker.run, SLA(deadline)) for deadline in (0.1, 2.0))
        _, fates = await asyncio.gather(
            offer(300, lambda: 1.0, lambda: hopeless(0.5)),
            offer(300, lambda: 7.0, lambda: fair(0.5)),
        )
        return fates

    assert simulate(scenario)[str]


@pytest.mark.parametrize("ill_for", [0, 700, 1000])
@pytest.mark.parametrize(
    ("hopeless_deadlines", "hopeless_sizes", "fair_size"),
    [((0.1, 0.1), [None], None), ((0.01, 0.4), [1, 30, 1000], 1), ((0.1, 0.1), [1], 1000)],
    ids=["one kind", "many kinds", "smaller"],
)
def test_hopeless_tasks_do_not_use_up_the_tries_of_others(
    hopeless_deadlines, hopeless_sizes, fair_size, ill_for
):
    async def scenario(federation):
        worker, draw = await spawn(federation, slots=4), random.Random(1)
        for _ in range(20):
            await worker.run(10.0)
        fair = delegate(worker.run, SLA(2.0), size=fair_size)

        def hopeless():
            sla = SLA(draw.uniform(*hopeless_deadlines))
            return delegate(worker.run, sla, size=draw.choice(hopeless_sizes))(10.0)

        flood = asyncio.create_task(offer(ill_for + 320, lambda: 1.0, hopeless))
        await offer(ill_for, lambda: 7.0, lambda: fair(10.0))
        fates = await offer(300, lambda: 7.0, lambda: fair(0.5))
        await flood
        return fates

    assert simulate(scenario)[str]


@pytest.mark.parametrize("seed", range(8))
def test_it_recovers_from_random_changes_of_service_times_sizes_and_load(seed):
    draw = random.Random(seed)
    slots, mean = draw.choice([1, 2, 8]), draw.choice([1.0, 3.0, 8.0])
    sla = SLA(12 * mean) if seed % 2 else SLA(100 * mean, latency_p99=12 * mean)

    async def scenario(federation):
        worker = await spawn(federation, slots=slots)

        def phase(seconds, load, sizes, slower=1.0, share=0.0):
            def task():
                stretch = slower if draw.random() < share else 1.0
                run = delegate(worker.run, sla, size=draw.choice(sizes))
                return run(mean * stretch * draw.uniform(0.5, 1.5))

            return offer(seconds, lambda: draw.expovariate(load * slots / mean), task)

        for _ in range(4):
            sizes = draw.choice([[None], [10], [10, 5000], [300, 5000, 70_000]])
            slower, share = draw.choice([0.1, 3, 20, 1000]), draw.choice([0.3, 1.0])
            await phase(
                draw.uniform(10, 80) * mean, draw.choice([0.2, 0.8, 2]), sizes, slower, share
            )
        await phase(300, 0.5, sizes)
        return await phase(200 * mean / slots, 0.5, sizes)

    fates = simulate(scenario)
    assert fates[str] >= 0.95 * fates.total(), fates


class Flooded(Worker):
    async def on_start(self) -> None:
        self.ticks = 0
        self.every(20.0, self._tick)

    async def _tick(self) -> None:
        self.ticks += 1

    async def count_ticks(self) -> int:
        return self.ticks


async def keep_full(worker, seconds, deadline=10.0):
    """Twelve clients with one task each. Returns how the tasks ended."""
    fates, until = Counter(), now() + seconds

    async def client():
        while now() < until:
            fates[fate := type(await outcome(delegate(worker.run, SLA(deadline))(1.0)))] += 1
            await asyncio.sleep(1.0 if fate is Refusal else 0)

    await asyncio.gather(*(client() for _ in range(12)))
    return fates


@pytest.mark.parametrize(
    ("slots", "deadline", "length"), [(2, 5.0, 0.0), (1, 5.0, 30.0), (2, 3600.0, 30.0)]
)
def test_plain_calls_and_timers_get_a_share_and_promises_still_hold(slots, deadline, length):
    async def scenario(federation):
        worker = await spawn(federation, cls=Flooded, slots=slots)
        await worker.spare(length)
        for _ in range(20):
            await worker.run(1.0)
        flood = asyncio.create_task(keep_full(worker, 200, deadline))
        await asyncio.sleep(5.0)
        overtaken = asyncio.create_task(delegate(worker.run, SLA(7200.0))(1.0))
        await asyncio.sleep(25.0)
        began, ticks = now(), await worker.count_ticks()
        assert now() - began < 20
        began = now()
        await worker.spare(length)
        assert now() - began - length < 20
        await asyncio.sleep(80.0)
        assert await worker.count_ticks() >= ticks + 2
        assert not flood.done()
        await overtaken
        return await flood

    assert set(simulate(scenario)) <= {str, Refusal}


@pytest.mark.parametrize(("length", "at_least"), [(1.0, 30), (0.001, 500)])
def test_a_flood_of_plain_calls_gets_only_its_share(length, at_least):
    async def scenario(federation):
        worker = await spawn(federation, slots=2)
        for _ in range(20):
            await worker.run(1.0)
        flood = asyncio.create_task(keep_full(worker, 200))
        await asyncio.sleep(5.0)
        plain = [asyncio.create_task(worker.spare(length)) for _ in range(500)]
        await asyncio.sleep(190.0)
        done = sum(task.done() for task in plain)
        return done, await flood, await asyncio.gather(*plain)

    done, fates, _ = simulate(scenario)
    assert done >= at_least
    assert fates[str] >= 0.85 * 2 * 200
    assert fates[DeadlineExceeded] == 0


class Outer(Worker):
    async def plan(self, inner: str, on_refusal: str = "raise") -> str:
        try:
            return await delegate(self.ref(Worker, inner).run, SLA(3.0))(1.0)
        except Refusal as refusal:
            if on_refusal == "wrap":
                raise LookupError("no model is free") from refusal
            if on_refusal == "replace":
                raise LookupError("no model is free") from None
            if on_refusal == "group":
                raise ExceptionGroup("models", [refusal]) from None
            if on_refusal == "raise":
                raise
            return "made do"


@pytest.mark.parametrize(
    ("on_refusal", "missed"), [("raise", 1), ("wrap", 1), ("replace", 1), ("group", 1), ("cope", 0)]
)
def test_a_task_that_fails_on_an_inner_refusal_is_a_miss(on_refusal, missed):
    async def scenario(federation):
        events = []
        federation.subscribe(events.append)
        inner = await spawn(federation, "inner", slots=1)
        outer = await spawn(federation, "outer", Outer, slots=4)
        for _ in range(20):
            await inner.run(5.0)
        with suppress(Exception):
            await delegate(outer.plan, SLA(30.0))(inner.address, on_refusal)
        misses = [event.address for event in events if event.kind == "delegation.missed"]
        return (await account(outer)).missed, misses

    assert simulate(scenario) == (missed, ["outer/outer"] * missed)


def test_an_outer_executor_learns_the_inner_one_s_capacity_and_unlearns_it():
    async def scenario(federation):
        draw, failed = random.Random(1), []
        small = await spawn(federation, "small", slots=2)
        large = await spawn(federation, "large", slots=32)
        outer = await spawn(federation, "outer", Outer, slots=16)

        async def task(inner):
            result = await outcome(delegate(outer.plan, SLA(30.0))(inner.address))
            failed.append(getattr(result, "started", False))
            return result

        fates = await offer(300, lambda: draw.expovariate(2.5), lambda: task(small))
        assert fates[str] >= 0.7 * 2 * 300
        assert sum(failed) == (await account(outer)).missed <= 0.02 * fates[str]
        await offer(400, lambda: draw.expovariate(1.0), lambda: task(large))
        return await offer(10, lambda: draw.expovariate(8.0), lambda: task(large))

    assert set(simulate(scenario)) == {str}
