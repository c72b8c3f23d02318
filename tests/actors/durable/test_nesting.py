"""`once`, `retrying` and `delegate` nest in any order, and a durable callee stores every key."""

import asyncio
import functools
import inspect
from itertools import permutations

import pytest

from tests.actors.durable.bank import Account, Book
from unknot import (
    SLA,
    Actor,
    Admission,
    AlreadyRan,
    DeadlineExceeded,
    DeadlockError,
    InvalidCall,
    StoreError,
    delegate,
    group,
    once,
    retrying,
    stop,
    tell,
)
from unknot.actors.kernel.chain import changed_options
from unknot.actors.refs import find_method
from unknot.core.keys import CallKey
from unknot.storage.store import OutcomeUnknown

pytestmark = pytest.mark.virtual
LAX = SLA(60.0)
WRAPPERS = {
    "once": lambda method: once(method, key="k"),
    "retrying": retrying,
    "delegate": lambda method: delegate(method, LAX),
    "keyed": lambda method: delegate(method, LAX, key="k"),
}
NESTINGS = [names for count in (2, 3) for names in permutations(WRAPPERS, count)]


def nested(names, method):
    for name in names:
        method = WRAPPERS[name](method)
    return method


def having(*wanted, without=None):
    chosen = [names for names in NESTINGS if {*wanted} <= {*names} and without not in names]
    return pytest.mark.parametrize("names", chosen, ids="-".join)


class Work:
    async def slow(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def cross(self, other: str) -> str:
        await asyncio.sleep(1.0)
        await self.ref(Plain, other).slow(0)
        return self.address


class Plain(Work, Actor):
    count = 0

    async def add(self, amount: int) -> int:
        self.count += amount
        return self.count


class Till(Work, Account):
    async def unstorable(self) -> object:
        self.state.balance += 1
        return asyncio.Event()


@pytest.fixture
def spawn(shop, callee_domain):
    async def spawn(cls=Till, name="till"):
        return shop.ref(cls, (await callee_domain.spawn(cls, name, admission=Admission())).address)

    return spawn


@having()
async def test_each_wrapper_keeps_its_effect(spawn, names):
    till = await spawn()
    add = nested(names, till.add)
    first = await add(1)
    await stop(till)
    await spawn()
    assert (first, await add(1)) == (1, 1 if {"once", "keyed"} & {*names} else 2)
    assert (add.__name__, [*inspect.signature(add).parameters]) == ("add", ["amount", "note"])
    assert find_method(add).label == f"{till.address}.add"
    if "once" in names:
        with pytest.raises(InvalidCall, match="other arguments"):
            await add(2)
    if {"delegate", "keyed"} & {*names}:
        with pytest.raises(DeadlineExceeded):
            await nested(names, (await spawn(name="slow")).slow)(61.0)


async def knot(spawn, cls, wrap):
    """The outcomes of two jobs that deadlock, of which the younger gives way."""
    ann, bob = await spawn(cls, "ann"), await spawn(cls, "bob")
    older = asyncio.ensure_future(wrap(ann)(bob.address))
    await asyncio.sleep(0.1)
    outcomes = await asyncio.gather(older, wrap(bob)(ann.address), return_exceptions=True)
    return outcomes, ann, bob


@having("retrying")
async def test_a_victim_is_tried_again_whatever_its_key(spawn, events, names):
    outcomes, ann, bob = await knot(spawn, Till, lambda ref: nested(names, ref.cross))
    assert outcomes == [ann.address, bob.address]
    assert "DeadlockBroken" in {type(event).__name__ for event in events}


@having("retrying", without="once")
async def test_a_victim_in_a_group_is_tried_again(spawn, names):
    outcomes, ann, bob = await knot(spawn, Plain, lambda ref: nested(names, group([ref]).cross))
    assert outcomes == [ann.address, bob.address]


async def test_without_retrying_a_deadlock_is_the_keys_outcome(spawn):
    outcomes, ann, bob = await knot(spawn, Plain, lambda ref: nested(["keyed"], ref.cross))
    assert isinstance(outcomes[1], DeadlockError)
    with pytest.raises(DeadlockError):
        await nested(["keyed"], bob.cross)(ann.address)


async def test_a_keyed_task_outlasts_passivation_for_an_hour(shop, callee_domain):
    await callee_domain.host(Till, "till", idle=5, admission=Admission())
    add = delegate(shop.ref(Till, f"{callee_domain.name}/till/ann").add, LAX, key="k")
    assert await add(1) == 1
    await asyncio.sleep(3590)
    assert await add(5) == 1
    await asyncio.sleep(20)
    assert await add(5) == 6


@pytest.mark.parametrize("kept", [False, True])
async def test_the_store_answers_a_keyed_task_whose_commit_was_in_doubt(store, spawn, kept):
    till = await spawn()
    add = delegate(till.add, LAX, key="k")
    await till.read()
    (store.fail_after if kept else store.fail_before).append(OutcomeUnknown("no answer"))
    store.failed_reads = 0
    with pytest.raises(StoreError):
        await add(5)
    store.failed_reads = None
    await asyncio.sleep(2)
    assert await add(5) == (await till.read()).balance == 5


async def test_a_keyed_task_whose_reply_cannot_be_stored_still_runs_once(shop):
    till = await shop.spawn(Till, "till", admission=Admission())
    run = delegate(till.unstorable, LAX, key="k")
    assert await run() is await run()
    await stop(till)
    await shop.spawn(Till, "till", admission=Admission())
    with pytest.raises(AlreadyRan, match="could not store it"):
        await run()
    assert await till.read() == Book(1)


async def test_only_a_durable_callee_honours_a_steps_key(spawn):
    till, plain = await spawn(), await spawn(Plain, "plain")
    with changed_options(call_key=CallKey("step", "k")):
        assert [await till.add(1), await delegate(till.add, LAX)(1)] == [1, 1]
        assert [await plain.add(1), await delegate(plain.add, LAX)(1)] == [1, 2]


async def test_a_nesting_that_cannot_be_honoured_is_refused(spawn):
    till, plain = await spawn(), await spawn(Plain, "plain")
    add = once(till.add, key="a")
    with pytest.raises(ValueError, match="both 'a' and 'b'"):
        delegate(add, LAX, key="b")
    with pytest.raises(TypeError, match="once is for one actor"):
        once(retrying(group([till]).add), key="a")
    with pytest.raises(TypeError, match="as it is"):
        await tell(add, 1)
    with pytest.raises(TypeError, match="takes a ref's method"):
        retrying(functools.wraps(add)(lambda amount: add(2 * amount)))
    with pytest.raises(InvalidCall, match="DurableActor"):
        await nested(["keyed", "once"], plain.add)(1)
