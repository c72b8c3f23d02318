"""An executor recovers from a hiccup in a time that is in proportion to it."""

import asyncio
import random

import pytest

from tests.actors.admission.bench import outcome
from tests.actors.admission.hiccups import Hiccups
from tests.actors.admission.test_recovery import Refusal, offer, spawn
from unknot import SLA, ArrivalBound, DeadlineExceeded, contract, delegate
from unknot.testing import simulate

STEADY = {"task": 0.5, "gap": 0.25, "warm": 100, "watch": 45.0}
WAYS = ["call", "p99", "strict", "sized", "stream", "group", "contract", "beside a contract"]


def recovery(**case):
    """How long after its hiccup the last task was offered that failed."""
    [failures] = Hiccups(**case).failures()
    assert failures, "the hiccup did no harm"
    return max(failures)


@pytest.mark.parametrize(("warm", "hit", "most"), [(0, 1, 0), (60, 4, 5)], ids=["cold", "warm"])
def test_one_pause_does_not_shut_an_idle_executor(warm, hit, most):
    async def scenario(federation):
        run = delegate((await spawn(federation, slots=4)).run, SLA(3.0))
        for _ in range(warm):
            await run(0.05)
        await asyncio.gather(*(outcome(run(4.0)) for _ in range(hit)))
        return await offer(10, lambda: 2.0, lambda: run(0.05)), await offer(
            250, lambda: 2.0, lambda: run(0.05)
        )

    at_first, later = simulate(scenario)
    assert at_first[Refusal] <= most
    assert set(later) == {str}


@pytest.mark.parametrize("warm", [0, 10, 100])
@pytest.mark.parametrize("length", [1, 4, 15, 60])
def test_sparse_traffic_is_let_in_within_twice_the_hiccup(length, warm):
    case = {"length": length, "deadline": min(3, length / 2), "warm": warm, "watch": 200}
    assert recovery(**case) < 2 * length + 5


@pytest.mark.parametrize("way", WAYS)
def test_steady_traffic_gets_every_slot_back(way):
    assert recovery(**STEADY, way=way) < 20


@pytest.mark.parametrize(
    ("case", "within"),
    [
        ({"task": 0.005, "deadline": 0.1, "gap": 0.05, "length": 1, "slots": 1, "watch": 20}, 10),
        ({"task": 0.005, "deadline": 0.1, "gap": 0.05, "length": 1, "slots": 64, "watch": 20}, 10),
        (STEADY | {"warm": 0}, 20),
        (STEADY | {"varied": True, "deadline": 6, "length": 8, "watch": 60}, 30),
        (STEADY | {"blocks_loop": True}, 20),
        (STEADY | {"blocks_loop": True, "slots": 1, "gap": 1.0, "warm": 30, "watch": 90}, 30),
        ({"task": 10, "deadline": 60, "gap": 5, "length": 60, "watch": 600}, 300),
    ],
    ids=["1 slot", "64 slots", "cold", "varied", "blocked loop", "blocked slot", "long tasks"],
)
def test_other_executors_recover(case, within):
    assert recovery(**case) < within


@pytest.mark.parametrize("case", [{"length": 6, "watch": 240}, STEADY], ids=["sparse", "steady"])
def test_a_hiccup_that_comes_again_costs_no_more_than_the_first(case):
    assert all(max(failures) < 20 for failures in Hiccups(**case, times=4).failures())


def test_an_outer_executor_recovers_with_the_inner_one():
    assert recovery(**STEADY | {"length": 8, "watch": 120}, way="nested") < 75


def test_a_contract_can_be_signed_soon_after_a_hiccup():
    async def scenario(federation):
        worker = await spawn(federation, slots=4)
        for seconds in [0.05] * 40 + [4.0] * 2 + [0.05] * 20:
            await worker.run(seconds)
        await asyncio.sleep(15)
        async with contract(worker.run, SLA(3.0), ArrivalBound(1.0, 4)) as run:
            return await run(0.05, "done")

    assert simulate(scenario) == "done"


@pytest.mark.parametrize(
    ("then", "watch", "refused"),
    [(0.05, 60, (1, 2)), (4.0, 2000, (390, 399))],
    ids=["quick", "as slow"],
)
def test_a_slow_first_call_beside_a_contract_bars_its_method_only_if_it_stays_slow(
    then, watch, refused
):
    async def scenario(federation):
        worker = await spawn(federation, slots=1)
        for _ in range(20):
            await worker.run(0.05)
        await worker.spare(4.0)
        spare = delegate(worker.spare, SLA(5.0))
        async with contract(worker.run, SLA(1.0), ArrivalBound(1.0, 2)) as run:
            return await asyncio.gather(
                offer(watch, lambda: 2.0, lambda: run(0.05)),
                offer(watch, lambda: 5.0, lambda: spare(then)),
            )

    contracted, beside = simulate(scenario)
    assert contracted[str] >= 0.99 * contracted.total()
    assert refused[0] <= beside[Refusal] <= refused[1]


@pytest.mark.parametrize(
    ("task", "deadline", "gap", "slow_share"),
    [
        (0.05, 3.0, 1.0, 1.0),
        (0.005, 0.05, 1.0, 1.0),
        (0.05, 3.0, 1.0, 0.2),
        (0.05, 3.0, 1.0, 0.02),
        (0.005, 0.05, 0.05, 0.03),
    ],
)
def test_an_executor_that_falls_ill_for_good_keeps_its_budget(task, deadline, gap, slow_share):
    async def scenario(federation):
        run, draw = (
            delegate((await spawn(federation, slots=4)).run, SLA(deadline)),
            random.Random(1),
        )
        await offer(100 * gap, lambda: gap, lambda: run(task))
        return await offer(
            2500 * gap, lambda: gap, lambda: run(100.0 if draw.random() < slow_share else task)
        )

    fates = simulate(scenario)
    assert 0 < fates[DeadlineExceeded] <= 0.01 * fates.total()
