"""The lease and the group commit, in virtual time."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from unknot.core.errors import StoreError
from unknot.storage.lease import LEASE_SECONDS, NodeLease
from unknot.storage.rows import MAX_BATCH_BYTES, Change, Receipt, ScheduledCall, State
from unknot.storage.simulated import SimulatedStore
from unknot.storage.store import Conflict, LeaseLost, OutcomeUnknown
from unknot.storage.writer import Writer

pytestmark = pytest.mark.virtual


def write(key, revision=0):
    return Change(f"shop/{key}", revision, state=State(f"shop/{key}", revision + 1, 1, b"x"))


def now():
    return asyncio.get_running_loop().time()


@asynccontextmanager
async def owning(store, **settings):
    """Leaving the block is a crash: nothing is released."""
    owner = Writer(NodeLease(store, "shop", **settings))
    await owner.lease.acquire()
    running = asyncio.create_task(owner.run())
    try:
        yield owner
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_what_waited_during_a_commit_goes_in_the_next():
    async with owning(SimulatedStore(delay=(0.1, 0.1))) as owner:
        began = now()
        outcomes = []
        for key in range(50):
            outcomes.append(owner.commit(write(key)))
            await asyncio.sleep(0.001)
        assert await asyncio.gather(*outcomes) == [None] * 50
        assert now() - began == pytest.approx(0.2)


async def test_a_bad_row_fails_alone():
    store = SimulatedStore()
    async with owning(store) as owner:
        changes = [write(key, revision=5 * (key in (3, 17))) for key in range(20)]
        outcomes = await asyncio.gather(*map(owner.commit, changes))
    assert [key for key, error in enumerate(outcomes) if error] == [3, 17]
    assert isinstance(outcomes[3], Conflict)
    assert len([row async for page in store.scan(["states"]) for row in page]) == 18


async def test_a_commit_ends_even_if_nobody_waits():
    store = SimulatedStore(delay=(0.1, 0.1))
    async with owning(store) as owner:
        owner.commit(write("a")).cancel()
        await owner.flush("shop/a")
        assert await store.state("shop/a") is not None


async def test_a_crash_during_a_commit_leaves_its_outcome_unknown():
    async with owning(SimulatedStore(delay=(0.1, 0.1))) as owner:
        begun = owner.commit(write("a"))
        await asyncio.sleep(0.01)
        waiting = owner.commit(write("b"))
    assert isinstance(await begun, OutcomeUnknown)
    assert isinstance(await waiting, LeaseLost)


async def test_a_second_owner_is_refused_and_told_who_has_the_domain():
    store = SimulatedStore()
    async with owning(store) as first:
        with pytest.raises(StoreError, match=r"domain shop is owned by process \d+"):
            await NodeLease(store, "shop").acquire()
        assert now() < LEASE_SECONDS
        assert await first.commit(write("a")) is None


async def test_a_successor_waits_for_a_dead_owner_but_not_for_one_that_left():
    store = SimulatedStore()
    async with owning(store):
        await asyncio.sleep(10)
    async with owning(store) as second:
        assert 10 < now() < 10.2 + LEASE_SECONDS
        await second.lease.release()
        released = now()
    async with owning(store) as third:
        assert (now(), third.lease.row.epoch) == (released, 3)


async def test_a_standby_waits_for_as_long_as_the_owner_lives():
    store = SimulatedStore()
    async with owning(store) as first:
        waiting = asyncio.create_task(
            NodeLease(store, "shop").stand_by(lambda: asyncio.sleep(0.1), lambda row: True)
        )
        await asyncio.sleep(100)
        assert not waiting.done()
        await first.lease.release()
        await asyncio.wait_for(waiting, 0.2)


@pytest.mark.parametrize("taken", [False, True])
async def test_an_owner_that_was_frozen_asks_before_it_trusts_its_memory(taken):
    store, losses = SimulatedStore(), []
    frozen = Writer(NodeLease(store, "shop", on_lost=losses.append))
    await frozen.lease.acquire()
    assert frozen.lease.is_certain()
    await asyncio.sleep(LEASE_SECONDS)
    assert not frozen.lease.is_certain()
    if not taken:
        await frozen.lease.confirm()
        assert frozen.lease.is_certain()
        return
    await NodeLease(store, "shop").acquire()
    with pytest.raises(LeaseLost):
        await frozen.lease.confirm()
    assert isinstance(await frozen.commit(write("a")), LeaseLost)
    assert len(losses) == 1


LARGE = bytes(16 << 20)
LARGE_CALL = ScheduledCall("1", "shop/a", None, "shop/b", "run", LARGE, 0, None, 0)


@pytest.mark.parametrize(
    "part",
    [
        {"state": State("shop/a", 1, 1, LARGE)},
        {"receipts": (Receipt("shop/a", "key", "", LARGE, 0),)},
        {"schedule": (LARGE_CALL,)},
        {"update": LARGE_CALL},
    ],
)
async def test_a_group_is_bounded_by_bytes(part, monkeypatch):
    store, groups = SimulatedStore(), []

    async def commit(lease, changes):
        groups.append(len(changes))

    monkeypatch.setattr(store, "commit", commit)
    async with owning(store) as owner:
        outcomes = [owner.commit(Change(f"shop/{key}", **part)) for key in range(72)]
        assert await asyncio.gather(*outcomes, owner.commit(write("small"))) == [None] * 73
    assert max(groups) == MAX_BATCH_BYTES // len(LARGE)


async def test_a_change_too_large_for_one_commit_is_refused_alone():
    async with owning(SimulatedStore()) as owner:
        huge = owner.commit(Change("shop/a", schedule=(LARGE_CALL,) * 10_000))
        assert await owner.commit(write("small")) is None
        assert "the limit is 256 MiB: `await self.commit()`" in str(await huge)
