"""A call made with `once` runs at most once for its key."""

import asyncio
import inspect
from dataclasses import field, make_dataclass
from decimal import Decimal
from enum import Enum
from typing import Any

import pydantic
import pytest

from tests.actors.durable.bank import Account, Book
from tests.actors.durable.test_turns import Relay
from unknot import SLA, Actor, Admission, AlreadyRan, InvalidCall, StoreError, delegate, once, stop
from unknot.storage.store import OutcomeUnknown

pytestmark = pytest.mark.virtual


class Till(Account):
    async def ring_up(self, prices: dict[str, int], tags: frozenset[str] = frozenset()) -> Book:
        self.state.balance += sum(prices.values())
        prices.clear()
        return self.state

    async def forward(self, address: str) -> int:
        return await self.ref(Account, address).add(1)

    async def close(self) -> int:
        balance = self.state.balance
        self.forget()
        return balance


@pytest.fixture
async def till(shop, callee_domain):
    return shop.ref(Till, (await callee_domain.spawn(Till, "till")).address)


async def test_a_repeat_gets_the_first_reply_and_runs_nothing(callee_domain, till):
    ring_up = once(till.ring_up, key="order 1/'é'")
    replies = await asyncio.gather(ring_up({"a": 1, "b": 2}), ring_up({"a": 1, "b": 2}))
    await till.add(10)
    await asyncio.sleep(86_400)
    await stop(till)
    await callee_domain.spawn(Till, "till")
    replies.append(await ring_up(prices={"b": 2, "a": 1}, tags=frozenset()))
    assert replies == [Book(3)] * 3
    assert await till.read() == Book(13)
    assert inspect.signature(ring_up).parameters.keys() == {"prices", "tags"}


async def test_a_key_is_purged_in_the_end(store, till):
    await once(till.add, key="k")(1)
    await asyncio.sleep(2 * 86_400)
    await till.close()
    await asyncio.sleep(1)
    assert await store.rows("receipts") == []


async def test_a_key_is_for_one_method_and_its_arguments(till):
    await once(till.add, key="k")(1)
    for call in (once(till.add, key="k")(2), once(till.add_and_fail, key="k")(1)):
        with pytest.raises(InvalidCall, match="'k' has been used") as caught:
            await call
        assert caught.value.started is False
    assert await till.read() == Book(1)


async def test_keys_belong_to_the_callers_domain(federation, till):
    theirs = (await federation.domain("other")).ref(Till, till.address)
    assert [await once(each.add, key="k")(1) for each in (till, theirs, till, theirs)] == [1, 2] * 2


class Early(Account):
    async def run(self, commit: bool, fail: bool) -> int:
        self.state.balance += 1
        if commit:
            await self.commit()
        if fail:
            raise KeyError
        return self.state.balance


async def test_a_turn_leaves_its_key_with_its_first_commit(shop, callee_domain):
    ann = shop.ref(Early, (await callee_domain.spawn(Early, "ann")).address)
    for key, commit in (("nothing", False), ("part", True)):
        with pytest.raises(KeyError):
            await once(ann.run, key=key)(commit, True)
    with pytest.raises(AlreadyRan, match="ran in part") as caught:
        await once(ann.run, key="part")(True, True)
    assert caught.value.started is True
    assert [await once(ann.run, key="nothing")(True, False) for _ in range(2)] == [2, 2]


async def test_a_call_back_that_fails_keeps_its_key_since_its_work_is_kept(shop):
    ann, relay = await shop.spawn(Early, "ann", reentrant=True), await shop.spawn(Relay, "relay")
    run = once(ann.run, key="k")

    async def lender(self):
        with pytest.raises(KeyError):
            await relay.run(lambda: run(False, True))

    await ann.do(lender)
    with pytest.raises(AlreadyRan):
        await run(False, True)
    assert await ann.read() == Book(1)


@pytest.mark.parametrize("kept", [False, True])
async def test_a_call_with_an_unknown_outcome_can_be_sent_again(store, till, kept):
    (store.fail_after if kept else store.fail_before).append(OutcomeUnknown("no answer"))
    store.failed_reads = 0
    with pytest.raises(StoreError):
        await once(till.add, key="k")(5)
    store.failed_reads = None
    await asyncio.sleep(2)
    assert await once(till.add, key="k")(5) == (await till.read()).balance == 5


async def test_a_key_outlives_forget_and_its_reply_does_not(store, till):
    await once(till.add, key="old")(3, "a secret")
    assert await once(till.close, key="k")() == await once(till.close, key="k")() == 3
    with pytest.raises(AlreadyRan, match="forgotten"):
        await once(till.add, key="old")(3, "a secret")
    assert await till.read() == Book()


def order(name="Order", **more):
    line = make_dataclass(
        "Line", [("sku", str), *((key, object, value) for key, value in more.items())]
    )
    cls = make_dataclass(name, [("lines", list[line])])
    return cls, cls([line("tea")])


def till_for(cls):
    class Shop(Account):
        async def pay(self, order: cls) -> int:
            return await self.add(1)

    return Shop


class Paid(Enum):
    ONE = 1


class Failed(Enum):
    ONE = 1


class Note(pydantic.BaseModel):
    text: str = ""


@pytest.mark.parametrize("upgraded", ["caller", "callee", "both"])
@pytest.mark.parametrize(
    "change",
    [
        {"note": field(default="")},
        {"tags": field(default_factory=list)},
        {"note": field(default_factory=Note)},
        {"name": "Purchase"},
    ],
)
async def test_an_allowed_change_does_not_make_another_call(federation, shop, upgraded, change):
    bank = await federation.domain("bank")
    (old, sent), (new, sent_anew) = order(), order(**change)
    await bank.spawn(till_for(old), "till")
    assert await once(shop.ref(till_for(old), "bank/till").pay, key="k")(sent) == 1
    await stop(shop.ref(Account, "bank/till"))
    await bank.spawn(till_for(old if upgraded == "caller" else new), "till")
    cls, again = (old, sent) if upgraded == "callee" else (new, sent_anew)
    assert await once(shop.ref(till_for(cls), "bank/till").pay, key="k")(again) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Paid.ONE, Failed.ONE),
        (Paid.ONE, 1),
        (1, True),
        (1, 1.0),
        ("1", Decimal(1)),
        ((1,), [1]),
        (b"a", "YQ=="),
        ({1: 2}, {"1": 2}),
        (order()[1], order("Refund")[1]),
        (Note(text="a"), Note(text="b")),
        (Note(), {"text": ""}),
    ],
)
async def test_a_value_of_another_class_makes_another_call(shop, callee_domain, first, second):
    cls = till_for(Any)
    pay = once(shop.ref(cls, (await callee_domain.spawn(cls, "till")).address).pay, key="k")
    assert await pay(first) == await pay(first) == 1
    with pytest.raises(InvalidCall, match="other arguments"):
        await pay(second)


async def test_the_key_does_not_pass_to_the_callees_own_calls(shop, till):
    bob = await shop.spawn(Account, "bob")
    await once(till.forward, key="k")("shop/bob")
    assert await once(bob.add, key="k")(5) == 6


async def test_a_call_backs_key_is_committed_with_its_lender(shop):
    ann, relay = await shop.spawn(Account, "ann", reentrant=True), await shop.spawn(Relay, "relay")
    add = once(ann.add, key="k")

    async def lender(self, fail):
        assert [await relay.run(lambda: add(1)) for _ in range(2)] == [1, 1]
        if fail:
            raise KeyError

    with pytest.raises(KeyError):
        await ann.do(lambda self: lender(self, True))
    await ann.do(lambda self: lender(self, False))
    assert (await add(1), await ann.read()) == (1, Book(1))


async def test_a_delegated_turn_is_a_transaction_too(shop, callee_domain):
    address = (await callee_domain.spawn(Account, "ann", admission=Admission())).address
    ann = shop.ref(Account, address)
    for _ in range(2):
        await once(ann.add, key="k")(1)
        with pytest.raises(KeyError):
            await delegate(ann.add_and_fail, SLA(deadline=60))(5)
    assert await delegate(ann.add, SLA(deadline=60))(1) == 2


async def test_a_callee_that_is_not_durable_is_refused(shop, callee_domain):
    class Plain(Actor):
        async def add(self, amount: int) -> int:
            raise AssertionError("it ran")

    plain = shop.ref(Plain, (await callee_domain.spawn(Plain, "plain")).address)
    with pytest.raises(InvalidCall, match="DurableActor") as caught:
        await once(plain.add, key="k")(1)
    assert caught.value.started is False


async def test_what_cannot_be_stored_is_refused(shop):
    class Odd(Account):
        async def make(self) -> int:
            self.state.balance += 1
            return object()

    odd = await shop.spawn(Odd, "odd")
    with pytest.raises(StoreError, match="cannot store its reply"):
        await once(odd.make, key="k")()
    with pytest.raises(InvalidCall, match="argument 'work' cannot be stored"):
        await once(odd.do, key="k")(print)
    assert await odd.read() == Book()


@pytest.mark.parametrize("key", ["", "x" * 257, "a\nb", "\0", "\ud800", 5, None])
async def test_a_malformed_key_is_refused(shop, key):
    with pytest.raises((TypeError, ValueError), match="key must be"):
        once(shop.ref(Account, "shop/ann").add, key=key)
