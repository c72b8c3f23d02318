"""Contracts: what is signed fits, is honoured, is policed, and ends."""

import asyncio
import random
from contextlib import AsyncExitStack, suppress

import pytest

from tests.actors.admission.bench import Worker, fill, now, outcome, start
from tests.world import passes
from unknot import (
    SLA,
    Admission,
    ArrivalBound,
    DeadlineExceeded,
    ReducedConcurrency,
    SLALoadAssumptionUncertifiable,
    call_options,
    contract,
    delegate,
    residual_capacity,
    stop,
)
from unknot.testing import Crash, Faults, Partition, simulate

pytestmark = pytest.mark.virtual


async def can_sign(worker, sla, bound):
    with suppress(SLALoadAssumptionUncertifiable):
        async with contract(worker.run, sla, bound):
            return True
    return False


async def test_a_burst_within_the_bound_is_on_time_however_hard_others_push(bench):
    worker, other = await bench.spawn(slots=4), await bench.proposer("other")
    async with contract(worker.run, SLA(6.0), ArrivalBound(1.0, 8)) as run:
        theirs = []
        for deadline in (2.0, 3.0, 5.0, 6.0, 8.0, 20.0):
            theirs += (await fill(other, SLA(deadline)))[0]
        assert await asyncio.gather(*(run(1.0, "mine") for _ in range(8))) == ["mine"] * 8
        for _ in range(20):
            await asyncio.sleep(1.0)
            theirs.append(await start(run(1.0)))
    assert set(await asyncio.gather(*theirs)) == {""}


@pytest.mark.parametrize("seconds", [30.0, 8.5], ids=["beyond its laxity", "within its laxity"])
async def test_long_tasks_leave_a_contract_its_slots(bench, seconds):
    worker, other = await bench.spawn(slots=4, learn_spare=seconds), await bench.proposer("other")
    async with contract(worker.run, SLA(10.0), ArrivalBound(0.5, 12)) as run:
        theirs = [await start(delegate(other.spare, SLA(300.0))(seconds)) for _ in range(8)]
        assert await asyncio.gather(*(run(1.0, "mine") for _ in range(12))) == ["mine"] * 12
    first, second, *_, last = await asyncio.gather(*theirs)
    assert first == second == ""
    assert "a slot that its contracts need" in str(last)


async def test_no_contract_is_signed_if_long_tasks_are_about_to_take_every_slot(bench):
    worker = await bench.spawn(learn_spare=30.0)
    tasks = [await start(worker.run(1.0)) for _ in range(2)]
    tasks += [await start(delegate(worker.spare, SLA(300.0))(30.0)) for _ in range(2)]
    assert not await can_sign(worker, SLA(10.0), ArrivalBound(0.1, 1))
    await asyncio.gather(*tasks)


async def test_long_tasks_that_come_later_do_not_make_a_certified_one_late(bench):
    worker, other = await bench.spawn(slots=4, learn_spare=30.0), await bench.proposer("other")
    tasks = []
    for _ in range(100):
        tasks.append(await start(delegate(worker.run, SLA(10.0))(1.0, "short")))
        tasks.append(await start(delegate(other.spare, SLA(300.0))(30.0, "long")))
        await asyncio.sleep(1.0)
    assert {"short", "long"} <= set(await asyncio.gather(*tasks))
    assert bench.world.seen("delegation.missed") == []


async def test_tasks_beyond_the_bound_take_the_ordinary_test(bench):
    worker = await bench.spawn(slots=4)
    async with contract(worker.run, SLA(6.0), ArrivalBound(0.5, 4)) as run:
        results = await asyncio.gather(*(outcome(run(1.0)) for _ in range(100)))
    bases = [event.basis for event in bench.world.seen("delegation.accepted")]
    assert bases == ["contract"] * 4 + ["certified"] * (len(bases) - 4)
    assert results.count("") == len(bases) < 4 * 6
    assert type(results[-1]) is SLALoadAssumptionUncertifiable


@pytest.mark.parametrize("asked", [ArrivalBound(100.0, 2), ArrivalBound(0.1, 1000)])
async def test_a_bound_that_does_not_fit_is_countered_with_one_that_does(bench, asked):
    worker = await bench.spawn(slots=4)
    with pytest.raises(SLALoadAssumptionUncertifiable) as refusal:
        await contract(worker.run, SLA(6.0), asked).__aenter__()
    (offer,) = refusal.value.counters
    assert isinstance(offer, ReducedConcurrency)
    assert refusal.value.required > refusal.value.certified
    async with contract(worker.run, SLA(6.0), asked, accept=lambda _: True) as run:
        assert (await residual_capacity(worker)).contracted == pytest.approx(offer.bound.rate)
        assert set(await asyncio.gather(*(run(1.0) for _ in range(offer.bound.burst)))) == {""}


async def test_nothing_is_signed_for_work_that_was_never_seen(bench):
    worker = await bench.spawn(learn=0)
    with pytest.raises(SLALoadAssumptionUncertifiable, match="never run"):
        await contract(worker.run, SLA(6.0), ArrivalBound(0.1, 1)).__aenter__()


@pytest.mark.parametrize("seed", range(8))
async def test_a_larger_bound_is_never_easier_and_what_is_signed_fits(bench, seed):
    draw, slots = random.Random(seed), 2 + seed
    worker = await bench.spawn(slots=slots)
    tasks = [await start(delegate(worker.run, SLA(draw.uniform(2, 40)))(1.0)) for _ in range(12)]
    verdicts, signed = set(), []
    async with AsyncExitStack() as contracts:
        for _ in range(25):
            sla = SLA(draw.uniform(1, 30))
            bound = ArrivalBound(draw.uniform(0.01, 0.2 * slots), draw.randint(1, 2 * slots))
            larger = ArrivalBound(
                bound.rate * draw.choice([1, 2]), bound.burst + draw.randint(0, 9)
            )
            fits = await can_sign(worker, sla, bound)
            verdicts.add(fits)
            assert fits >= await can_sign(worker, sla, larger)
            if fits:
                run = await contracts.enter_async_context(contract(worker.run, sla, bound))
                signed.append((run, bound))
        assert verdicts == {True, False}
        assert sum(bound.rate for _, bound in signed) <= 0.8 * slots

        async def worst_case(run, bound):
            sent = [asyncio.create_task(run(1.0)) for _ in range(bound.burst)]
            for _ in range(int(40 * bound.rate)):
                await asyncio.sleep(1 / bound.rate)
                sent.append(asyncio.create_task(run(1.0)))
            await asyncio.gather(*sent)

        await asyncio.gather(*(worst_case(*each) for each in signed), *tasks)
    assert bench.world.seen("delegation.missed") == []


async def test_a_contract_lasts_as_long_as_its_block_however_that_ends(bench):
    worker = await bench.spawn()

    async def hold():
        async with contract(worker.run, SLA(6.0), ArrivalBound(1.0, 1)):
            await asyncio.Event().wait()

    holder = await start(hold())
    await asyncio.sleep(5000)
    assert (await residual_capacity(worker)).contracted == pytest.approx(1.0)
    holder.cancel()
    await passes()
    assert (await residual_capacity(worker)).contracted == 0


async def test_one_proposer_holds_only_so_many_contracts(bench):
    worker = await bench.spawn()
    terms = (worker.run, SLA(1000.0), ArrivalBound(0.001, 1))
    async with AsyncExitStack() as contracts:
        for _ in range(32):
            await contracts.enter_async_context(contract(*terms))
        with pytest.raises(SLALoadAssumptionUncertifiable, match="as many contracts"):
            await contracts.enter_async_context(contract(*terms))


def test_a_dead_proposer_s_contract_and_reservations_are_freed():
    class Holder(Worker):
        async def hold(self) -> None:
            worker = self.ref(Worker, "beta/worker")
            async with contract(worker.run, SLA(900.0), ArrivalBound(0.5, 3)) as run:
                await asyncio.gather(*(run(800.0) for _ in range(3)))

    async def scenario(federation):
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        worker = await beta.spawn(lambda: Worker([]), "worker", admission=Admission())
        await worker.run(1.0)
        holding = await start((await alpha.spawn(lambda: Holder([]), "holder")).hold())
        await asyncio.sleep(1.0)
        before = await residual_capacity(worker)
        await asyncio.sleep(20.0)
        await holding
        return before, await residual_capacity(worker)

    before, after = simulate(scenario, faults=Faults(crashes=[Crash("alpha", at=10.0)]))
    assert (before.contracted, before.running, before.queued) == (0.5, 1, 2)
    assert (after.contracted, after.running, after.queued) == (0, 0, 0)


async def test_a_proposer_that_is_cancelled_as_it_signs_holds_nothing(bench):
    worker = await bench.spawn(slots=4)
    signing = asyncio.create_task(can_sign(worker, SLA(10.0), ArrivalBound(1.0, 4)))
    await asyncio.sleep(0)
    signing.cancel()
    await asyncio.sleep(1.0)
    assert (await residual_capacity(worker)).contracted == 0


async def remote_worker(federation):
    alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
    await beta.spawn(lambda: Worker([]), "worker", concurrency=4, admission=Admission())
    worker = alpha.ref(Worker, "beta/worker")
    await worker.run(1.0)
    return worker


def test_a_proposer_that_times_out_as_it_signs_is_told_on_time_and_holds_nothing():
    async def scenario(federation):
        worker = await remote_worker(federation)
        began = now()
        with call_options(timeout=0.15), pytest.raises(DeadlineExceeded):
            await can_sign(worker, SLA(10.0), ArrivalBound(1.0, 4))
        assert now() - began == pytest.approx(0.15)
        await asyncio.sleep(1.0)
        assert (await residual_capacity(worker)).contracted == 0

    simulate(scenario, faults=Faults(delay=(0.1, 0.1)))


def test_a_contract_is_signed_again_soon_after_an_outage():
    async def scenario(federation):
        worker = await remote_worker(federation)
        async with contract(worker.run, SLA(10.0), ArrivalBound(1.0, 4)):
            await asyncio.sleep(25.0)
            return (await residual_capacity(worker)).contracted

    faults = Faults(partitions=[Partition(["beta"], start=5.0, end=15.0)])
    assert simulate(scenario, faults=faults) == pytest.approx(1.0)


async def test_a_contract_that_cannot_be_signed_again_is_logged_once(bench, caplog):
    worker = await bench.spawn()
    async with contract(worker.run, SLA(10.0), ArrivalBound(1.0, 1)):
        await stop(worker)
        await bench.spawn(learn=0)
        await asyncio.sleep(30.0)
        (warning,) = caplog.messages
        assert "not in force" in warning
        assert "never run" in warning
        await worker.run(1.0)
        await asyncio.sleep(5.0)
        assert (await residual_capacity(worker)).contracted == pytest.approx(1.0)


async def test_another_method_s_long_runs_do_not_stand_in_a_contract_s_way(bench):
    worker = await bench.spawn(slots=8, learn_spare=600.0)
    assert await can_sign(worker, SLA(10.0), ArrivalBound(0.1, 1))
    long = [await start(worker.spare(600.0))]
    assert await can_sign(worker, SLA(10.0), ArrivalBound(0.1, 1))
    long += [await start(worker.spare(600.0)) for _ in range(7)]
    assert not await can_sign(worker, SLA(10.0), ArrivalBound(0.1, 1))
    await asyncio.gather(*long)


async def test_a_contract_entered_twice_names_the_cause_and_stays_in_force(bench):
    worker = await bench.spawn(slots=4)
    block = contract(worker.run, SLA(6.0), ArrivalBound(1.0, 8))
    async with block as run:
        with pytest.raises(RuntimeError, match="call it anew for each block"):
            async with block:
                pass
        assert await run(1.0, "mine") == "mine"


def test_a_hosted_executor_stays_for_as_long_as_it_has_a_contract():
    async def scenario(federation):
        lab = await federation.domain("lab")
        await lab.host(lambda: Worker([]), "worker", admission=Admission())
        worker = lab.ref(Worker, "lab/worker/one")
        for _ in range(20):
            await worker.run(1.0)
        async with contract(worker.run, SLA(12.0), ArrivalBound(0.1, 6)) as run:
            await asyncio.sleep(700)
            assert await asyncio.gather(*(run(1.0, "mine") for _ in range(6))) == ["mine"] * 6
        await asyncio.sleep(700)
        return federation.snapshot().executors

    assert simulate(scenario) == []
