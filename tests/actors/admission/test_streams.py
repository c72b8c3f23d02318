"""Delegated streams: refusals, the first item, and slow readers."""

import asyncio
from collections.abc import AsyncIterator

import pytest

from tests.actors.admission.bench import Worker, account, now, outcome, start
from tests.world import passes
from unknot import (
    SLA,
    Admission,
    ArrivalBound,
    DeadlineExceeded,
    DeadlockError,
    Evictable,
    Evicted,
    InvalidCall,
    RelaxedDeadline,
    SLALoadAssumptionUncertifiable,
    call_options,
    contract,
    delegate,
)
from unknot.testing import Faults, Partition, simulate

pytestmark = pytest.mark.virtual


class Model(Worker):
    async def words(
        self, first: float = 0.5, gap: float = 0.5, count: int = 4
    ) -> AsyncIterator[int]:
        self.log.append("words")
        await asyncio.sleep(first)
        for number in range(count):
            await asyncio.sleep(gap if number else 0)
            yield number

    async def listen(self, address: str) -> list[int]:
        await asyncio.sleep(0.1)
        return await read(delegate(self.ref(Model, address).words, SLA(60.0))())


async def read(stream, pause=0.0):
    items = []
    async for item in stream:
        items.append(item)
        await asyncio.sleep(pause)
    return items


async def warm_model(bench, *shape, **settings):
    """By default it has seen streams of 2 s, whose first item took 0.5 s."""
    model = await bench.spawn(cls=Model, learn=0, **settings)
    for _ in range(20):
        await read(model.words(*shape))
    bench.log.clear()
    return model


async def test_every_accepted_stream_has_its_first_item_in_time(bench):
    model = await warm_model(bench)

    async def first_item_at(sla):
        began, stream = now(), delegate(model.words, sla)()
        await anext(stream)
        first = now() - began
        assert await read(stream) == [1, 2, 3]
        return first

    async def burst(sla):
        results = await asyncio.gather(*(outcome(first_item_at(sla)) for _ in range(30)))
        refusals = [each for each in results if not isinstance(each, float)]
        assert {(type(each), each.started) for each in refusals} <= {
            (SLALoadAssumptionUncertifiable, False)
        }
        return [each for each in results if isinstance(each, float)]

    urgent, lax = await burst(SLA(60.0, first_item=6.0)), await burst(SLA(60.0))
    assert 2 < len(urgent) < len(lax)
    assert max(urgent) <= 6 < max(lax)
    assert len(bench.log) == len(urgent) + len(lax)
    assert (await account(model)).missed == 0


async def test_a_first_item_that_history_rules_out_is_refused_by_name(bench):
    model = await warm_model(bench)
    with pytest.raises(SLALoadAssumptionUncertifiable, match=r"0\.5 s to its first item"):
        await anext(delegate(model.words, SLA(60.0, first_item=0.2))())
    assert bench.log == []


async def test_a_late_first_item_is_a_miss_and_frees_the_slot(bench):
    model, began = await warm_model(bench), now()
    with pytest.raises(DeadlineExceeded, match="first_item of 2 s") as late:
        await read(delegate(model.words, SLA(60.0, first_item=2.0))(first=30.0))
    assert (late.value.started, now() - began) == (True, pytest.approx(2.0))
    await passes()
    assert (await account(model)).missed == 1


async def test_an_executor_whose_first_items_hang_refuses_and_then_recovers(bench):
    model = await warm_model(bench)
    words = delegate(model.words, SLA(60.0, first_item=2.0))

    async def fates(seconds, first):
        until, seen = now() + seconds, []
        while now() < until:
            seen.append(type(await outcome(read(words(first)))))
            await asyncio.sleep(3.0)
        return seen

    assert (await fates(600, 30.0)).count(DeadlineExceeded) <= 6
    await fates(300, 0.5)
    assert set(await fates(60, 0.5)) == {list}


async def test_a_stream_that_hangs_part_way_is_a_miss_after_its_items(bench):
    model = await warm_model(bench)
    stream = delegate(model.words, SLA(10.0, first_item=2.0))(gap=100.0)
    assert await anext(stream) == 0
    with pytest.raises(DeadlineExceeded) as late:
        await anext(stream)
    await passes()
    assert (late.value.started, (await account(model)).missed) == (True, 1)


async def test_a_slow_reader_is_no_miss_and_teaches_nothing(bench):
    shape = (0.1, 0.01, 60)
    model = await warm_model(bench, *shape)
    for _ in range(25):
        assert len(await read(delegate(model.words, SLA(100.0))(*shape), pause=1.0)) == 60
        with pytest.raises(DeadlineExceeded):
            await read(delegate(model.words, SLA(5.0))(*shape), pause=1.0)
        await read(model.words(*shape), pause=1.0)
    assert (await account(model)).missed == 0
    await read(delegate(model.words, SLA(1.0))(*shape))
    accepted = bench.world.seen("delegation.accepted")
    assert {event.basis for event in accepted} == {"certified"}
    assert accepted[-1].required == pytest.approx(0.69)


async def test_a_slot_that_a_slow_reader_holds_is_not_promised_to_another(bench):
    shape = (0.1, 0.01, 200)
    model = await warm_model(bench, *shape, slots=1)
    slow = await start(read(delegate(model.words, SLA(300.0))(*shape), pause=1.0))
    await asyncio.sleep(20.0)
    with pytest.raises(SLALoadAssumptionUncertifiable):
        await read(delegate(model.words, SLA(10.0))(*shape))
    await slow


async def test_leaving_a_stream_frees_its_reservation_and_is_no_miss(bench):
    model = await warm_model(bench, slots=1)
    async for _ in delegate(model.words, SLA(60.0, first_item=2.0))(count=1000):
        break
    await asyncio.sleep(0.1)
    assert await read(delegate(model.words, SLA(60.0, first_item=1.0))()) == [0, 1, 2, 3]
    assert (await account(model)).missed == 0


async def test_a_stream_takes_counters(bench):
    model = await warm_model(bench, slots=1, admission=Admission(evictable=["words"]))
    relaxed = delegate(model.words, SLA(1.5), accept=lambda it: isinstance(it, RelaxedDeadline))
    assert await read(relaxed()) == [0, 1, 2, 3]
    spare = delegate(model.words, SLA(1.5), accept=lambda it: isinstance(it, Evictable))()
    assert await anext(spare) == 0
    await read(delegate(model.words, SLA(60.0))())
    with pytest.raises(Evicted):
        await read(spare)
    mine = await account(model)
    assert (mine.accepted, mine.refused, mine.taken) == (3, 2, 2)


async def test_a_stream_keeps_the_options_under_which_it_was_made(bench):
    model = await warm_model(bench)
    with call_options(timeout=3.0):
        stream = delegate(model.words, SLA(60.0))(count=100)
    began = now()
    with pytest.raises(DeadlineExceeded):
        await read(stream)
    assert now() - began == pytest.approx(3.0)


async def test_a_knot_of_delegated_streams_is_broken(bench):
    first = await bench.spawn("first", cls=Model, slots=1, learn=0)
    second = await bench.spawn("second", cls=Model, slots=1, learn=0)
    results = await asyncio.gather(
        outcome(first.listen(second.address)), outcome(second.listen(first.address))
    )
    assert {type(result) for result in results} == {list, DeadlockError}


async def test_terms_that_do_not_suit_the_handler_are_named(bench):
    model = await bench.spawn(cls=Model, learn=0)
    for match, mistake in [
        ("takes no key", lambda: delegate(model.words, SLA(1.0), key="k")),
        ("first_item is for streams", lambda: delegate(model.run, SLA(2.0, first_item=1.0))),
        ("later than the deadline", lambda: SLA(1.0, first_item=2.0)),
        ("first_item", lambda: SLA(1.0, first_item=0)),
    ]:
        with pytest.raises(ValueError, match=match):
            mistake()
    with pytest.raises(InvalidCall, match="first_item is for streams"):
        async with contract(model.run, SLA(2.0, first_item=1.0), ArrivalBound(1.0, 1)):
            pass
    plain = await bench.spawn("plain", cls=Model, learn=0, admission=None)
    with pytest.raises(InvalidCall, match="makes no promises"):
        await read(delegate(plain.words, SLA(1.0))())


def test_the_reader_of_a_silent_executor_gives_up_soon_after_first_item():
    async def scenario(federation):
        alpha, beta = await federation.domain("alpha"), await federation.domain("beta")
        await beta.spawn(lambda: Model([]), "model", admission=Admission())
        words = delegate(alpha.ref(Model, "beta/model").words, SLA(60.0, first_item=1.0))
        await read(words())
        await asyncio.sleep(10.0 - now())
        with pytest.raises(DeadlineExceeded, match="Check that its domain is up") as silence:
            await read(words())
        assert (silence.value.started, now() < 11.5) == (None, True)

    simulate(scenario, faults=Faults(partitions=[Partition(["beta"], start=10.2, end=60.0)]))
