"""A group spreads calls, moves on from what never started, and never repeats what may have run."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator

import pytest

from tests.actors.admission.bench import Worker, fill, now, outcome, start
from tests.world import passes
from unknot import (
    SLA,
    Actor,
    ActorStopped,
    Admission,
    ArrivalBound,
    DeadlineExceeded,
    DeadlockError,
    DomainUnreachable,
    InvalidCall,
    RelaxedDeadline,
    SLALoadAssumptionUncertifiable,
    call_options,
    contract,
    delegate,
    group,
    once,
    residual_capacity,
    stop,
    tell,
)
from unknot.bridges import tools
from unknot.testing import Faults, Partition, simulate

pytestmark = pytest.mark.virtual


class Member(Worker):
    async def who(self, seconds: float = 0.0, task: int = 0) -> str:
        self.log.append((self.address.partition("/")[2], task))
        await asyncio.sleep(seconds)
        return self.address.partition("/")[2]

    async def words(self, then_call: str = "") -> AsyncIterator[str]:
        yield await self.who()
        if then_call:
            await self.ref(Member, then_call).who()

    async def ask(self, addresses: list[str]) -> str:
        await asyncio.sleep(0.1)
        return await group(self.ref(Member, each) for each in addresses).who()

    async def keep(self, value: object) -> None: ...


async def members(bench, names="abc", **settings):
    settings.setdefault("learn", 0)
    return [await bench.spawn(name, cls=Member, **settings) for name in names]


async def test_idle_members_take_turns_and_a_busy_one_is_spared(bench):
    refs = await members(bench)
    assert Counter([await group(refs).who() for _ in range(9)]) == dict.fromkeys("abc", 3)
    pool = group(refs)
    long = await start(pool.who(100.0))
    others = {await pool.who(1.0) for _ in range(6)}
    assert others == set("abc") - {await long}


async def test_an_open_stream_counts_as_load(bench):
    pool = group(await members(bench, "ab"))
    stream = pool.words()
    reading = await anext(stream)
    assert {await pool.who() for _ in range(4)} == set("ab") - {reading}
    await stream.aclose()
    assert {await pool.who() for _ in range(4)} == set("ab")


@pytest.mark.parametrize("way", ["call", "tell", "stream", "delegate", "delegated stream", "tool"])
async def test_each_way_of_calling_moves_on_from_members_that_are_gone(bench, way):
    a, b = await members(bench, "ab")
    pool = group([a, bench.world.ref(Member, "never-spawned"), b])
    await stop(a)

    async def read(stream):
        return [word async for word in stream]

    send = {
        "call": pool.who,
        "tell": lambda: tell(pool.who),
        "stream": lambda: read(pool.words()),
        "delegate": delegate(pool.who, SLA(10.0)),
        "delegated stream": lambda: read(delegate(pool.words, SLA(10.0, first_item=1.0))()),
        "tool": tools(pool, only=["who"], sla=SLA(10.0))[0],
    }[way]
    for _ in range(5):
        await send()
    await passes()
    assert bench.log == [("b", 0)] * 5


async def test_a_member_that_comes_back_is_used_again(bench):
    refs = await members(bench, "ab")
    pool = group(refs)
    await stop(refs[0])
    for _ in range(60):
        assert await pool.who(1.0) == "b"
    await members(bench, "a")
    assert "a" in [await pool.who(1.0) for _ in range(10)]
    assert Counter([await pool.who() for _ in range(10)]) == {"a": 5, "b": 5}


async def test_with_every_member_away_each_is_still_tried(bench):
    refs = await members(bench, "ab")
    pool = group(refs)
    for ref in refs:
        await stop(ref)
    with pytest.raises(ActorStopped) as none_left:
        await pool.who()
    assert none_left.value.started is False
    await members(bench, "b")
    assert await pool.who() == "b"


async def test_what_has_started_is_not_sent_again(bench):
    *refs, gone = await members(bench)
    await stop(gone)
    pool = group(refs)
    with pytest.raises(ValueError, match="boom"):
        await pool.fail(0.1)
    with pytest.raises(ActorStopped) as inner:
        async for _ in pool.words(gone.address):
            pass
    assert (inner.value.started, len(bench.log)) == (True, 2)
    assert {await pool.who() for _ in range(2)} == set("ab"), "another's stop is not theirs"


async def test_a_timeout_is_for_the_whole_call(bench):
    refs = await members(bench, slots=1)
    busy, began = [await start(ref.who(10.0)) for ref in refs], now()
    with call_options(timeout=2.0), pytest.raises(DeadlineExceeded):
        await group(refs).who()
    assert now() - began == pytest.approx(2.0)
    await asyncio.gather(*busy)


@pytest.mark.parametrize("streams", [False, True])
async def test_a_task_that_a_member_accepted_and_never_started_moves_on(bench, streams):
    a, b = await members(bench, "ab", slots=1)
    stuck, began = await start(a.who(100.0)), now()
    if streams:
        words = delegate(group([a, b]).words, SLA(60.0, first_item=2.0))()
        assert [word async for word in words] == ["b"]
    else:
        assert await delegate(group([a, b]).who, SLA(2.0))() == "b"
    assert now() - began == pytest.approx(2.0)
    await stuck


async def test_a_miss_at_one_member_is_not_passed_off_as_a_refusal_by_all(bench):
    stuck = await bench.spawn("stuck", cls=Member, slots=1, learn=0)
    slow = await bench.spawn("slow", cls=Member, slots=1, learn=10.0)
    busy = await start(stuck.who(100.0))
    error = await outcome(delegate(group([stuck, slow]).run, SLA(2.0))(1.0))
    assert (type(error), error.started) == (DeadlineExceeded, False)
    await busy


async def test_a_delegation_is_refused_only_when_all_refuse_and_has_the_best_counters(bench):
    slow = await bench.spawn("slow", cls=Member, slots=1, learn=1.5)
    fast = await bench.spawn("fast", cls=Member, slots=1, learn=1.0)
    pool, sla = group([slow, fast]), SLA(8.0)
    tasks, refusal = await fill(pool, sla)
    each = [await outcome(delegate(ref.run, sla)(1.0)) for ref in (slow, fast)]
    assert {type(error) for error in [refusal, *each]} == {SLALoadAssumptionUncertifiable}
    assert "2 of its 2 members refused" in str(refusal)
    assert refusal.retry_after == min(error.retry_after for error in each)
    assert refusal.counters[0].deadline == min(error.counters[0].deadline for error in each)
    assert refusal.counters[1].limit == max(error.counters[1].limit for error in each)

    relaxed = delegate(pool.run, sla, accept=lambda counter: isinstance(counter, RelaxedDeadline))
    before = len(bench.world.seen("delegation.refused"))
    assert await relaxed(1.0, "relaxed") == "relaxed"
    assert len(bench.world.seen("delegation.refused")) == before + 2
    assert set(await asyncio.gather(*tasks)) == {""}


async def test_a_key_runs_once_in_the_whole_group(bench):
    refs = await members(bench, slots=1)
    pool, sla = group(refs), SLA(100.0)
    for full in refs:  # whichever member the key would go to first, it once has to move on
        tasks, _ = await fill(full, sla)
        keyed = [delegate(pool.who, sla, key=f"{full.address}{n}") for n in range(6)]
        first = [await run(0.1) for run in keyed]
        await asyncio.gather(*tasks)
        assert [await run(0.1) for run in keyed] == first
    assert sum(isinstance(entry, tuple) for entry in bench.log) == 18


async def test_another_group_s_use_of_a_key_does_not_move_it(bench):
    *refs, other = await members(bench, slots=1)
    sla = SLA(100.0)
    for full in refs:
        tasks, _ = await fill(full, sla)
        first = await delegate(group(refs).who, sla, key="same")()
        await asyncio.gather(*tasks)
        await delegate(group([other]).who, sla, key="same")()
        assert await delegate(group(refs).who, sla, key="same")() == first
        await asyncio.sleep(3700)


async def test_a_knot_through_groups_is_broken(bench):
    a, b = await members(bench, "ab", slots=1)
    results = await asyncio.gather(outcome(a.ask([b.address])), outcome(b.ask([a.address])))
    assert {type(result) for result in results} == {str, DeadlockError}


async def test_a_call_that_gives_way_in_a_knot_moves_on(bench):
    a, b, c = await members(bench, slots=1)
    asked = a.ask([b.address, c.address]), b.ask([a.address, c.address])
    assert "c" in await asyncio.gather(*asked)


def test_no_call_is_lost_or_repeated_while_a_member_is_cut_off():
    async def scenario(federation):
        client, log, numbers = await federation.domain("client"), [], itertools.count()
        for name in ("east", "west"):
            domain = await federation.domain(name)
            await domain.spawn(lambda: Member(log), name, concurrency=8, admission=Admission())
        pool = group([client.ref(Member, "east/east"), client.ref(Member, "west/west")])
        tasks = {}
        while now() < 120:
            tasks[now()] = asyncio.create_task(outcome(pool.who(0.5, next(numbers))))
            await asyncio.sleep(0.2)
        return {at: await task for at, task in tasks.items()}, log

    cut = Faults(partitions=[Partition(["east"], start=20.0, end=80.0)])
    results, log = simulate(scenario, faults=cut)
    assert max(Counter(task for _, task in log).values()) == 1
    failed = {at: error for at, error in results.items() if not isinstance(error, str)}
    assert {(type(error), error.started) for error in failed.values()} == {
        (DomainUnreachable, None)
    }
    assert max(failed) < 35, "once it is known to be away, nothing fails"
    assert "east" in {name for at, name in results.items() if 80 < at < 100}


@pytest.mark.parametrize("limit", ["sla", "call_options", "asyncio"])
def test_calls_with_too_little_time_to_find_a_member_lost_still_pass_it_over(limit):
    async def call(pool):
        if limit == "sla":
            return await delegate(pool.who, SLA(1.0))()
        with call_options(timeout=1.0 if limit == "call_options" else None):
            return await asyncio.wait_for(pool.who(), 1.5)

    async def scenario(federation):
        client, results = await federation.domain("client"), []
        for name in ("east", "west"):
            domain = await federation.domain(name)
            await domain.spawn(lambda: Member([]), name, concurrency=8, admission=Admission())
        pool = group([client.ref(Member, "east/east"), client.ref(Member, "west/west")])
        while now() < 70:
            results += await asyncio.gather(call(pool), return_exceptions=True)
            await asyncio.sleep(1.0)
        await asyncio.sleep(30.0)
        return results, await asyncio.gather(*(pool.who(1.0) for _ in range(4)))

    cut = Faults(partitions=[Partition(["east"], start=10.0, end=80.0)])
    results, afterwards = simulate(scenario, faults=cut)
    assert sum(not isinstance(result, str) for result in results) == 1
    assert Counter(afterwards) == {"east": 2, "west": 2}


async def test_mistakes_are_named(bench):
    a, b = await members(bench, "ab")
    pool, sla = group([a, b]), SLA(1.0)
    assert group([group([b]), a, a]) == pool != a
    assert isinstance(pool, Member)
    for match, mistake in [
        ("at least one", lambda: group([])),
        ("list of refs", lambda: group(a)),
        ("refs from spawn", lambda: group([a, "home/b"])),
        ("lacks", lambda: group([a, bench.world.ref(Actor, "b")])),
        ("at most 1,024", lambda: group(bench.world.ref(Member, f"m{n}") for n in range(1025))),
        ("contract is for one actor", lambda: contract(pool.run, sla, ArrivalBound(1.0, 1))),
        ("once is for one actor", lambda: once(pool.run, key="k")),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            mistake()
    for ask in (stop, residual_capacity):
        with pytest.raises(TypeError, match="is for one actor"):
            await ask(pool)
    if bench.world.across:
        with pytest.raises(InvalidCall, match="pass its refs"):
            await a.keep(pool)
