"""Each counter can be taken, and is then honoured."""

import asyncio

import pytest

from tests.actors.admission.bench import account, fill, now, outcome, start
from tests.world import passes
from unknot import (
    SLA,
    DeadlineExceeded,
    Evictable,
    Evicted,
    ReducedConcurrency,
    RelaxedDeadline,
    SLALoadAssumptionUncertifiable,
    delegate,
)

pytestmark = pytest.mark.virtual


def taking(kind, seen=None):
    def accept(counter):
        if seen is not None and isinstance(counter, kind):
            seen.append(counter)
        return isinstance(counter, kind)

    return accept


async def test_a_relaxed_deadline_is_kept(bench):
    worker = await bench.spawn()
    tasks, _ = await fill(worker, SLA(10.0))
    began, offers = now(), []
    await delegate(worker.run, SLA(10.0), accept=taking(RelaxedDeadline, offers))(1.0)
    assert 10.0 < offers[0].deadline <= 20.0
    assert now() - began <= offers[0].deadline
    event = bench.world.seen("delegation.accepted")[-1]
    assert (event.counter, event.basis) == ("RelaxedDeadline", "certified")
    assert event.deadline == pytest.approx(offers[0].deadline)
    assert set(await asyncio.gather(*tasks)) == {""}


async def test_an_offer_holds_no_capacity_and_is_tested_again(bench):
    worker = await bench.spawn()
    tasks, refusal = await fill(worker, SLA(10.0))
    relaxed = SLA(refusal.counters[0].deadline)
    more, _ = await fill(worker, relaxed)
    assert more
    with pytest.raises(SLALoadAssumptionUncertifiable):
        await delegate(worker.run, relaxed)(1.0)
    assert set(await asyncio.gather(*tasks, *more)) == {""}


async def test_with_reduced_concurrency_a_whole_batch_gets_through(bench):
    worker = await bench.spawn()
    offers = []
    run = delegate(worker.run, SLA(5.0), accept=taking(ReducedConcurrency, offers))
    batch = asyncio.gather(*(run(1.0, str(index)) for index in range(50)))
    began, most_open = now(), 0
    while not batch.done():
        await asyncio.sleep(0.25)
        capacity = bench.world.federation.snapshot().executors[0].capacity
        most_open = max(most_open, capacity.running + capacity.queued)
    assert await batch == bench.log == [str(index) for index in range(50)]
    assert {offer.limit for offer in offers} == {most_open}
    assert now() - began == pytest.approx(25, abs=0.3)
    assert (await account(worker)).missed == 0


async def test_a_deferred_task_can_be_cancelled_and_their_number_is_bounded(bench):
    worker = await bench.spawn(mailbox=8)
    accepted, _ = await fill(worker, SLA(5.0))
    run = delegate(worker.run, SLA(5.0), accept=taking(ReducedConcurrency))
    deferred = [await start(run(1.0, "deferred")) for _ in range(9)]
    assert "as many tasks wait" in str(deferred.pop().result())
    for task in deferred:
        task.cancel()
    await asyncio.gather(*accepted)
    assert "deferred" not in bench.log


async def test_an_evictable_task_runs_only_in_an_idle_slot(bench):
    worker = await bench.spawn(slots=1)
    tasks, _ = await fill(worker, SLA(10.0))
    tasks.append(await start(worker.run(1.0, "plain")))
    assert await delegate(worker.spare, SLA(10.0), accept=taking(Evictable))(1.0, "spare")
    assert bench.log[-2:] == ["plain", "spare"]
    assert bench.world.seen("delegation.accepted")[-1].basis == "evictable"


async def test_certified_work_evicts_no_more_than_it_needs(bench):
    worker = await bench.spawn(slots=2)
    spare = delegate(worker.spare, SLA(0.9), accept=taking(Evictable))
    older, newer = await start(spare(0.8, "older")), await start(spare(0.8, "newer"))
    began = now()
    await delegate(worker.run, SLA(1.01))(1.0)
    assert now() - began == pytest.approx(1.0)
    assert (older.result(), type(newer.result()), newer.result().started) == (
        "older",
        Evicted,
        True,
    )
    assert len(bench.world.seen("delegation.evicted")) == (await account(worker)).evicted == 1


async def test_an_evictable_task_that_finds_no_idle_slot_ends_at_its_deadline(bench):
    worker = await bench.spawn(slots=1)
    busy = await start(worker.run(5.0))
    error = await outcome(delegate(worker.spare, SLA(0.9), accept=taking(Evictable))(0.1))
    assert (type(error), error.started) == (DeadlineExceeded, False)
    await busy
    assert (await account(worker)).missed == 0


async def test_an_evicted_task_with_a_key_is_told_to_take_a_new_one(bench):
    worker = await bench.spawn(slots=1)
    spare = await start(delegate(worker.spare, SLA(0.9), key="k", accept=taking(Evictable))(0.8))
    await delegate(worker.run, SLA(10.0))(1.0)
    assert "under a new key" in str(await spare)


async def test_only_a_listed_method_is_offered_as_evictable(bench):
    worker = await bench.spawn()
    with pytest.raises(SLALoadAssumptionUncertifiable) as refusal:
        await delegate(worker.run, SLA(0.1), accept=taking(Evictable))(0.05)
    assert refusal.value.counters == ()


async def test_declining_every_counter_raises_the_refusal(bench):
    worker = await bench.spawn()
    tasks, _ = await fill(worker, SLA(10.0))
    shown = []
    with pytest.raises(SLALoadAssumptionUncertifiable) as refusal:
        await delegate(worker.spare, SLA(10.0), accept=lambda offer: bool(shown.append(offer)))(1.0)
    assert tuple(shown) == refusal.value.counters
    assert [type(offer) for offer in shown] == [RelaxedDeadline, ReducedConcurrency, Evictable]
    await asyncio.gather(*tasks)
    await passes()
