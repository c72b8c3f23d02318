"""A repeated key joins the first run. No key, size or offer grows the executor without bound."""

import asyncio
import gc

import pytest

from tests.actors.admission.bench import Worker, fill, outcome, start
from tests.world import passes
from unknot import SLA, Admission, DeadlockError, delegate, residual_capacity
from unknot.testing import Faults, Partition, simulate

pytestmark = pytest.mark.virtual
LAX = SLA(1000.0)


async def test_a_proposer_that_lost_the_answer_gets_the_same_one_from_one_run(bench):
    worker = await bench.spawn()
    run = delegate(worker.run, LAX, key="order-1")
    (await start(run(5.0, "first"))).cancel()
    await asyncio.sleep(1.0)
    again = [await start(run(5.0, "again")) for _ in range(3)]
    capacity = await residual_capacity(worker)
    assert (capacity.running, capacity.queued, capacity.account.accepted) == (1, 0, 1)
    assert await asyncio.gather(*again) == ["first"] * 3
    assert await run(5.0, "later") == "first"
    assert bench.log == ["first"]


def test_a_key_outlasts_a_partition_that_cut_the_answer_off():
    log = []

    async def scenario(federation):
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        await beta.spawn(lambda: Worker(log), "worker", admission=Admission())
        run = delegate(alpha.ref(Worker, "beta/worker").run, LAX, key="order-1")
        lost = await outcome(run(8.0, "first"))
        await asyncio.sleep(20.0)
        return type(lost).__name__, await run(8.0, "again")

    faults = Faults(partitions=[Partition(["beta"], start=1.0, end=15.0)])
    assert simulate(scenario, faults=faults) == ("DomainUnreachable", "first")
    assert log == ["first"]


async def test_a_repeat_needs_no_capacity(bench):
    worker = await bench.spawn()
    run = delegate(worker.run, SLA(5.0), key="key")
    first = await start(run(1.0, "first"))
    tasks, _ = await fill(worker, SLA(5.0))
    assert await run(1.0, "again") == await first == "first"
    await asyncio.gather(*tasks)


async def test_a_key_belongs_to_one_proposer_and_one_method(bench):
    worker, other = await bench.spawn(), await bench.proposer("other")
    for name, method in {"a": worker.run, "b": worker.spare, "c": other.run}.items():
        assert await delegate(method, LAX, key="key")(1.0, name) == name


async def test_a_failure_is_kept_and_a_task_that_never_ran_is_not(bench):
    worker = await bench.spawn(slots=1)
    for _ in range(2):
        with pytest.raises(ValueError, match="boom"):
            await delegate(worker.fail, LAX, key="failed")(1.0)
    await outcome(delegate(worker.run, SLA(0.1), key="refused")(1.0))
    busy = await start(worker.run(1.0, "busy"))
    (await start(delegate(worker.run, LAX, key="withdrawn")(1.0, "never"))).cancel()
    await busy
    for key in ("refused", "withdrawn"):
        await delegate(worker.run, LAX, key=key)(1.0, key)
    assert bench.log == ["fail", "busy", "refused", "withdrawn"]


async def test_a_knot_through_keyed_delegations_is_broken(bench):
    class Keyed(Worker):
        async def ask(self, address: str) -> str:
            await asyncio.sleep(0.1)
            return await delegate(self.ref(Worker, address).run, LAX, key=address)(0.1, "child")

    first, second = [await bench.spawn(name, slots=1, cls=Keyed) for name in ("first", "second")]
    results = await asyncio.gather(
        outcome(delegate(first.ask, LAX, key="a")(second.address)),
        outcome(delegate(second.ask, LAX, key="b")(first.address)),
    )
    assert {type(result) for result in results} == {str, DeadlockError}
    assert bench.log == ["child"]


async def test_a_key_is_forgotten_after_an_hour(bench):
    run = delegate((await bench.spawn()).run, LAX, key="key")
    await run(1.0, "first")
    await asyncio.sleep(3599)
    assert await run(1.0, "second") == "first"
    await asyncio.sleep(2)
    assert await run(1.0, "third") == "third"


async def test_large_results_are_forgotten_oldest_first(bench):
    worker = await bench.spawn()
    for index in range(9):
        await delegate(worker.run, LAX, key=str(index))(1.0, "x" * 8 * 1024**2)
    assert len(await delegate(worker.run, LAX, key="8")(1.0, "new")) > 3
    assert await delegate(worker.run, LAX, key="0")(1.0, "new") == "new"


async def test_fresh_keys_sizes_budgets_and_offers_stop_growing_the_executor(bench):
    worker = await bench.spawn()

    async def objects_after(indices):
        for index in indices:
            sla = SLA(1000.0, error_budget=0.5 ** (1 + index % 1000))
            await delegate(worker.run, sla, key=str(index), size=1.1 ** (index % 7000))(1.0)
            await outcome(delegate(worker.spare, SLA(0.6), key=f"refused-{index}")(1.0))
        bench.world.events.clear()
        await passes()
        gc.collect()
        return len(gc.get_objects())

    full = await objects_after(range(4200))
    assert await objects_after(range(4200, 6200)) - full < 200
