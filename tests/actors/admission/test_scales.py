"""Short and long work on one executor, and risk that the error budget pays for."""

import asyncio

import pytest

from tests.actors.admission.bench import fill, outcome, start
from unknot import SLA, SLALoadAssumptionUncertifiable, delegate

pytestmark = pytest.mark.virtual


async def test_long_tasks_keep_to_half_the_slots_only_while_short_ones_are_refused(bench):
    worker = await bench.spawn(slots=4, learn_spare=100.0)
    batch = delegate(worker.spare, SLA(2000.0))
    tasks = [await start(batch(100.0))]
    tasks += (await fill(worker, SLA(5.0)))[0]
    tasks.append(await start(batch(100.0)))
    with pytest.raises(SLALoadAssumptionUncertifiable, match="short ones are being turned away"):
        await batch(100.0)
    await asyncio.sleep(5.0)
    tasks += [await start(batch(100.0)) for _ in range(4)]
    assert set(await asyncio.gather(*tasks)) == {""}


async def test_a_proposer_s_queued_batch_does_not_shut_out_its_urgent_tasks(bench):
    worker = await bench.spawn(slots=2, learn_spare=100.0)
    tasks = [await start(worker.run(1.0)) for _ in range(2)]
    tasks.append(await start(delegate(worker.spare, SLA(2000.0))(100.0)))
    assert await delegate(worker.run, SLA(5.0))(1.0, "urgent") == "urgent"
    await asyncio.gather(*tasks)


async def test_one_slow_long_run_does_not_stretch_the_estimates_of_short_ones(bench):
    worker = await bench.spawn(learn_spare=100.0)
    for _ in range(100):
        await worker.run(1.0)
    await worker.spare(300.0)
    await delegate(worker.run, SLA(1.2))(1.0)
    assert bench.world.seen("delegation.accepted")[-1].basis == "certified"


async def test_a_risk_is_taken_only_if_the_budget_covers_it(bench):
    worker = await bench.spawn(learn=0)
    for seconds in [10.0] * 5 + [1.0] * 95:
        await worker.run(seconds)
    for budget in (0.01, 0.1):
        await outcome(delegate(worker.run, SLA(5.0, error_budget=budget))(1.0))
    bases = [event.basis for event in bench.world.seen("delegation.accepted")]
    assert bases == ["probe", "certified"]
