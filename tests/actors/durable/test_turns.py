"""A turn is a transaction."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import pytest

from tests.actors.durable.bank import Account, Book
from unknot import (
    Actor,
    DeadlineExceeded,
    DeadlockError,
    DurableActor,
    Federation,
    InvalidCall,
    Restart,
    StoreError,
    call_options,
    stop,
)
from unknot.storage.store import OutcomeUnknown, StoreUnavailable
from unknot.values import to_json

pytestmark = pytest.mark.virtual

T = TypeVar("T")


async def stored(store, address="shop/ann"):
    state = await store.state(address)
    return state and to_json(state.data)["balance"]


@pytest.fixture
async def ann(shop):
    return await shop.spawn(Account, "ann", reentrant=True)


async def test_the_state_is_stored_before_the_reply_and_the_slot_is_held(store, ann):
    store.seconds = 1
    adding, reading = asyncio.create_task(ann.add(5)), asyncio.create_task(ann.read())
    await asyncio.sleep(0.9)
    assert (adding.done(), reading.done(), await stored(store)) == (False, False, None)
    assert (await adding, await stored(store), await reading) == (5, 5, Book(5))


async def test_a_turn_that_changes_nothing_writes_nothing(store, ann):
    await ann.read()
    await ann.add(0)
    assert store.commits == []
    await ann.add(1)
    await ann.add(0)
    assert len(store.commits) == 1


@pytest.mark.parametrize("how", ["raises", "is cancelled", "runs out of time", "swallows a cancel"])
async def test_a_failed_turn_is_rolled_back(store, ann, how):
    async def work(self):
        self.state.balance += 100
        self.schedule(self.add)(1000)
        if how == "raises":
            raise KeyError
        try:
            await asyncio.sleep(9)
        except asyncio.CancelledError:
            if how != "swallows a cancel":
                raise

    await ann.add(1)
    limit = call_options(timeout=1 if how == "runs out of time" else 99)
    with limit, pytest.raises((KeyError, TimeoutError)):
        await asyncio.wait_for(ann.do(work), 2)
    await asyncio.sleep(20)
    assert (await ann.read(), await stored(store)) == (Book(1), 1)


class Trader(Account):
    async def trade(self, address: str) -> None:
        self.state.balance += 100
        await asyncio.sleep(0.1)
        await self.ref(Trader, address).add(1)


async def test_a_turn_that_gives_way_in_a_deadlock_is_rolled_back(shop, callee_domain):
    ann, bob = await shop.spawn(Trader, "ann"), await callee_domain.spawn(Trader, "bob")
    outcomes = await asyncio.gather(
        ann.trade(bob.address), bob.trade(ann.address), return_exceptions=True
    )
    expected = [1 if isinstance(each, DeadlockError) else 100 for each in outcomes]
    assert sorted(expected) == [1, 100]
    assert [(await each.read()).balance for each in (ann, bob)] == expected


async def test_an_early_commit_is_kept_whatever_follows(store, ann):
    async def work(self):
        notes = self.state.notes
        notes.append("kept")
        self.schedule(self.add)(10)
        await self.commit()
        notes.append("also kept")
        await asyncio.gather(self.commit(), self.commit())
        notes.append("lost")
        raise KeyError

    with pytest.raises(KeyError):
        await ann.do(work)
    await asyncio.sleep(1)
    assert await ann.read() == Book(10, ["kept", "also kept"])


async def test_commit_is_not_a_handler(ann):
    with pytest.raises(InvalidCall, match="not a handler"):
        await ann.commit()


async def test_a_commit_is_seen_to_its_end_when_the_caller_has_gone(store, ann):
    store.seconds = 1
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ann.add(1), 0.5)
    assert (await ann.read()).balance == 1
    with call_options(timeout=0.5), pytest.raises(DeadlineExceeded, match="committed") as caught:
        await ann.add(1)
    assert caught.value.started is True
    assert ((await ann.read()).balance, await stored(store)) == (2, 2)


async def test_memory_follows_an_early_commit_that_was_cancelled(store, ann):
    async def work(self):
        self.state.balance = 7
        self.schedule(self.add)(1)
        await self.commit()

    store.seconds = 1
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ann.do(work), 0.5)
    assert (await ann.read()).balance == 7
    await asyncio.sleep(5)
    assert await stored(store) == 8


async def test_a_commit_that_is_awaited_after_its_turn_overwrites_nothing(ann):
    async def leak(self):
        self.state.balance = 1
        return self.commit()

    late = await ann.do(leak)
    await ann.add(10)
    with pytest.raises(RuntimeError, match="only inside a turn"):
        await late
    assert await ann.read() == Book(11)


async def test_forget_deletes_the_state_and_the_schedule(store, shop, ann):
    bob = await shop.spawn(Account, "bob")

    async def close(self):
        self.schedule(self.add)(1)
        balance = self.state.balance
        self.forget()
        self.schedule(bob.add)(balance + self.state.balance)

    await ann.add(50)
    await ann.pay("shop/bob", 8, after=60)
    await ann.do(close)
    await asyncio.sleep(100)
    assert (await stored(store), await ann.read(), await bob.read()) == (None, Book(), Book(42))
    assert await ann.add(1) == await stored(store) == 1


class Counting(Account):
    async def count(self, to: int, fail: bool = False) -> AsyncIterator[int]:
        for _ in range(to):
            self.state.balance += 1
            yield self.state.balance
            await asyncio.sleep(1)
        if fail:
            raise KeyError


async def test_a_stream_commits_at_its_end(store, shop, callee_domain):
    address = (await callee_domain.spawn(Counting, "ann")).address
    ann = shop.ref(Counting, address)
    assert [(n, await stored(store, address)) async for n in ann.count(2)] == [(1, None), (2, None)]
    assert await stored(store, address) == 2
    with pytest.raises(KeyError):
        _ = [n async for n in ann.count(2, fail=True)]
    stream = ann.count(5)
    await anext(stream)
    await stream.aclose()
    assert (await ann.read()).balance == 2
    store.fail_before.append(StoreUnavailable("down"))
    with pytest.raises(StoreError, match="down"):
        _ = [n async for n in ann.count(1)]


class Relay(Actor):
    async def run(self, call):
        return await call()


@pytest.mark.parametrize("lender_fails", [False, True])
async def test_a_call_back_is_part_of_the_waiting_turn(store, shop, ann, lender_fails):
    relay = await shop.spawn(Relay, "relay")

    async def work(self):
        self.state.balance += 1
        assert await relay.run(lambda: ann.add(10)) == 11
        with pytest.raises(KeyError):
            await relay.run(lambda: ann.add_and_fail(100))
        assert (self.state.balance, store.commits) == (111, [])
        if lender_fails:
            raise OSError

    await asyncio.gather(ann.do(work), return_exceptions=lender_fails)
    assert (await ann.read()).balance == (await stored(store) or 0) == (0 if lender_fails else 111)


@pytest.mark.parametrize("lender_fails", [False, True])
async def test_a_call_back_that_outlives_its_lender_is_never_half_kept(shop, ann, lender_fails):
    relay, calls = await shop.spawn(Relay, "relay"), []

    async def guest(self):
        self.state.notes.append("first half")
        await asyncio.sleep(2)
        self.state.notes.append("second half")

    async def lender(self):
        calls.append(asyncio.shield(relay.run(lambda: ann.do(guest))))
        await asyncio.sleep(1)
        if lender_fails:
            raise OSError

    await asyncio.gather(ann.do(lender), return_exceptions=True)
    (outcome,) = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(outcome, StoreError) == lender_fails
    assert (await ann.read()).notes == ([] if lender_fails else ["first half", "second half"])


class Hooked(Account):
    async def on_start(self):
        self.state.notes.append("start")
        self.every(10, self._tick)

    async def _tick(self):
        self.state.balance += 1
        if self.state.balance > 2:
            raise KeyError

    async def on_stop(self):
        self.state.notes.append("stop")


async def test_hooks_and_ticks_are_transactions(shop):
    ann = await shop.spawn(Hooked, "ann")
    await asyncio.sleep(55)
    await stop(ann)
    assert await (await shop.spawn(Account, "ann")).read() == Book(2, ["start", "stop"])


async def test_a_restart_keeps_the_last_commit(shop):
    ann = await shop.spawn(Hooked, "ann", restart=Restart())
    await ann.add(1)
    with pytest.raises(KeyError):
        await ann.add_and_fail(5)
    assert await ann.read() == Book(1, ["start", "stop", "start"])


async def test_no_caller_shares_an_object_with_a_later_turn(ann):
    mine = ["given"]

    async def keep(self):
        self.state.notes = mine

    await ann.do(keep)
    mine.append("changed by the caller")
    (await ann.read()).notes.append("changed by a reader")
    await ann.add(1)
    assert await ann.read() == Book(1, ["given"])


async def test_the_state_is_out_of_reach_outside_a_turn(shop, ann):
    class Eager(Account):
        def __init__(self):
            self.state.balance = 1

    async def leak(self):
        async def later(seconds):
            await asyncio.sleep(seconds)
            return self.state

        assert await asyncio.create_task(later(0)) == await asyncio.to_thread(lambda: self.state)
        return self, asyncio.create_task(later(1)), self.schedule(self.add)

    with pytest.raises(RuntimeError, match="only inside a turn of shop/eager"):
        await shop.spawn(Eager, "eager")
    actor, orphan, add = await ann.do(leak)
    other_turn = asyncio.create_task(ann.add_slowly(1, 5))
    with pytest.raises(RuntimeError, match="only inside a turn"):
        await orphan
    for misuse in (lambda: actor.state, actor.forget, actor.commit, lambda: add(1)):
        with pytest.raises(RuntimeError, match="only inside a turn"):
            misuse()
    await other_turn


async def test_a_failed_commit_is_rolled_back_and_compensated(store, shop, callee_domain):
    class Buyer(Account):
        async def buy(self) -> None:
            self.state.balance -= 1
            self.compensate(shop.ref(Account, "shop/stock").add, 1)

    stock, ann = await shop.spawn(Account, "stock"), await callee_domain.spawn(Buyer, "ann")
    store.fail_before.append(StoreUnavailable("the disk is full"))
    with pytest.raises(StoreError, match="buy was rolled back: the disk is full") as caught:
        await shop.ref(Buyer, ann.address).buy()
    await asyncio.sleep(1)
    assert (caught.value.started, await ann.read(), await stock.read()) == (True, Book(), Book(1))


async def test_a_turn_cannot_carry_on_after_a_failed_commit(store, ann):
    async def work(self):
        self.state.balance = 1
        with pytest.raises(StoreError):
            await self.commit()

    store.fail_before.append(StoreUnavailable("down"))
    with pytest.raises(StoreError, match="rolled back: down"):
        await ann.do(work)
    assert await ann.read() == Book()


class Caching(Account):
    cached = 0

    async def add_and_cache(self, amount: int) -> None:
        self.cached = await self.add(amount)

    async def both(self) -> tuple[int, int]:
        return self.state.balance, self.cached


@pytest.mark.parametrize("kept", [False, True])
async def test_after_a_lost_acknowledgement_the_store_is_asked(store, shop, callee_domain, kept):
    ann = shop.ref(Caching, (await callee_domain.spawn(Caching, "ann")).address)
    (store.fail_after if kept else store.fail_before).append(OutcomeUnknown("no answer"))
    first, queued = await asyncio.gather(ann.add_and_cache(5), ann.both(), return_exceptions=True)
    assert first is None if kept else (type(first), first.started) == (StoreError, True)
    assert queued == (5 * kept, 5)
    assert await ann.add(1) == 5 * kept + 1


@pytest.mark.parametrize("kept", [False, True])
async def test_after_an_unknown_outcome_the_actor_is_loaded_afresh(
    store, shop, callee_domain, kept
):
    ann = shop.ref(Caching, (await callee_domain.spawn(Caching, "ann")).address)
    (store.fail_after if kept else store.fail_before).append(OutcomeUnknown("no answer"))
    store.failed_reads = 0
    with pytest.raises(StoreError, match="unknown whether") as caught:
        await ann.add_and_cache(5)
    store.failed_reads = None
    assert caught.value.started is None
    await asyncio.sleep(2)
    assert await ann.both() == (5 * kept, 0)
    assert await ann.add(1) == 5 * kept + 1


async def test_an_actor_that_cannot_be_loaded_again_is_closed_and_waits_for_the_store(store, shop):
    closed = []

    class Closing(Account):
        async def on_stop(self):
            closed.append(self)

    ann = await shop.spawn(Closing, "ann")
    store.fail_after.append(OutcomeUnknown("no answer"))
    store.failed_reads = 0
    with pytest.raises(StoreError, match="unknown"):
        await ann.add(5)
    await asyncio.sleep(10)
    with pytest.raises(StoreError, match="down") as caught:
        await ann.read()
    assert (caught.value.started, len(closed)) == (False, 1)
    assert store.failed_reads < 20
    store.failed_reads = None
    await asyncio.sleep(3)
    assert await ann.read() == Book(5)


@dataclass
class Named:
    id: uuid.UUID = field(default_factory=uuid.uuid4)


async def test_a_default_that_differs_each_time_is_kept(shop):
    class Badge(DurableActor[Named]):
        async def read(self) -> uuid.UUID:
            return self.state.id

    first = await (await shop.spawn(Badge, "a")).read()
    await stop(shop.ref(Badge, "shop/a"))
    assert await (await shop.spawn(Badge, "a")).read() == first


@dataclass(frozen=True)
class Box(Generic[T]):
    items: tuple[T, ...] = ()


class Holder(DurableActor[Box[T]], Generic[T]):
    async def put(self, item):
        self.state = Box((*self.state.items, item))
        return self.state.items, self.key


async def test_the_state_may_be_frozen_generic_or_named_by_a_string(shop):
    class Numbers(Holder[int]): ...

    class Late(DurableActor["Book"]):
        async def read(self):
            return self.state

    numbers = await shop.spawn(Numbers, "numbers")
    await numbers.put(1)
    assert await numbers.put(2) == ((1, 2), "numbers")
    with pytest.raises(StoreError, match=r"items\[2\]"):
        await numbers.put("three")
    assert await (await shop.spawn(Late, "late")).read() == Book()


async def test_what_cannot_be_durable_is_refused_with_the_fix(shop):
    @dataclass
    class Needy:
        name: str

    class Bare(DurableActor): ...

    class NoDefault(DurableActor[Needy]): ...

    with pytest.raises(TypeError, match=r"Bare\(DurableActor\[State\]\)"):
        await shop.spawn(Bare, "a")
    with pytest.raises(TypeError, match="a default for every field"):
        await shop.spawn(NoDefault, "a")
    with pytest.raises(ValueError, match="one turn at a time"):
        await shop.spawn(Account, "a", concurrency=2)
    async with Federation() as storeless:
        with pytest.raises(ValueError, match=r"no store: write Federation\(store="):
            await (await storeless.domain("shop")).spawn(Account, "a")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), r"object.*notes\[0\]"),
        (5, r"Expected `str`.*notes\[0\]"),
        ("x" * 2**24, "the limit is 16 MiB"),
    ],
    ids=["no encoding", "wrong type", "too large"],
)
async def test_state_that_cannot_be_stored_is_rolled_back(ann, value, cause):
    async def work(self):
        self.state.notes.append(value)

    await ann.add(1)
    with pytest.raises(StoreError, match=f"shop/ann.do was rolled back.*{cause}"):
        await ann.do(work)
    assert await ann.read() == Book(1)


@pytest.mark.parametrize("asked", ["at once", "later"])
@pytest.mark.parametrize("kept", [False, True])
async def test_compensations_run_only_if_the_commit_was_lost(store, shop, ann, kept, asked):
    bob = await shop.spawn(Account, "bob")

    async def order(self):
        self.compensate(bob.add, -await bob.add(1))
        self.state.balance += 1
        (store.fail_after if kept else store.fail_before).append(OutcomeUnknown("no answer"))
        store.failed_reads = 0 if asked == "later" else None

    await asyncio.gather(ann.do(order), return_exceptions=True)
    await asyncio.sleep(10)
    store.failed_reads = None
    await asyncio.sleep(10)
    assert await ann.read() == await bob.read() == Book(kept)


async def test_a_call_backs_compensations_run_if_its_lender_is_rolled_back(shop):
    ann, bob = await shop.spawn(Account, "ann", reentrant=True), await shop.spawn(Account, "bob")

    async def call_back(self):
        self.compensate(bob.add, -await bob.add(1))

    async def lender(self):
        await ann.do(call_back)
        raise KeyError

    with pytest.raises(KeyError):
        await ann.do(lender)
    await asyncio.sleep(1)
    assert await bob.read() == Book()


async def test_after_forget_the_state_is_blank_and_later_changes_are_kept(ann):
    async def reset(self):
        self.forget()
        assert self.state == Book()
        await self.add(5, "same")

    await ann.add(5, "same")
    await ann.do(reset)
    assert await ann.read() == Book(5, ["same"])


@pytest.mark.parametrize("is_new", [False, True])
async def test_a_default_that_a_turn_has_seen_is_stored(shop, is_new):
    today = ["Monday"]

    @dataclass
    class Dated(Book):
        since: str = field(default_factory=lambda: today[0])

    class Member(DurableActor[Dated]):
        async def since(self) -> str:
            return self.state.since

    if not is_new:
        await (old := await shop.spawn(Account, "ann")).add(1)
        await stop(old)
    for today[0] in ("Monday", "Tuesday"):
        ann = await shop.spawn(Member, "ann")
        assert await ann.since() == "Monday"
        await stop(ann)
