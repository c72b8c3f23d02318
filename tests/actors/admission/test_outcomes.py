"""Each accepted task is counted once, by how it ended."""

import asyncio

import pytest

from tests.actors.admission.bench import Worker, account, fill, outcome, start
from unknot import SLA, Evictable, Evicted, delegate

pytestmark = pytest.mark.virtual


class Odd(Worker):
    async def swallow(self) -> str:
        try:
            await asyncio.sleep(10)
        except asyncio.CancelledError:
            return "done"
        return "done"

    async def items(self, count: int):
        for item in range(count):
            await asyncio.sleep(0.1)
            yield item


async def endings(worker):
    await asyncio.sleep(0.01)
    it = await account(worker)
    named = ("accepted", "on_time", "failed", "cancelled", "missed", "evicted")
    return {name: getattr(it, name) for name in named if getattr(it, name)}


async def test_only_a_result_in_time_counts_as_on_time(bench):
    worker, sla = await bench.spawn(cls=Odd), SLA(600)
    tasks = [await start(delegate(worker.run, sla)(1.0)) for _ in range(20)]
    assert await endings(worker) == {"accepted": 20}
    for task in tasks:
        task.cancel()
    assert await endings(worker) == {"accepted": 20, "cancelled": 20}
    (await start(delegate(worker.swallow, sla)())).cancel()
    assert await endings(worker) == {"accepted": 21, "cancelled": 21}
    with pytest.raises(Exception, match="boom"):
        await delegate(worker.fail, sla)(0.1)
    await delegate(worker.run, sla)(1.0)
    await outcome(delegate(worker.run, SLA(5))(10.0))
    counts = {"accepted": 24, "cancelled": 21, "failed": 1, "on_time": 1, "missed": 1}
    assert await endings(worker) == counts


async def test_a_stream_is_on_time_once_it_has_ended(bench):
    worker = await bench.spawn(cls=Odd)
    assert [item async for item in delegate(worker.items, SLA(600))(3)] == [0, 1, 2]
    assert await endings(worker) == {"accepted": 1, "on_time": 1}


async def test_an_evicted_task_is_only_that(bench):
    worker = await bench.spawn(slots=1, learn=0.1, learn_spare=10)
    spare = delegate(worker.spare, SLA(5), accept=lambda offer: isinstance(offer, Evictable))
    task = await start(spare(4.0))
    tasks, _ = await fill(worker, SLA(1), 0.1)
    await asyncio.gather(*tasks)
    assert isinstance(await task, Evicted)
    assert await endings(worker) == {
        "accepted": len(tasks) + 1,
        "on_time": len(tasks),
        "evicted": 1,
    }
