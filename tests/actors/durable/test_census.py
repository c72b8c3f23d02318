"""What snapshots and events say of scheduled calls."""

import asyncio
from collections import Counter

import pytest

from tests.actors.durable.bank import Account
from tests.actors.durable.test_schedule import Log, in_turn
from unknot import Federation, tell
from unknot.storage.simulated import SimulatedStore

pytestmark = pytest.mark.virtual


def tallies(federation):
    (info,) = federation.snapshot().stores
    return info.delivered, info.cancelled, info.failed


def fates(events):
    return [each.kind.removeprefix("schedule.") for each in events if "schedule" in each.kind]


async def test_delivered_cancelled_and_failing_calls_are_told_apart(federation, shop, events):
    ann, log = await shop.spawn(Account, "ann"), await shop.spawn(Log, "log")

    def work(self):
        self.schedule(log.note, after=1)("delivered")
        self.schedule(log.note, after=2)("fails once", fail=1)
        self.schedule(log.note, after=50, name="taken back")("never")
        self.schedule(log.note, after=50)("forgotten")

    await in_turn(ann, work)
    await asyncio.sleep(3)
    await in_turn(ann, lambda self: [self.unschedule(name) for name in ("taken back", "no such")])
    await asyncio.sleep(10)
    await in_turn(ann, lambda self: self.forget())
    assert fates(events) == ["delivered", "failed", "cancelled", "delivered", "cancelled"]
    assert tallies(federation) == (2, 2, 1)


async def test_a_call_that_is_taken_back_in_the_mailbox_was_not_delivered(federation, shop):
    ann = await shop.spawn(Account, "ann")

    async def take_back(self):
        await asyncio.sleep(2)
        self.unschedule("reminder")

    await in_turn(ann, lambda self: self.schedule(ann.read, after=1, name="reminder")())
    await tell(ann.do, take_back)
    await asyncio.sleep(5)
    assert tallies(federation) == (0, 1, 0)


async def test_a_flood_is_counted_whole_but_makes_few_events(federation, shop, events):
    ann, log = await shop.spawn(Account, "ann"), await shop.spawn(Log, "log")
    await in_turn(ann, lambda self: [self.schedule(log.note)(str(n)) for n in range(200)])
    await in_turn(ann, lambda self: self.schedule(log.note, after=11)("late"))
    await asyncio.sleep(12)
    assert Counter(fates(events)) == {"delivered": 11}
    assert (events[-1].omitted, tallies(federation)) == (190, (201, 0, 0))


class SlowToCount(SimulatedStore):
    async def backlog(self, domain):
        counts = await super().backlog(domain)
        await asyncio.sleep(0.05)
        return counts


@pytest.mark.parametrize("after", [0, 0.02, 0.3, 0.99])
async def test_a_count_is_never_a_false_zero_after_a_commit_or_a_restart(after):
    store = SlowToCount(shared=True)

    async def watch(federation):
        seen = []
        for _ in range(30):
            snapshot = federation.snapshot()
            seen += [snapshot.kinds[0].pending, snapshot.stores[0].pending]
            await asyncio.sleep(0.01)
        return set(seen), seen[-1]

    async with Federation(store=store) as federation:
        shop = await federation.domain("shop")
        await shop.host(Account, "account")
        await asyncio.sleep(after)
        ann = shop.ref(Account, "shop/account/ann")
        await in_turn(ann, lambda self: [self.schedule(ann.read, after=99)() for _ in range(3)])
        assert await watch(federation) == ({None, 3}, 3)
    async with Federation(store=store) as federation:
        await (await federation.domain("shop")).host(Account, "account")
        assert await watch(federation) == ({None, 3}, 3)
