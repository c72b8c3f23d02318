"""One process owns a domain, and its actors outlive it."""

import asyncio
import shutil
import time
from pathlib import Path

import pytest

from tests.actors.durable.bank import Account, Book
from unknot import (
    DeadlineExceeded,
    Federation,
    StoreError,
    UnknotError,
    call_options,
    current_call,
    once,
    stop,
)
from unknot.storage.simulated import SimulatedStore
from unknot.testing import Crash, Faults, simulate

VERSION_1 = Path(__file__).with_name("store-version-1.db")


async def until(condition):
    while not await condition():  # noqa: ASYNC110 - a real store has no event to wait for
        await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    "key", ["o'brien\"; DROP TABLE states; --", "a/b// c", "顧客 عميل 🙂", "%_"]
)
async def test_state_keys_and_calls_outlive_the_process(tmp_path, key):
    class Keyed(Account):
        async def name(self) -> str:
            return self.key

    address = f"shop/account/{key}"
    for life in range(2):
        async with Federation(store=tmp_path / "shop.db") as federation:
            shop = await federation.domain("shop")
            await shop.host(Keyed, "account")
            account = shop.ref(Keyed, address)
            assert (await once(account.add, key=key)(5, key), await account.name()) == (5, key)
            if life == 0:
                await account.pay("shop/bob", 2)
            else:
                bob = await shop.spawn(Account, "bob")
                await until(lambda: bob.add(0))  # noqa: B023
                assert (await account.read(), await bob.read()) == (Book(3, [key]), Book(2))


async def test_a_turn_that_blocks_the_loop_past_its_deadline_is_rolled_back(tmp_path):
    def block():
        while current_call().remaining > 0:
            time.sleep(0.001)

    async def work(self):
        self.state.balance = 1
        block()

    async with Federation(store=tmp_path / "shop.db") as federation:
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        with call_options(timeout=0.05), pytest.raises(DeadlineExceeded):
            await ann.do(work)
        assert await ann.read() == Book(0)


@pytest.mark.one_loop
async def test_a_store_of_version_1_opens_whole(tmp_path):
    """It holds a state, a key of `once`, a pending call, a repeating one and a dead letter."""
    path = shutil.copy(VERSION_1, tmp_path)
    async with Federation(store=path) as federation:
        shop = await federation.domain("shop")
        await shop.host(Account, "account")
        ann, bob = (shop.ref(Account, f"shop/account/{key}") for key in ("ann", "bob"))
        assert await once(ann.add, key="first")(100, "opening") == 100
        assert await ann.read() == Book(88, ["opening"])

        async def has_both():
            return len((await bob.read()).notes) == 2

        await until(has_both)
        assert await bob.read() == Book(8, ["pending", "repeating"])


@pytest.mark.one_loop
async def test_a_store_that_cannot_be_opened_fails_the_entry(tmp_path):
    with pytest.raises(StoreError, match="does not exist"):
        async with Federation(store=tmp_path / "absent" / "shop.db"):
            pass


@pytest.mark.virtual
async def test_a_second_owner_is_refused_and_the_first_carries_on():
    store = SimulatedStore()
    async with Federation(store=store) as first, Federation(store=store) as second:
        ann = await (await first.domain("shop")).spawn(Account, "ann")
        with pytest.raises(StoreError, match="domain shop is owned by process"):
            await second.domain("shop")
        await second.domain("bank")
        assert await ann.add(1) == 1


class Stalling(SimulatedStore):
    """The first owner's renewals wait, as if its process were frozen."""

    def __init__(self):
        super().__init__()
        self.thawed = asyncio.Event()

    async def renew(self, lease, seconds):
        if lease.epoch == 1:
            await self.thawed.wait()
        await super().renew(lease, seconds)


@pytest.mark.virtual
async def test_an_owner_that_has_lost_its_domain_neither_commits_nor_answers():
    store, calls = Stalling(), []

    async def old_owner():
        async with Federation(store=store) as federation:
            shop = await federation.domain("shop")
            ann, bob, cat = [await shop.spawn(Account, name) for name in ("ann", "bob", "cat")]
            begun_in_time = [ann.add_slowly(1, 6), bob.add_slowly(0, 6)]
            calls.extend(map(asyncio.create_task, begun_in_time))
            await asyncio.sleep(4)
            calls.append(asyncio.create_task(cat.read()))
            await asyncio.sleep(99)

    old = asyncio.create_task(old_owner())
    await asyncio.sleep(0.1)
    async with Federation(store=store) as federation:
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        assert asyncio.get_running_loop().time() < 5
        await asyncio.sleep(4)
        store.thawed.set()
        with pytest.raises((ValueError, StoreError), match="taken"):
            await old
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        assert [isinstance(each, UnknotError) for each in outcomes] == [True] * 3
        assert await ann.add(10) == 10


@pytest.mark.virtual
async def test_an_outage_of_the_store_is_reported_once():
    store, events = SimulatedStore(), []
    async with Federation(store=store) as federation:
        federation.subscribe(events.append)
        await federation.domain("shop")
        store.away = "the disk is full"
        await asyncio.sleep(10.5)
        store.away = None
        await asyncio.sleep(5)
    away, back = events
    assert (away.reason, back.seconds) == ("the disk is full", 10)


@pytest.mark.virtual
async def test_a_key_whose_state_does_not_fit_fails_alone(shop):
    class Later(Account):
        state_version = 2

    await shop.host(Later, "account")
    ann, bob = (shop.ref(Account, f"shop/account/{key}") for key in ("ann", "bob"))
    await ann.add(1)
    await stop(ann)
    shop.__unknot__.hosting.clear()  # as a deploy of the earlier code would
    await shop.host(Account, "account")
    for _ in range(2):
        with pytest.raises(StoreError, match=r"ann was not started.*state_version 2") as caught:
            await ann.add(1)
        assert caught.value.started is False
    assert await bob.add(1) == 1


@pytest.mark.parametrize("seed", range(5))
def test_a_simulation_has_a_store_with_faults_that_outlives_a_crash(seed):
    async def scenario(federation):
        shop, bank = await federation.domain("shop"), await federation.domain("bank")
        await bank.host(Account, "account")
        ann, failures = shop.ref(Account, "bank/account/ann"), set()
        for n in range(30):
            while True:
                await asyncio.sleep(0.1)
                try:
                    await once(ann.add, key=str(n))(1)
                    break
                except RuntimeError as error:
                    failures.add((type(error), error.started))
        assert (StoreError, True) in failures
        return await ann.read()

    faults = Faults(
        store_delay=(0.01, 0.02),
        store_failure=0.3,
        store_lost_ack=0.3,
        crashes=[Crash("bank", at=2, restart_after=1)],
    )
    assert simulate(scenario, seed=seed, faults=faults) == Book(30)


@pytest.mark.parametrize(
    "setting", [{"store_delay": 1}, {"store_failure": 2}, {"store_lost_ack": -1}]
)
def test_a_bad_store_fault_is_refused(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        Faults(**setting)
