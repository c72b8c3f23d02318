"""Scheduled calls: the outbox and the reminder."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import Enum

import pytest

from tests.actors.durable.bank import Account, Book
from unknot import Actor, DurableActor, Federation, InvalidCall, call_options, current_call, stop
from unknot.actors.durable import window
from unknot.storage.simulated import SimulatedStore
from unknot.storage.store import StoreUnavailable
from unknot.testing import Crash, Faults, simulate

pytestmark = pytest.mark.virtual

DAY = 86_400


def now():
    return asyncio.get_running_loop().time()


class Log(Actor):
    """It is not durable, so it sees every attempt."""

    def __init__(self):
        self.seen = []

    async def note(self, text: str, fail: int = 0, seconds: float = 0) -> object:
        self.seen.append((text, round(now(), 2)))
        await asyncio.sleep(seconds)
        if sum(each == text for each, _ in self.seen) <= fail:
            raise KeyError(f"no\0{text}")
        return object()

    async def read(self) -> list[tuple[str, float]]:
        return self.seen


@pytest.fixture
async def log(shop, callee_domain):
    return shop.ref(Log, (await callee_domain.spawn(Log, "log", concurrency=9)).address)


@pytest.fixture
async def ann(shop):
    return await shop.spawn(Account, "ann")


def in_turn(actor, work):
    async def run(self):
        work(self)

    return actor.do(run)


async def test_calls_start_in_the_order_in_which_they_fall_due(store, ann, log):
    def work(self):
        self.schedule(log.note, after=DAY)("tomorrow")
        self.schedule(log.note, after=datetime.now(UTC) + timedelta(hours=1))("in an hour")
        self.schedule(log.note)("slow", seconds=2)
        self.schedule(log.note)("fails once", fail=1)
        self.schedule(log.note, after=datetime(2000, 1, 1, tzinfo=UTC))("overdue")

    await in_turn(ann, work)
    await stop(ann)
    await asyncio.sleep(2 * DAY)
    assert await log.read() == [
        ("slow", 0),
        ("fails once", 2),
        ("overdue", 2),
        ("fails once", 7),
        ("in an hour", pytest.approx(3600, abs=60)),
        ("tomorrow", DAY),
    ]
    assert await store.rows("pending", "dead") == []


async def test_a_name_replaces_and_unschedule_removes(ann, log):
    def first(self):
        for name in ("a", "b", "c"):
            self.schedule(log.note, after=10, name=name)(f"first {name}")

    def second(self):
        self.schedule(log.note, after=20, name="a")("dropped")
        self.schedule(log.note, after=30, name="a")("second a")
        self.schedule(log.note, name="d")("dropped")
        for name in ("b", "d", "unknown"):
            self.unschedule(name)

    def failing(self):
        self.unschedule("c")
        raise KeyError

    await in_turn(ann, first)
    await in_turn(ann, second)
    with pytest.raises(KeyError):
        await in_turn(ann, failing)
    await asyncio.sleep(99)
    assert await log.read() == [("first c", 10), ("second a", 30)]


@pytest.mark.parametrize("how", ["unschedule", "replace", "forget"])
async def test_a_call_to_oneself_that_was_taken_back_never_starts(federation, ann, how):
    async def approve(self):
        await asyncio.sleep(5)
        assert federation.snapshot().counters.queued == 1
        if how == "replace":
            self.schedule(self.add, after=1, name="expiry")(0)
        else:
            self.forget() if how == "forget" else self.unschedule("expiry")

    await in_turn(ann, lambda self: self.schedule(self.add, after=1, name="expiry")(1))
    await ann.do(approve)
    await asyncio.sleep(9)
    assert await ann.read() == Book()


class Ticking(Account):
    async def tick(self, stop_at: int) -> None:
        self.state.balance += 1
        if self.state.balance == stop_at:
            self.unschedule("tick")


async def test_a_repeating_call_runs_until_it_is_unscheduled(store, shop):
    ann = await shop.spawn(Ticking, "ann")
    await in_turn(ann, lambda self: self.schedule(self.tick, every=0.1, name="tick")(50))
    await asyncio.sleep(60)
    assert await ann.read() == Book(50)
    assert [type(row).__name__ for row in await store.rows("pending", "receipts")] == ["Receipt"]


def test_ticks_that_were_missed_in_an_outage_run_once():
    async def scenario(federation):
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        log = await (await federation.domain("bank")).spawn(Log, "log")
        await in_turn(ann, lambda self: self.schedule(log.note, after=10, every=10)("tick"))
        await asyncio.sleep(85)
        return [time for _, time in await log.read()]

    faults = Faults(crashes=[Crash("shop", at=25, restart_after=40)])
    assert simulate(scenario, faults=faults) == [10, 20, 65, 70, 80]


async def test_a_durable_receiver_commits_a_repeat_once(store):
    for life in range(2):
        async with Federation(store=store, shutdown=0) as federation:
            shop, bank = await federation.domain("shop"), await federation.domain("bank")
            ann, bob = await shop.spawn(Account, "ann"), await bank.spawn(Account, "bob")
            if life == 0:
                store.seconds = 1
                await ann.pay("bank/bob", 5)
                await asyncio.sleep(2.5)  # bob has committed, and ann's domain has not noted it
                assert len(await store.rows("pending")) == 1
            else:
                await asyncio.sleep(9)
            assert await bob.read() == Book(5)
    assert await store.rows("pending") == []


async def test_a_store_that_fails_does_not_repeat_a_call(store, ann, log):
    await in_turn(ann, lambda self: self.schedule(log.note)("once", seconds=1))
    await asyncio.sleep(0.5)
    store.fail_before += [StoreUnavailable("down")] * 20
    await asyncio.sleep(99)
    assert (await log.read(), await store.rows("pending")) == ([("once", 0)], [])


async def test_a_scheduled_call_is_a_new_chain(ann, log):
    with call_options(timeout=1, max_hops=1):
        await in_turn(ann, lambda self: self.schedule(log.note, after=5)("late", seconds=9))
    await asyncio.sleep(99)
    assert await log.read() == [("late", 5)]


REQUEST_ID = ContextVar("request_id")


@pytest.mark.parametrize("where", ["shop", "bank"])
async def test_a_scheduled_call_has_the_baggage_of_the_turn_that_made_it(where):
    store, seen = SimulatedStore(), []

    class Curious(Actor):
        async def look(self) -> None:
            seen.append((current_call().caller, dict(current_call().baggage), REQUEST_ID.get()))

    def work(self):
        with call_options(baggage={"step": "2"}):
            self.schedule(self.ref(Curious, f"{where}/curious").look, after=60)()

    for life in ("first", "second"):
        REQUEST_ID.set(f"start of the {life} process")
        async with Federation(store=store, carry=[REQUEST_ID]) as federation:
            domains = {name: await federation.domain(name) for name in ("shop", "bank")}
            await domains[where].spawn(Curious, "curious")
            if life == "first":
                ann = await domains["shop"].spawn(Account, "ann")
                REQUEST_ID.set("request 7")
                with call_options(baggage={"user": "ann"}):
                    await in_turn(ann, work)
            await asyncio.sleep(40)
    assert seen == [("shop", {"user": "ann", "step": "2"}, "request 7")]


async def test_a_handlers_exception_is_retried_five_times(
    store, federation, ann, log, events, caplog
):
    def work(self):
        self.schedule(log.note)("hopeless", fail=99)
        self.schedule(log.note)("behind it")

    await in_turn(ann, work)
    await asyncio.sleep(DAY)
    assert [text for text, _ in await log.read()] == ["hopeless"] * 6 + ["behind it"]
    (event,) = [event for event in events if event.kind == "schedule.dead"]
    (letter,) = await store.rows("dead")
    assert (event.id, event.sender, event.address) == (letter.id, "shop/ann", log.address)
    assert (event.method, event.attempts, event.error[:8]) == ("note", 6, "KeyError")
    (logged,) = [each for each in caplog.records if "has failed 6 times" in each.getMessage()]
    assert logged.exc_info[0] is KeyError
    (stored,) = federation.snapshot().stores
    assert (stored.domain, stored.pending, stored.dead) == ("shop", 0, 1)


async def test_a_receiver_that_is_not_up_yet_is_logged_without_a_traceback(federation, ann, caplog):
    await ann.pay("bank/late", 1)
    await asyncio.sleep(1)
    late = await (await federation.domain("bank")).spawn(Account, "late")
    await asyncio.sleep(9)
    assert await late.read() == Book(1)
    assert "has failed 2 times: ActorNotFound: there is no domain named 'bank'" in caplog.text
    assert "Traceback" not in caplog.text


async def test_an_error_that_may_pass_is_retried_for_seven_days(federation, ann, events):
    await ann.pay("bank/late", 1)
    await ann.pay("bank/never", 1)
    await asyncio.sleep(6.9 * DAY)
    late = await (await federation.domain("bank")).spawn(Account, "late")
    await asyncio.sleep(301)

    def outcomes():
        return [(each.kind, each.address) for each in events if each.kind != "schedule.failed"]

    assert (await late.read(), outcomes()) == (Book(1), [("schedule.delivered", "bank/late")])
    await asyncio.sleep(0.2 * DAY)
    assert outcomes()[1:] == [("schedule.dead", "bank/never")]


async def test_calls_that_were_refused_together_do_not_all_return_together(shop):
    await shop.host(Account, "account", max_active=2)
    accounts = [shop.ref(Account, f"shop/account/{number}") for number in range(40)]
    for account in accounts:
        await account.pay(account.address, 1, after=60)
    await asyncio.sleep(62)
    assert [await account.read() for account in accounts] == [Book(0)] * 40


async def test_a_call_still_gets_retries_after_its_process_was_down_for_a_week(store):
    async with Federation(store=store) as federation:
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        await ann.pay("shop/bob", 1)
        await asyncio.sleep(0.01)
    await asyncio.sleep(8 * DAY)
    async with Federation(store=store) as federation:
        shop = await federation.domain("shop")
        await shop.spawn(Account, "ann")
        await asyncio.sleep(1)
        bob = await shop.spawn(Account, "bob")
        await asyncio.sleep(9)
        assert await bob.read() == Book(1)


async def test_a_call_is_not_sent_again_once_its_receiver_may_have_forgotten_it(store):
    async with Federation(store=store) as federation:
        ann = await (await federation.domain("shop")).spawn(Account, "ann")
        await ann.pay("shop/bob", 1)
        await ann.pay("shop/bob", 10, after=DAY)
        await asyncio.sleep(1)
    await asyncio.sleep(40 * DAY)
    async with Federation(store=store) as federation:
        bob = await (await federation.domain("shop")).spawn(Account, "bob")
        await asyncio.sleep(1)
        assert await bob.read() == Book(10)
    assert ["28 days" in call.error for call in await store.rows("dead")] == [True]


async def test_only_a_bounded_number_is_in_memory(monkeypatch, federation, shop, log):
    monkeypatch.setattr(window, "MAX_SENDING", 4)
    for n in range(10):
        sender = await shop.spawn(Account, f"sender{n}")
        await in_turn(sender, lambda self: self.schedule(log.note)("x", seconds=1))
    await asyncio.sleep(9)
    assert [time for _, time in await log.read()] == [0] * 4 + [1] * 4 + [2] * 2


@pytest.mark.parametrize("seconds", [2, 10])
async def test_a_slow_receiver_does_not_make_other_calls_late(
    monkeypatch, store, shop, callee_domain, ann, seconds
):
    monkeypatch.setattr(window, "MAX_SENDING", 20)
    slow, quick = await callee_domain.spawn(Log, "slow"), await shop.spawn(Log, "quick")
    await shop.host(Account, "sender")
    for n in range(50):
        sender = shop.ref(Account, f"shop/sender/{n}")
        await in_turn(sender, lambda self: self.schedule(slow.note)(self.key, seconds=seconds))
    await in_turn(ann, lambda self: self.schedule(quick.note, after=0.5)("reminder"))
    await asyncio.sleep(50 * seconds + 1)
    assert await quick.read() == [("reminder", pytest.approx(1, abs=0.5))]
    assert [time for _, time in await slow.read()] == list(range(0, 50 * seconds, seconds))


async def test_a_knot_through_scheduled_calls_is_broken_and_both_are_kept(shop, callee_domain):
    class Crossing(Account):
        async def cross(self, address: str) -> None:
            self.state.balance += 100
            await asyncio.sleep(0.1)
            await self.ref(Account, address).add(1)

    ann, bob = await shop.spawn(Crossing, "ann"), await callee_domain.spawn(Crossing, "bob")
    await in_turn(ann, lambda self: self.schedule(self.cross)(bob.address))
    await in_turn(bob, lambda self: self.schedule(self.cross)(ann.address))
    await asyncio.sleep(30)
    assert await ann.read() == await bob.read() == Book(101)


class Colour(Enum):
    RED = "red"


@dataclass
class Payment:
    amount: int = 0


@dataclass
class Refund(Payment):
    reason: str = ""


@dataclass
class Inbox:
    payment: Payment | None = None
    colour: str | Colour = ""
    sender: Account | None = None


class Receiver(DurableActor[Inbox]):
    async def take(self, payment: Payment, *, colour: str | Colour, sender: Account) -> None:
        self.state = Inbox(payment, colour, sender)

    async def check(self) -> int:
        assert (self.state.payment, self.state.colour) == (Refund(5, "late"), Colour.RED)
        return await self.state.sender.add(1)


async def test_arguments_arrive_as_they_were_when_scheduled(ann, callee_domain):
    receiver = await callee_domain.spawn(Receiver, "receiver")

    def work(self):
        self.schedule(receiver.take)(refund := Refund(5, "late"), colour=Colour.RED, sender=self)
        refund.amount = 0

    await in_turn(ann, work)
    await asyncio.sleep(1)
    assert await receiver.check() == 1


@pytest.mark.parametrize(
    ("work", "error", "cause"),
    [
        (lambda self: self.schedule(self.add)(), InvalidCall, "missing a required argument"),
        (lambda self: self.schedule(self.add)("one"), InvalidCall, "Expected `int`"),
        (lambda self: self.schedule(self.do)(print), InvalidCall, "was not scheduled"),
        (lambda self: self.schedule(self.add)(1, "x" * 2**24), InvalidCall, "16 MiB"),
        (lambda self: self.schedule(self.on_start), InvalidCall, "not a handler"),
        (lambda self: self.schedule(print), TypeError, "a ref's method"),
        (lambda self: self.schedule(self.add, after=-1), ValueError, "after"),
        (lambda self: self.schedule(self.add, after=float("nan")), ValueError, "after"),
        (lambda self: self.schedule(self.add, after=timedelta(1)), TypeError, "after"),
        (lambda self: self.schedule(self.add, after=datetime.now()), ValueError, "no time zone"),
        (lambda self: self.schedule(self.add, every=0), ValueError, "every"),
        (lambda self: self.schedule(self.add, name=""), ValueError, "name"),
        (lambda self: self.unschedule(None), TypeError, "name"),
        (lambda self: [self.schedule(self.read)() for _ in range(10_001)], InvalidCall, "limit"),
    ],
)
async def test_a_bad_call_is_refused_when_it_is_scheduled(store, ann, work, error, cause):
    with pytest.raises(error, match=cause):
        await in_turn(ann, work)
    assert store.commits == []
