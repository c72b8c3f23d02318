"""What becomes of a scheduled call that fails, by where the failure arose."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from tests.actors.durable.bank import Account, Book
from tests.actors.durable.test_schedule import DAY, Log, in_turn, now
from unknot import Actor, Federation, Restart, call_options, current_call
from unknot.storage.simulated import SimulatedStore
from unknot.storage.store import StoreUnavailable
from unknot.testing import Crash, Faults, simulate

pytestmark = pytest.mark.virtual


def worker(starts):
    class Worker(Account):
        async def work(self, how: str) -> None:
            starts.append((how, now(), current_call().call_id))
            if how == "early":
                await self.add(1)
                await self.commit()
            if how in ("raises", "early"):
                raise KeyError(how)
            if how == "times out":
                with call_options(timeout=1):
                    await self.ref(Log, "shop/slow").note("", seconds=9)
            elif how == "party away":
                await self.ref(Log, "nowhere/log").note("")
            elif how == "unstorable":
                self.state.balance = "text"
            elif how == "hangs":
                await asyncio.sleep(9 * DAY)

    return Worker


@pytest.fixture
def starts():
    return []


@pytest.fixture
async def callee(shop, callee_domain, starts):
    await shop.spawn(Log, "slow", concurrency=9)
    cls = worker(starts)
    return shop.ref(cls, (await callee_domain.spawn(cls, "worker")).address)


@pytest.fixture
async def ann(shop):
    return await shop.spawn(Account, "ann")


def times(starts, how):
    return [time for each, time, _ in starts if each == how]


@pytest.mark.parametrize(
    ("how", "tries"), [("raises", 6), ("times out", 6), ("unstorable", 1), ("early", 1)]
)
async def test_a_handlers_failure_ends_as_a_dead_letter(store, ann, callee, starts, how, tries):
    await in_turn(ann, lambda self: self.schedule(callee.work)(how))
    await asyncio.sleep(DAY)
    assert len(starts) == tries
    assert tries == 1 or 25 * 60 < starts[-1][1] < 35 * 60
    (letter,) = await store.rows("dead")
    assert how != "early" or ("ran in part" in letter.error and "KeyError" in letter.error)
    assert await callee.read() == Book(how == "early")


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize("how", ["raises", "times out", "party away", "no such handler"])
async def test_a_failed_call_holds_up_no_reminder(shop, store, ann, callee, starts, how, after):
    def work(self):
        stray = shop.ref(Log, callee.address).note
        self.schedule(stray if how == "no such handler" else callee.work, after=after)(how)
        self.schedule(callee.work, after=2)("reminder")
        self.schedule(callee.work, after=100)("later reminder")

    await in_turn(ann, work)
    await asyncio.sleep(3600)
    assert times(starts, "reminder") == [2]
    assert times(starts, "later reminder") == [100]
    assert len(await store.rows("pending")) == (how in ("party away", "no such handler"))


async def test_reminders_keep_their_order_while_the_store_fails(store, ann, callee_domain):
    class Flaky(Account):
        async def note(self, text: str) -> None:
            if len(tried) < 3:
                store.fail_before.append(StoreUnavailable("down"))
            tried.append(text)
            await self.add(1, text)

    bob, tried = await callee_domain.spawn(Flaky, "bob"), []
    await in_turn(ann, lambda self: [self.schedule(bob.note, after=1)(text) for text in "ab"])
    await asyncio.sleep(9)
    assert (tried, await bob.read()) == ([*"aaaab"], Book(2, ["a", "b"]))


@pytest.mark.parametrize("every", [10, DAY])
@pytest.mark.parametrize("how", ["raises", "unstorable", "early"])
async def test_bad_ticks_never_end_a_repeating_call(store, ann, callee, starts, how, every):
    await in_turn(ann, lambda self: self.schedule(callee.work, every=every)(how))
    await asyncio.sleep(9.9 * every)
    assert set(times(starts, how)) >= {every * tick for tick in range(10)}
    assert await store.rows("dead") == []


async def test_an_abort_makes_a_dead_letter(federation, store, ann, callee, starts, events):
    await in_turn(ann, lambda self: self.schedule(callee.work)("hangs"))
    await asyncio.sleep(1)
    assert await federation.abort(starts[0][2])
    await asyncio.sleep(3600)
    assert len(starts) == len(await store.rows("dead")) == 1
    assert "schedule.dead" in [event.kind for event in events]


async def test_retries_do_not_use_up_the_restarts(shop, ann, starts, caplog):
    bob = await shop.spawn(worker(starts), "bob", restart=Restart(limit=1, within=DAY))
    await in_turn(ann, lambda self: self.schedule(bob.work)("raises"))
    await asyncio.sleep(3600)
    assert (len(starts), await bob.add(1)) == (6, 1)
    assert sum("scheduled has failed" in each.getMessage() for each in caplog.records) == 6


async def test_failures_are_logged_at_a_limited_rate(shop, ann, caplog):
    await in_turn(
        ann, lambda self: [self.schedule(self.ref(Log, f"shop/{n}").note)("") for n in range(50)]
    )
    await asyncio.sleep(5)
    assert len(caplog.records) == 10


@pytest.mark.parametrize(
    ("crashing", "every", "tries"), [("shop", None, 6), ("bank", None, 6), ("shop", 100, 7)]
)
def test_a_call_at_every_crash_ends_as_a_dead_letter(crashing, every, tries):
    starts, dead = [], []

    async def scenario(federation):
        federation.subscribe(lambda event: event.kind == "schedule.dead" and dead.append(event))
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        bank = await federation.domain("bank")
        bob = await bank.spawn(worker(starts), "bob")
        await in_turn(ann, lambda self: self.schedule(bob.work, every=every)("hangs"))
        await asyncio.sleep(3000)

    crashes = [Crash(crashing, at=200 * (n + 1), restart_after=1) for n in range(9)]
    simulate(scenario, faults=Faults(crashes=crashes))
    assert len(starts) == tries
    assert ["process was lost" in event.error for event in dead] == [True]


@pytest.mark.parametrize("visits", [None, 60, 1800])
@pytest.mark.parametrize("every", [3600, None])
async def test_a_reminder_that_on_start_sets_fires(shop, visits, every):
    class Monitor(Account):
        async def on_start(self) -> None:
            self.schedule(self.add, after=3600, every=every, name="check")(1)

    await shop.host(Monitor, "monitor")
    monitor = shop.ref(Monitor, "shop/monitor/1")
    while now() < 5.4 * 3600:
        await monitor.read()
        await asyncio.sleep(visits or 5.4 * 3600)
    # One that does not repeat is set anew by each start, as its code asks.
    assert (await monitor.read()).balance == (5 if every else {None: 5, 60: 1, 1800: 0}[visits])


@pytest.mark.parametrize("change", ["none", "argument", "after", "unschedule"])
async def test_only_the_same_repeating_call_keeps_its_beat(shop, ann, change):
    log = await shop.spawn(Log, "log")

    def again(self):
        if change == "unschedule":
            self.unschedule("beat")
        after, text = 10 + (change == "after"), "b" if change == "argument" else "a"
        self.schedule(log.note, after=after, every=10, name="beat")(text)

    await in_turn(ann, lambda self: self.schedule(log.note, after=10, every=10, name="beat")("a"))
    await asyncio.sleep(5)
    await in_turn(ann, again)
    await asyncio.sleep(12)
    assert [time for _, time in await log.read()] == [{"none": 10, "after": 16}.get(change, 15)]


async def test_several_slow_destinations_hold_up_no_other(shop, ann):
    class Slow(Actor):
        async def work(self) -> None:
            await asyncio.sleep(120)

    log = await shop.spawn(Log, "log")
    for kind, count in enumerate([1100, 90, 9, 1]):
        await shop.host(Slow, f"slow{kind}")
        refs = [shop.ref(Slow, f"shop/slow{kind}/{n}") for n in range(count)]
        await in_turn(ann, lambda self, refs=refs: [self.schedule(ref.work)() for ref in refs])
    await in_turn(ann, lambda self: self.schedule(log.note, after=1)("reminder"))
    await asyncio.sleep(300)
    assert await log.read() == [("reminder", 1)]


class SteppingStore(SimulatedStore):
    offset = 10 * DAY

    def now(self):
        return super().now() + self.offset


@pytest.mark.parametrize("steps", [(-60, 0), (-DAY, DAY), (DAY, -DAY), (-DAY, -DAY)])
@pytest.mark.parametrize("restart", [False, True])
async def test_a_clock_that_steps_neither_stalls_nor_reorders_calls(steps, restart):
    store, seen = SteppingStore(), []

    class Ear(Actor):
        async def hear(self, text: str) -> None:
            seen.append((text, now()))

    async def start(federation):
        shop = await federation.domain("shop")
        return await shop.spawn(Ear, "ear"), await shop.spawn(Account, "ann")

    async with Federation(store=store) as federation:
        ear, ann = await start(federation)
        await in_turn(ann, lambda self: self.schedule(ear.hear, after=10)("first"))
        store.offset += steps[0]
        await asyncio.sleep(2)
        await in_turn(ann, lambda self: self.schedule(ear.hear, after=10)("second"))
        store.offset += steps[1]
        await asyncio.sleep(0 if restart else 20)
    async with Federation(store=store) as federation:
        assert now() == (2 if restart else 22)
        await start(federation)
        await asyncio.sleep(20)
    assert seen == [("first", pytest.approx(10, abs=0.01)), ("second", pytest.approx(12, abs=0.01))]


async def test_a_clock_that_stays_ahead_is_followed_as_after_a_suspend():
    async with Federation(store=(store := SteppingStore())) as federation:
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        await ann.pay("shop/ann", 1, after=DAY, note="due")
        store.offset += DAY
        await asyncio.sleep(65)
        assert (await ann.read()).notes == ["due"]


async def test_calls_for_one_moment_keep_their_order(shop, ann):
    log, moment = await shop.spawn(Log, "log"), datetime.now(UTC) + timedelta(hours=1)
    for n in range(20):
        await in_turn(ann, lambda self, n=n: self.schedule(log.note, after=moment)(f"{n:02}"))
        await asyncio.sleep(0.1)
    await asyncio.sleep(DAY)
    assert sum(a[0] < b[0] for a, b in pairwise(await log.read())) == 19


async def test_a_function_that_is_dropped_uncalled_warns_at_its_line(ann):
    def work(self):
        self.schedule(self.add, after=1)

    with pytest.warns(RuntimeWarning, match=r"self.schedule\(add\) was never called") as caught:
        await in_turn(ann, work)
    assert (caught[0].filename, caught[0].lineno) == (__file__, work.__code__.co_firstlineno + 1)


def test_a_call_that_only_ran_beside_such_a_one_is_spared():
    starts, dead = [], []

    async def scenario(federation):
        federation.subscribe(lambda event: event.kind == "schedule.dead" and dead.append(event))
        shop = await federation.domain("shop")
        ann, log = await shop.spawn(Account, "ann"), await shop.spawn(Log, "log")
        bob = await shop.spawn(worker(starts), "bob")
        await in_turn(ann, lambda self: self.schedule(bob.work)("hangs"))
        await in_turn(ann, lambda self: self.schedule(log.note, after=1)("", seconds=300))
        await asyncio.sleep(3000)

    simulate(
        scenario,
        faults=Faults(crashes=[Crash("shop", at=200 * n, restart_after=1) for n in range(1, 7)]),
    )
    assert [event.method for event in dead] == ["work"]
