"""Accepting, refusing and dispatching, and every way in which a delegation can end."""

import asyncio
import math
from collections import Counter

import pytest

from tests.actors.admission.bench import Worker, account, fill, now, outcome, start
from tests.world import passes
from unknot import (
    SLA,
    ActorStopped,
    Admission,
    ArrivalBound,
    DeadlineExceeded,
    DeadlockError,
    InvalidCall,
    PublishedEnvelope,
    ResidualCapacity,
    Restart,
    SLALoadAssumptionUncertifiable,
    call_options,
    contract,
    delegate,
    published_envelope,
    residual_capacity,
    stop,
)
from unknot.testing import Faults, Partition, simulate

pytestmark = pytest.mark.virtual


async def test_overload_is_refused_at_once_and_what_is_accepted_is_on_time(bench):
    worker = await bench.spawn(slots=2, learn=0.1)  # 20 a second

    async def propose():
        began = now()
        return await outcome(delegate(worker.run, SLA(1.0))(0.1)), now() - began

    tasks = []
    for _ in range(30 * 20):
        tasks.append(asyncio.create_task(propose()))
        await asyncio.sleep(1 / 30)
    results = await asyncio.gather(*tasks)
    refusals = [(error, took) for error, took in results if error != ""]
    assert 19.5 <= (len(results) - len(refusals)) / 20 <= 21
    for error, took in refusals:
        assert isinstance(error, SLALoadAssumptionUncertifiable)
        assert (took, error.started, bool(error.counters)) == (0, False, True)


async def test_a_flood_from_one_turn_leaves_other_proposers_on_time(bench):
    class Flooder(Worker):
        async def flood(self, address: str) -> list[str]:
            run = delegate(self.ref(Worker, address).run, SLA(10.0))
            results = await asyncio.gather(*(outcome(run(1.0)) for _ in range(800)))
            return [type(result).__name__ for result in results]

    await bench.spawn(slots=4)
    other = await bench.proposer("other")
    theirs = [await start(delegate(other.run, SLA(12.0))(1.0, "theirs")) for _ in range(16)]
    flooder = await bench.spawn("flooder", cls=Flooder, learn=0, admission=None)
    fates = Counter(await flooder.flood(bench.world.address("worker")))
    assert set(fates) == {"str", "SLALoadAssumptionUncertifiable"}
    assert 8 <= fates["str"] <= 4 * 12 - 16
    assert await asyncio.gather(*theirs) == ["theirs"] * 16


@pytest.mark.parametrize("learn", [0, 0.1], ids=["cold", "warm"])
async def test_parents_in_every_slot_that_delegate_to_their_own_executor_do_not_hang(bench, learn):
    worker = await bench.spawn(slots=3, learn=learn)
    began = now()
    relay = delegate(worker.relay, SLA(600.0))
    results = await asyncio.gather(*(outcome(relay(worker.address, 600.0)) for _ in range(3)))
    assert Counter(type(result) for result in results) == {str: 2, DeadlockError: 1}
    assert now() - began < 1
    assert bench.log == ["child", "child"]


async def test_a_knot_of_delegations_between_two_executors_is_broken(bench):
    first, second = await bench.spawn("first", slots=1), await bench.spawn("second", slots=1)
    results = await asyncio.gather(
        outcome(first.relay(second.address, 60.0)), outcome(second.relay(first.address, 60.0))
    )
    assert Counter(type(result) for result in results) == {str: 1, DeadlockError: 1}


async def test_a_refusal_gives_its_numbers_and_what_to_do(bench):
    worker = await bench.spawn()
    tasks, refusal = await fill(worker, SLA(5.0))
    assert refusal.required == pytest.approx(1.0)
    assert 0 <= refusal.certified < refusal.required
    assert refusal.retry_after == pytest.approx(len(tasks) / 2)
    assert "s of work already" in str(refusal)
    assert "allow a deadline of" in str(refusal)
    (event,) = bench.world.seen("delegation.refused")
    assert (event.required, event.certified) == (refusal.required, refusal.certified)
    await asyncio.sleep(refusal.retry_after)
    assert await delegate(worker.run, SLA(5.0))(1.0, "again") == "again"


async def test_a_task_longer_than_its_deadline_is_refused_by_an_idle_executor(bench):
    worker = await bench.spawn()
    with pytest.raises(SLALoadAssumptionUncertifiable, match=r"can take 1 s, and has 0\.6 s"):
        await delegate(worker.run, SLA(0.6))(1.0)
    with pytest.raises(SLALoadAssumptionUncertifiable, match=r"has 0\.6 s"):
        await delegate(worker.run, SLA(60.0, latency_p99=0.6))(1.0)
    with call_options(timeout=0.6), pytest.raises(SLALoadAssumptionUncertifiable):
        await delegate(worker.run, SLA(60.0))(1.0)
    assert bench.log == []


async def test_a_cold_executor_takes_a_short_queue_and_promises_nothing(bench):
    worker = await bench.spawn(slots=3, learn=0)
    tasks, refusal = await fill(worker, SLA(100.0))
    assert len(tasks) == 6
    assert "still learning" in str(refusal)
    assert {event.basis for event in bench.world.seen("delegation.accepted")} == {"cold start"}
    await asyncio.gather(*tasks)


async def test_size_separates_short_tasks_from_long_ones(bench):
    worker = await bench.spawn(slots=2, learn=0)
    for _ in range(110):
        await delegate(worker.run, SLA(100.0), size=10)(0.1)
        await delegate(worker.run, SLA(100.0), size=10_000)(10.0)
    assert await delegate(worker.run, SLA(1.0), size=12)(0.1, "short") == "short"
    with pytest.raises(SLALoadAssumptionUncertifiable):
        await delegate(worker.run, SLA(1.0), size=9_000)(10.0)


async def test_an_executor_that_has_become_fast_learns_so(bench):
    worker = await bench.spawn(learn=0)
    for seconds in [1.0] * 18 + [10.0] * 2:
        await worker.run(seconds)
    for _ in range(100):
        await delegate(worker.run, SLA(3.0))(1.0)
    bases = [event.basis for event in bench.world.seen("delegation.accepted")]
    assert (bases[0], bases[-1]) == ("probe", "certified")


async def test_the_earliest_deadline_runs_first_and_plain_calls_last(bench):
    worker = await bench.spawn(slots=1)
    tasks = [await start(worker.run(1.0, name)) for name in ("running", "plain")]
    for deadline in (30.0, 10.0, 20.0):
        tasks.append(await start(delegate(worker.run, SLA(deadline))(1.0, str(deadline))))
    await asyncio.gather(*tasks)
    assert bench.log == ["running", "10.0", "20.0", "30.0", "plain"]


async def test_a_miss_cancels_the_running_task_and_drops_the_queued_one(bench):
    worker = await bench.spawn(slots=1)
    began = now()
    running = await start(delegate(worker.run, SLA(8.0))(100.0, "running"))
    queued = await start(delegate(worker.run, SLA(6.0))(1.0, "queued"))
    for task, deadline, started in [(queued, 6, False), (running, 8, True)]:
        error = await task
        assert (type(error), error.started) == (DeadlineExceeded, started)
        assert now() - began == pytest.approx(deadline)
    await passes()
    assert bench.log == ["running"]
    assert [event.started for event in bench.world.seen("delegation.missed")] == [False, True]


async def test_a_miss_of_the_chain_s_own_deadline_counts(bench):
    worker = await bench.spawn()
    with call_options(timeout=3.0), pytest.raises(DeadlineExceeded):
        await delegate(worker.run, SLA(60.0))(100.0)
    await passes()
    assert (await account(worker)).missed == 1


def test_an_executor_that_is_silent_is_not_blamed_on_the_deadline():
    async def scenario(federation):
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        await beta.spawn(lambda: Worker([]), "worker", admission=Admission())
        run = delegate(alpha.ref(Worker, "beta/worker").run, SLA(1.0))
        with pytest.raises(DeadlineExceeded, match="Allow more time"):
            await run(5.0)
        await asyncio.sleep(10.0)
        with call_options(timeout=0.1), pytest.raises(DeadlineExceeded, match="Allow more time"):
            await run(0.5)
        with pytest.raises(DeadlineExceeded, match="Check that its domain is up") as silence:
            await run(0.5)
        assert silence.value.started is None

    simulate(scenario, faults=Faults(partitions=[Partition(["beta"], start=11.0, end=60.0)]))


async def test_the_deadline_reaches_what_the_task_calls(bench):
    worker, helper = await bench.spawn(), await bench.spawn("helper", learn=5.0)
    with pytest.raises(SLALoadAssumptionUncertifiable, match=r"has 1\.9 s") as refusal:
        await delegate(worker.relay, SLA(2.0), accept=lambda _: True)(helper.address, 60.0)
    assert refusal.value.started is True
    assert len(bench.world.seen("delegation.accepted")) == 1


async def test_a_reentrant_delegation_keeps_its_deadline(bench):
    class Nested(Worker):
        async def outer(self) -> str:
            return await delegate(self.ref(Worker, self.address).run, SLA(2.0))(100.0)

    worker = await bench.spawn(slots=1, cls=Nested, reentrant=True)
    began = now()
    with pytest.raises(DeadlineExceeded):
        await worker.outer()
    assert now() - began == pytest.approx(2.0)


async def test_only_misses_beyond_the_budget_are_charged(bench):
    worker = await bench.spawn()
    run = delegate(worker.run, SLA(1000.0, error_budget=0.1, penalty=5.0))
    for _ in range(10):
        await run(1.0)
    misses = [await start(run(1e6)) for _ in range(2)]
    await asyncio.gather(*misses)
    await passes()
    assert [event.penalty for event in bench.world.seen("delegation.missed")] == [0.0, 5.0]
    mine, theirs = await account(worker), await account(await bench.proposer("other"))
    assert (mine.accepted, mine.missed, mine.penalty, theirs.penalty) == (12, 2, 5.0, 0.0)


async def test_cancelling_frees_the_reservation_and_is_no_miss(bench):
    worker = await bench.spawn()
    tasks, _ = await fill(worker, SLA(5.0))
    for task in tasks:
        task.cancel()
    await passes()
    again, _ = await fill(worker, SLA(5.0))
    assert len(again) == len(tasks)
    await asyncio.gather(*again)
    assert (await account(worker)).missed == 0


async def test_an_error_and_a_restart_free_the_reservation(bench):
    worker = await bench.spawn(slots=1, restart=Restart())
    failing = asyncio.create_task(delegate(worker.fail, SLA(10.0))(1.0))
    await passes()
    assert await delegate(worker.run, SLA(10.0))(1.0, "next") == "next"
    with pytest.raises(ValueError, match="boom"):
        await failing


async def test_stopping_finishes_what_was_promised_and_refuses_the_rest(bench):
    worker = await bench.spawn()
    tasks, _ = await fill(worker, SLA(5.0))
    stopping = await start(stop(worker))
    for key in (None, "key"):
        with pytest.raises(ActorStopped):
            await delegate(worker.run, SLA(100.0), key=key)(1.0)
    assert set(await asyncio.gather(*tasks)) == {""}
    await stopping
    assert bench.world.federation.snapshot().executors == []


async def test_drain_frees_every_reservation(bench):
    worker = await bench.spawn()
    tasks, _ = await fill(worker, SLA(5.0))
    tasks += [await start(delegate(worker.run, SLA(100.0), key="key")(1.0)) for _ in range(2)]
    assert len(bench.world.federation.snapshot().waits) == len(tasks)
    await bench.world.federation.drain()
    assert {type(error) for error in await asyncio.gather(*tasks)} == {DeadlockError}
    assert len(bench.log) == 2


async def test_the_envelope_trails_while_the_capacity_falls_at_once(bench):
    worker = await bench.spawn()
    envelope, capacity = await published_envelope(worker), await residual_capacity(worker)
    assert (type(envelope), type(capacity)) == (PublishedEnvelope, ResidualCapacity)
    assert (envelope.slots, envelope.methods["run"].p99) == (2, pytest.approx(1.0))
    assert (envelope.throughput, envelope.load) == pytest.approx((1.0, 0.5))
    tasks, _ = await fill(worker, SLA(50.0))
    assert await published_envelope(worker) == envelope
    after = await residual_capacity(worker)
    assert after.slot_seconds == pytest.approx(capacity.slot_seconds - len(tasks))
    assert (after.running, after.queued) == (2, len(tasks) - 2)
    await asyncio.gather(*tasks)


async def test_accepted_tasks_are_bounded_by_the_mailbox(bench):
    worker = await bench.spawn(mailbox=10)
    tasks, refusal = await fill(worker, SLA(1e9))
    assert len(tasks) == 12
    assert "mailbox is full" in str(refusal)
    await asyncio.gather(*tasks)


async def test_an_actor_without_admission_says_so(bench):
    worker = await bench.spawn(admission=None, learn=0)
    for call in (delegate(worker.run, SLA(1.0))(0.1), residual_capacity(worker)):
        with pytest.raises(InvalidCall, match=r"admission=Admission\(\)"):
            await call


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 0, -1.0, "1", True])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("deadline", SLA),
        ("latency_p99", lambda bad: SLA(1.0, latency_p99=bad)),
        ("error_budget", lambda bad: SLA(1.0, error_budget=bad)),
        ("rate", lambda bad: ArrivalBound(bad, 1)),
        ("burst", lambda bad: ArrivalBound(1.0, bad)),
    ],
)
async def test_a_bad_term_is_named(name, make, bad):
    with pytest.raises((TypeError, ValueError), match=name):
        make(bad)


async def test_other_mistakes_are_named(bench):
    worker, sla = await bench.spawn(learn=0), SLA(1.0)
    for match, mistake in [
        ("penalty", lambda: SLA(1.0, penalty=-1.0)),
        ("share below 1", lambda: SLA(1.0, error_budget=1.0)),
        ("size", lambda: delegate(worker.run, sla, size=math.nan)),
        ("size", lambda: delegate(worker.run, sla, size=-1)),
        ("key", lambda: delegate(worker.run, sla, key="k" * 257)),
        ("sla", lambda: delegate(worker.run, 30.0)),
        ("not yet called", lambda: delegate(worker.run(1.0), sla)),
        ("plain function", lambda: delegate(worker.run, sla, accept=worker.run)),
        ("bound", lambda: contract(worker.run, sla, (1.0, 1))),
        ("list", lambda: Admission(evictable="run")),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            mistake()
    with pytest.raises(ValueError, match="no handler 'rnu'"):
        await bench.spawn("other", admission=Admission(evictable=["rnu"]))


async def test_long_runs_cost_short_tasks_only_their_own_slots(bench):
    worker = await bench.spawn(slots=8, learn_spare=600.0)
    long = [await start(worker.spare(600.0))]
    lax, _ = await fill(worker, SLA(10.0))
    urgent, _ = await fill(worker, SLA(5.0))
    assert len(lax) > 30
    assert urgent, "those that it overtakes have slack too"
    assert set(await asyncio.gather(*lax, *urgent)) == {""}
    long += [await start(worker.spare(600.0)) for _ in range(7)]
    tasks, _ = await fill(worker, SLA(10.0))
    assert tasks == []
    await asyncio.gather(*long)
