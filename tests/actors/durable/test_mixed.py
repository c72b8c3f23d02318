"""Durable actors where they meet reentrancy, eviction, `max_active` and compensations."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

import pytest

from unknot import (
    SLA,
    Actor,
    Admission,
    CallDenied,
    DurableActor,
    Evictable,
    Evicted,
    Federation,
    Restart,
    StoreError,
    delegate,
    stop,
    tell,
)
from unknot.storage.store import OutcomeUnknown
from unknot.testing import simulate


@dataclass
class Count:
    n: int = 0


class Counter(DurableActor[Count]):
    async def add(self, seconds: float = 0.0, fails: bool = False) -> int:
        await asyncio.sleep(seconds)
        self.state.n += 1
        if fails:
            raise ValueError("declined")
        return self.state.n

    async def read(self) -> int:
        return self.state.n


@pytest.mark.parametrize("where", ["bank", "shop"])
@pytest.mark.parametrize("first_fails", [True, False])
def test_two_calls_of_one_request_are_two_transactions(where, first_fails):
    class Fraud(Actor):
        async def check(self) -> AsyncIterator[int]:
            await asyncio.sleep(1)
            yield 0

    class Account(Counter):
        async def checked(self, fails: bool) -> None:
            async for _ in self.ref(Fraud, "bank/fraud").check():
                if fails:
                    raise ValueError("declined")

    class Desk(Actor):
        async def serve(self) -> None:
            account = self.ref(Account, "bank/account")
            first = asyncio.create_task(account.checked(first_fails))
            await asyncio.sleep(0.1)
            await asyncio.gather(first, account.add(0.0, not first_fails), return_exceptions=True)

    async def scenario(federation):
        domains = {name: await federation.domain(name) for name in ("bank", "shop")}
        await domains["bank"].spawn(Fraud, "fraud")
        account = await domains["bank"].spawn(Account, "account", reentrant=True)
        await (await domains[where].spawn(Desk, "desk")).serve()
        return await account.read()

    assert simulate(scenario) == int(first_fails)


def lost(events):
    return [event for event in events if event.kind == "call.lost" and event.method != "on_stop"]


# A call that is committing.


@pytest.mark.virtual
@pytest.mark.parametrize(("moment", "is_evicted"), [(0.5, True), (1.05, False)])
async def test_a_task_is_evicted_only_until_it_commits(store, shop, moment, is_evicted):
    worker = await shop.spawn(Counter, "worker", admission=Admission(evictable=["add"]))
    for _ in range(30):
        await delegate(worker.add, SLA(deadline=60))(2.0)
        await delegate(worker.read, SLA(deadline=60))()
    store.seconds = 0.1
    spare = delegate(worker.add, SLA(deadline=1.5), accept=lambda c: isinstance(c, Evictable))
    task = asyncio.ensure_future(spare(1.0))
    await asyncio.sleep(moment)
    count = await delegate(worker.read, SLA(deadline=60))()
    [outcome] = await asyncio.gather(task, return_exceptions=True)
    assert (isinstance(outcome, Evicted), count) == (is_evicted, 30 if is_evicted else 31)


@pytest.mark.virtual
async def test_a_drain_does_not_say_that_a_commit_was_undone(
    store, federation, shop, callee_domain, events
):
    await callee_domain.spawn(Counter, "asked")
    asked = shop.ref(Counter, f"{callee_domain.name}/asked")
    told = await shop.spawn(Counter, "told")
    store.seconds = 1
    await tell(told.add)
    adding = asyncio.ensure_future(asked.add())
    await asyncio.sleep(0.5)
    await federation.drain()
    with pytest.raises(StoreError, match="unknown whether") as caught:
        await adding
    assert caught.value.started is None
    assert (await asked.read(), await told.read(), lost(events)) == (1, 1, [])


@pytest.mark.virtual
async def test_a_shutdown_does_not_say_that_a_commit_was_undone(store):
    async with Federation(store=store, shutdown=0.1) as federation:
        counter = await (await federation.domain("shop")).spawn(Counter, "counter")
        store.seconds = 0.5
        adding = asyncio.ensure_future(counter.add())
        await asyncio.sleep(0.1)
    with pytest.raises(StoreError) as caught:
        await adding
    assert (caught.value.started, len(store.commits)) == (None, 1)


# Tells that were taken.


class Room(Counter):
    async def on_stop(self) -> None:
        await asyncio.sleep(0.2)


@pytest.mark.virtual
@pytest.mark.parametrize("has_room", [True, False])
async def test_a_tell_to_an_actor_that_makes_room_is_refused_or_run(
    shop, callee_domain, events, has_room
):
    await callee_domain.host(Room, "room", max_active=2)
    a, b, c, d = (shop.ref(Room, f"{callee_domain.name}/room/{key}") for key in "abcd")
    await a.read()
    busy = [asyncio.ensure_future(b.add(0.0 if has_room else 1.0))]
    await asyncio.sleep(0.05)
    busy.append(asyncio.ensure_future(c.add(1.0)))
    await asyncio.sleep(0.05)
    if has_room:
        await tell(a.add)
    else:
        with pytest.raises(CallDenied):
            await tell(a.add)
    with pytest.raises(CallDenied):  # the place that the tell was given is not given again
        await d.read()
    await asyncio.gather(*busy)
    assert (await a.read(), lost(events)) == (int(has_room), [])


@pytest.mark.virtual
@pytest.mark.parametrize("when", ["activation", "renewal"])
@pytest.mark.parametrize(("outage", "runs"), [(10, 3), (400, 0)])
async def test_tells_wait_for_the_store_and_calls_do_not(store, shop, events, when, outage, runs):
    await shop.host(Room, "room")
    room = shop.ref(Room, "shop/room/a")
    if when == "renewal":
        await room.read()
        store.fail_before.append(OutcomeUnknown("no answer"))
        doubtful = asyncio.gather(room.add(0.1), return_exceptions=True)
        await asyncio.sleep(0)
    store.failed_reads = 0
    for _ in range(3):
        await tell(room.add)
    await asyncio.sleep(5)
    with pytest.raises(StoreError):
        await asyncio.wait_for(room.read(), 1.5)
    await asyncio.sleep(outage)
    store.failed_reads = None
    await asyncio.sleep(31)
    assert (len(store.commits), len(lost(events))) == (runs, 3 - runs)
    if when == "renewal":
        await doubtful


@pytest.mark.virtual
async def test_a_tell_waits_while_the_lease_cannot_be_renewed(
    store, federation, events, monkeypatch
):
    async def down(*args):
        raise OutcomeUnknown("down")

    store.is_shared = True
    counter = await (await federation.domain("shop")).spawn(Counter, "counter")
    with monkeypatch.context() as patch:
        patch.setattr(store, "renew", down)
        await asyncio.sleep(5)
        await tell(counter.add)
        await tell(counter.add)
        with pytest.raises(StoreError) as caught:
            await asyncio.wait_for(counter.read(), 3)
        assert caught.value.started is False
    await asyncio.sleep(3)
    assert (await counter.read(), lost(events)) == (2, [])


@pytest.mark.virtual
async def test_tells_outlast_a_hosted_actors_restart_limit(shop, events):
    await shop.host(Room, "room", restart=Restart(limit=1, within=60))
    room = shop.ref(Room, "shop/room/a")
    for fails in (True, True, True, False, False):
        await tell(room.add, 0.0, fails)
    await asyncio.sleep(10)
    assert await room.read() == 2
    assert [event.error_type for event in lost(events)] == ["ValueError"] * 3


@pytest.mark.virtual
@pytest.mark.parametrize("is_back", [True, False])
async def test_a_shutdown_gives_kept_tells_a_last_try(store, is_back):
    events, loop = [], asyncio.get_running_loop()
    async with Federation(store=store) as federation:
        federation.subscribe(events.append)
        shop = await federation.domain("shop")
        await shop.host(Room, "room")
        store.failed_reads = 0
        await tell(shop.ref(Room, "shop/room/a").add)
        await asyncio.sleep(70)
        store.failed_reads, began = None if is_back else 0, loop.time()
    assert (len(store.commits), len(lost(events))) == ((1, 0) if is_back else (0, 1))
    assert loop.time() - began < 1


# Compensations.


class Undoer(Actor):
    def __init__(self, log):
        self.log = log

    async def undo(self, what: str) -> None:
        self.log.append(what)
        if what == "raises":
            await self.ref(Undoer, "shop/nobody").undo("")


class Order(Actor):
    async def place(self, *undos: tuple[str, str]) -> None:
        for address, what in undos:
            self.compensate(self.ref(Undoer, address).undo, what)
        raise ValueError("declined")


async def fail_order(shop, *undos):
    with pytest.raises(ValueError, match="declined"):
        await (await shop.spawn(Order, "order")).place(*undos)


@pytest.mark.virtual
@pytest.mark.parametrize("cause", ["no domain", "stopped", "max_active", "store", "for good"])
async def test_a_compensation_that_cannot_start_is_tried_again_in_order(
    store, federation, shop, events, cause
):
    class Stored(Counter):
        async def undo(self, what: str) -> None:
            log.append(what)

    log = []
    await shop.spawn(lambda: Undoer(log), "near")
    await shop.host(Stored, "stock", max_active=1)
    address = {"no domain": "far/stock", "max_active": "shop/stock/a", "store": "shop/stock/a"}
    if cause == "stopped":
        await stop(await shop.spawn(lambda: Undoer(log), "gone"))
    elif cause == "max_active":
        await tell(shop.ref(Stored, "shop/stock/b").add, 20.0)
    elif cause == "store":
        store.failed_reads = 0
    await fail_order(shop, ("shop/near", "first"), (address.get(cause, "shop/gone"), "second"))
    await asyncio.sleep(10)
    assert log == []
    store.failed_reads = None
    if cause == "stopped":
        await shop.spawn(lambda: Undoer(log), "gone")
    await (await federation.domain("far")).spawn(lambda: Undoer(log), "stock")
    await asyncio.sleep(300)
    expected = (["first"], 1) if cause == "for good" else (["second", "first"], 0)
    assert (log, len(lost(events))) == expected


@pytest.mark.virtual
async def test_a_compensation_that_ran_is_not_repeated(shop, events):
    log = []
    await shop.spawn(lambda: Undoer(log), "near")
    await fail_order(shop, ("shop/near", "first"), ("shop/near", "raises"))
    await asyncio.sleep(10)
    assert (log, len(lost(events))) == (["raises", "first"], 1)


@pytest.mark.virtual
async def test_a_compensation_that_cannot_start_lets_a_shutdown_end():
    log, events, loop = [], [], asyncio.get_running_loop()
    async with Federation() as federation:
        federation.subscribe(events.append)
        shop = await federation.domain("shop")
        await shop.spawn(lambda: Undoer(log), "near")
        await fail_order(shop, ("shop/near", "first"), *[("shop/gone", "later")] * 20)
        await asyncio.sleep(60)
        began = loop.time()
    assert (log, len(lost(events))) == (["first"], 20)
    assert loop.time() - began < 2.1


@pytest.mark.virtual
async def test_tells_wait_for_a_spawned_actor_to_be_loaded_again(store, shop, events):
    counter = await shop.spawn(Counter, "counter")
    store.fail_before.append(OutcomeUnknown("no answer"))
    store.failed_reads = 0
    doubtful = asyncio.gather(counter.add(0.1), return_exceptions=True)
    await asyncio.sleep(0)
    await tell(counter.add)
    await asyncio.sleep(10)
    store.failed_reads = None
    await doubtful
    await asyncio.sleep(2)
    assert (await counter.read(), lost(events)) == (1, [])
