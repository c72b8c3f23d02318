"""Timelines of slow and failed chains, from journals that are written in virtual time."""

import asyncio
import contextvars
import json
import random
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest
from msgspec import Struct

from tests.spread.cluster import simulated_cluster
from unknot import (
    Actor,
    DeadlineExceeded,
    DurableActor,
    Federation,
    Quota,
    Run,
    call_options,
    current_call,
    receive,
    reserve,
    resumable,
    start,
    step,
    tell,
)
from unknot.actors.api.support import domains_of
from unknot.bridges import called_back, calling_out
from unknot.dashboard.journals import merge
from unknot.journal import Journal, sieve
from unknot.storage.simulated import SimulatedStore
from unknot.testing import Faults
from unknot.testing.network import SimulatedNetwork

pytestmark = pytest.mark.virtual

SECRET = "a-customer's-secret"


class Agent(Actor):
    async def work(self, seconds: float, then: list[str]) -> str:
        await asyncio.sleep(seconds)
        if then:
            await self.ref(Agent, then[0]).work(seconds, then[1:])
        return current_call().chain_id

    async def hand_on(self, seconds: float, then: list[str]) -> None:
        await asyncio.sleep(seconds)
        if then:
            await tell(self.ref(Agent, then[0]).hand_on, seconds, then[1:])

    async def fail(self, text: str, then: list[str]) -> None:
        if then:
            await self.ref(Agent, then[0]).fail(text, then[1:])
        raise KeyError(text)

    async def ask_model(self) -> None:
        for _ in range(2):
            async with reserve(self.ref(Quota, "b/quota")), calling_out("model"):
                await asyncio.sleep(0.5)

    async def call_out(self) -> None:
        async with calling_out("partner") as headers:
            await asyncio.create_task(self._partner(headers), context=contextvars.Context())

    async def _partner(self, headers):
        with called_back(headers):
            await self.ref(Agent, "b/one").work(1.5, [])

    async def repeat(self, times: int, pause: float) -> None:
        await self.ref(Agent, "a/two").work(2, [])
        for _ in range(times):
            await self.ref(Agent, "a/two").work(pause, [])


class Nothing(Struct):
    pass


class Writer(DurableActor[Nothing]):
    @resumable
    async def write(self) -> None:
        await step("plan", self.ref(Agent, "a/one").work, 1.5, [])
        with suppress(KeyError):
            await step("check", self.ref(Agent, "a/one").fail, SECRET, [])
        await receive("approval", str)
        await step("publish", asyncio.sleep, 2)


async def agents(federation, names="ab"):
    for name in names:
        domain = await federation.domain(name)
        await domain.spawn(Agent, "one")
        await domain.spawn(Agent, "two")
    return domain.ref(Agent, "a/one") if names == "a" else None


@pytest.fixture
async def app(tmp_path):
    """Yields a ref to `a/one`, the federation, and what ends the journal and reads it."""
    async with Federation() as federation:
        await agents(federation, "b")
        one = await agents(federation, "a")
        journal = await Journal(federation, tmp_path / "app.jsonl").__aenter__()

        async def recorded(**keywords):
            await journal.__aexit__()
            return chains_of(tmp_path / "app.jsonl", **keywords)

        yield one, federation, recorded


def chains_of(*paths, **keywords):
    return merge(paths, **keywords).runs[0].chains.chains


def set_wall_clock(path, skew):
    """The real one has not followed virtual time."""
    first, *rest = path.read_text().splitlines()
    head = json.loads(first)
    head["unix_time"] = 1.8e9 + head["time"] + skew
    path.write_text("\n".join([json.dumps(head), *rest]))


def drawn(chain):
    def rounded(time):
        return time if time is None else round(time, 1)

    return [(b.depth, b.name, *map(rounded, (b.sent, b.started, b.ended))) for b in chain.bars]


async def test_a_request_through_four_agents_shows_where_it_queued_and_ran(app):
    one, _, recorded = app
    await tell(one.hand_on, 0, ["b/two"])
    await asyncio.sleep(0.1)
    await tell(domains_of(app[1])["a"].ref(Agent, "b/two").work, 3.4, [])
    chain_id = await one.work(0.8, ["a/two", "b/one", "b/two"])
    await one.work(0.2, ["b/one"])
    request, other = await recorded()
    assert (request.chain_id, other.name) == (chain_id, "b/two.work")
    assert drawn(request) == [
        (0, "a/one.work", 0, 0, 4.2),
        (1, "a/two.work", 0.8, 0.8, 4.2),
        (2, "b/one.work", 1.6, 1.6, 4.2),
        (3, "b/two.work", 2.4, 3.4, 4.2),
    ]
    assert request.summary.startswith("1 s queued for b/two.work, 800 ms in ")
    assert (request.notes, request.error, request.is_open) == ([], "", False)


async def test_tells_that_are_each_short_make_one_slow_chain(app):
    one, _, recorded = app
    await tell(one.hand_on, 0.4, ["b/one", "b/two"])
    await asyncio.sleep(2)
    [chain] = await recorded()
    assert [(depth, end) for depth, *_, end in drawn(chain)] == [(0, 0.4), (1, 0.8), (2, 1.2)]


async def test_a_quick_failure_is_kept_by_its_type_alone(app, tmp_path):
    one, _, recorded = app
    with pytest.raises(KeyError):
        await one.fail(SECRET, ["b/one", "b/two"])
    [chain] = await recorded()
    assert [(bar.depth, bar.error) for bar in chain.bars] == [(n, "KeyError") for n in range(3)]
    assert SECRET not in (tmp_path / "app.jsonl").read_text()


async def test_a_call_that_expires_in_its_queue_never_ran(app):
    one, _, recorded = app
    await tell(one.work, 0.9, [])
    with pytest.raises(DeadlineExceeded), call_options(timeout=0.5):
        await one.work(0, [])
    [chain] = await recorded()
    assert (drawn(chain), chain.error) == ([(0, "a/one.work", 0, None, 0.5)], "DeadlineExceeded")


async def test_waits_at_a_quota_and_outside_are_bars(app):
    one, federation, recorded = app
    await domains_of(federation)["b"].spawn(lambda: Quota(per=3, requests=1), "quota")
    await one.ask_model()
    [chain] = await recorded()
    assert [(bar.depth, bar.kind) for bar in chain.bars][-3:] == [
        (1, "outside"),
        (1, "quota"),
        (1, "outside"),
    ]
    assert "s waiting for b/quota.reserve" in chain.summary.split(",")[0]
    assert chain.bars[0].own < 0.01


@pytest.mark.parametrize("flood", ["failures", "slow chains"])
async def test_a_flood_of_one_sort_leaves_the_other_and_the_slowest(app, flood, tmp_path):
    one, federation, recorded = app
    many = await domains_of(federation)["a"].spawn(Agent, "many", concurrency=99)
    slowest, dropped = await one.work(9, []), await one.work(1, [])
    with suppress(KeyError):
        await one.fail("", [])
    for _ in range(4):
        call = (lambda: many.fail("", [])) if flood == "failures" else (lambda: many.work(2, []))
        await asyncio.gather(*(call() for _ in range(300)), return_exceptions=True)
        await asyncio.sleep(0.5)
    chains = await recorded()
    sorts = Counter(chain.is_slow for chain in chains)
    assert sorts == ({False: 40, True: 2} if flood == "failures" else {False: 1, True: 50})
    assert slowest in [chain.chain_id for chain in chains]
    assert [each.chain_id for each in chains_of(tmp_path / "app.jsonl", chain=dropped)] == [dropped]
    assert "found no room" in merge([tmp_path / "app.jsonl"]).runs[0].chains.note


async def test_a_chain_of_very_many_calls_keeps_its_longest_and_says_so(app, tmp_path):
    one, _, recorded = app
    await one.repeat(1500, 0.001)
    [chain] = await recorded()
    assert drawn(chain)[:2] == [(0, "a/one.repeat", 0, 0, 3.5), (1, "a/two.work", 0, 0, 2)]
    assert len(chain.bars) == sieve.MAX_SPANS
    assert len(chain.notes) == 2
    assert (tmp_path / "app.jsonl").read_text().count('"mark"') < 600


async def test_what_is_open_when_the_journal_ends_is_drawn_as_such(app):
    one, _, recorded = app
    await tell(one.work, 3, ["b/one"])
    await asyncio.sleep(5)
    [chain] = await recorded()
    assert [(bar.depth, bar.ending, round(bar.ended)) for bar in chain.bars] == [
        (0, "lost", 5),
        (1, "lost", 5),
    ]
    await asyncio.sleep(2)


async def test_quick_calls_leave_no_record(app, tmp_path):
    one, _, recorded = app
    for _ in range(20):
        await one.work(0.1, ["b/one"])
    assert await recorded() == []
    assert "journal.calls" not in (tmp_path / "app.jsonl").read_text()


@pytest.mark.parametrize("skew", [0, 30, -30])
async def test_two_processes_make_one_timeline_whatever_their_clocks(tmp_path, skew):
    network, paths = (
        SimulatedNetwork(Faults(), random.Random(0)),
        [tmp_path / "a.jsonl", tmp_path / "b.jsonl"],
    )
    async with Federation(transport=network) as a, Federation(transport=network) as b:
        await agents(b, "b")
        one = await agents(a, "a")
        async with Journal(a, paths[0], interval=60), Journal(b, paths[1], interval=60):
            await one.work(0.4, ["b/one", "b/two"])
    set_wall_clock(paths[0], 0)
    set_wall_clock(paths[1], skew)
    [alone], [both] = chains_of(paths[0]), chains_of(*paths)
    assert [(bar.name, bar.is_away) for bar in alone.bars][1:] == [("b/one.work", True)]
    assert drawn(both) == [
        (0, "a/one.work", 0, 0, 1.2),
        (1, "b/one.work", 0.4, 0.4, 1.2),
        (2, "b/two.work", 0.8, 0.8, 1.2),
    ]


async def test_a_resumed_run_shows_the_steps_of_both_passes(tmp_path):
    store = SimulatedStore()
    for name in ("first", "second"):
        federation = Federation(store=store)
        async with Journal(federation, tmp_path / name), federation:
            await agents(federation, "a")
            lab = await federation.domain("lab")
            await lab.host(Writer, "writer")
            write = lab.ref(Writer, "lab/writer/x").write
            if name == "first":
                await start(write, id="job-17")()
                await asyncio.sleep(4)
            else:
                await Run(write, "job-17").signal("approval", SECRET)
                await Run(write, "job-17").result()
        set_wall_clock(tmp_path / name, 0)
    [second] = chains_of(tmp_path / "second", chain="job-17")
    assert [(b.depth, b.name, b.error, b.is_replayed) for b in second.bars] == [
        (0, "lab/writer/x.write", "", False),
        (1, "plan", "", True),
        (1, "check", "KeyError", True),
        (1, "the signal approval", "", False),
        (1, "publish", "", False),
    ]
    assert round(second.bars[1].ended - second.bars[1].sent, 1) == 1.5
    [first] = chains_of(tmp_path / "first", chain="job-17")
    assert [bar.ending for bar in first.bars if bar.kind in ("run", "wait")] == ["suspended"] * 2
    [both] = chains_of(tmp_path / "first", tmp_path / "second", chain="job-17")
    assert [(bar.depth, bar.name) for bar in both.bars] == [
        (0, "lab/writer/x.write"),
        (1, "plan"),
        (2, "a/one.work"),
        (1, "check"),
        (2, "a/one.fail"),
        (1, "the signal approval"),
        (1, "publish"),
    ]
    assert (both.bars[0].ending, len(both.bars[0].resumed)) == ("done", 1)
    assert SECRET not in (tmp_path / "first").read_text() + (tmp_path / "second").read_text()


async def test_a_call_back_is_drawn_under_its_trip_outside(app):
    one, _, recorded = app
    await one.call_out()
    [chain] = await recorded()
    assert [(bar.depth, bar.kind) for bar in chain.bars] == [
        (0, "call"),
        (1, "outside"),
        (2, "call"),
    ]


async def test_a_client_and_two_nodes_make_one_timeline(tmp_path):
    async with simulated_cluster() as cluster, AsyncExitStack() as journals:
        nodes = {name: (await cluster.start(name)).__unknot__.home.node for name in "ab"}
        await asyncio.sleep(2)
        owners = await cluster.owners(20)
        keys = [str(owners.index(name)) for name in "ab"]
        for name, federation in {**cluster.federations, "web": cluster.outside}.items():
            await journals.enter_async_context(Journal(federation, tmp_path / name))
        await cluster.account(keys[0]).pass_on(keys[1:], 1.5)
    for path in tmp_path.iterdir():
        set_wall_clock(path, 0)
    [chain] = chains_of(*tmp_path.iterdir())
    assert [(bar.depth, bar.node, bar.is_away) for bar in chain.bars] == [
        (0, nodes["a"], False),
        (1, nodes["b"], False),
    ]


async def test_a_call_that_is_still_queued_in_another_domain_is_drawn_as_queued(app):
    one, federation, recorded = app
    busy = domains_of(federation)["a"].ref(Agent, "b/one")
    for seconds in [3] + [0] * 20:
        await tell(busy.work, seconds, [])
    await tell(one.work, 0, ["b/one"])
    await asyncio.sleep(2)
    chains = await recorded()
    [chain] = [each for each in chains if each.name == "a/one.work"]
    assert [(bar.started, bar.is_away) for bar in chain.bars] == [(0, False), (None, False)]
    assert chain.summary == "2 s queued for b/one.work"
    assert sum(each.bars[0].started is None for each in chains) == 10
    await asyncio.sleep(2)
