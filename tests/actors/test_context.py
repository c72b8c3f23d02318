"""What a call carries, and who may make it."""

import asyncio
from contextvars import ContextVar

import pytest

from tests.world import World, until
from unknot import (
    SLA,
    Actor,
    Admission,
    CallDenied,
    CallInfo,
    Federation,
    InvalidCall,
    call_options,
    current_call,
    delegate,
    published_envelope,
    stop,
    tell,
)

REQUEST_ID = ContextVar("request_id", default="none")


class Witness(Actor):
    def __init__(self):
        self.seen = []

    async def on_start(self):
        self.seen.append(current_call())

    async def info(self) -> CallInfo:
        self.seen.append(current_call())
        return await asyncio.to_thread(current_call)

    async def relay(self, other: "Witness", baggage: dict[str, str]) -> list[CallInfo]:
        with call_options(baggage=baggage):
            return [current_call(), await other.info()]

    async def afresh(self, other: "Witness") -> tuple[CallInfo, str]:
        with call_options(new_chain=True):
            return await other.info(), await other.request_id()

    async def request_id(self, via: "Witness | None" = None, rename: str | None = None) -> str:
        if rename is not None:
            REQUEST_ID.set(rename)
        return await via.request_id() if via else REQUEST_ID.get()

    async def ids(self):
        yield REQUEST_ID.get(), current_call().baggage

    async def hold(self) -> None:
        self.seen.append(current_call())
        await asyncio.Event().wait()


async def witnesses(world, **settings):
    for name in "ab":
        await world.spawn(Witness, name, **settings)
    return world.ref(Witness, "a"), world.ref(Witness, "b")


@pytest.mark.virtual
async def test_a_handler_sees_its_call(open_world):
    async with open_world() as world:
        a, b = await witnesses(world)
        with call_options(timeout=5, baggage={"tenant": "acme", "plan": "free"}):
            first, second = await a.relay(b, {"plan": "gold"})
        later = await a.info()
        callers = ["client-domain", "a-domain"] if world.across else ["home", "home"]
        assert [first.caller, second.caller] == callers
        assert (first.hops, second.hops) == (1, 2)
        assert first.chain_id == second.chain_id != later.chain_id
        assert len({first.call_id, second.call_id, later.call_id}) == 3
        assert (second.remaining, later.remaining) == (pytest.approx(5), None)
        assert first.baggage == {"tenant": "acme", "plan": "free"}
        assert (second.baggage, later.baggage) == ({"tenant": "acme", "plan": "gold"}, {})
        with pytest.raises(RuntimeError, match="only inside a handler"):
            current_call()


async def test_tells_delegations_and_hooks_have_a_caller_and_one_id(open_world):
    async with open_world() as world:
        witness = Witness()
        await world.spawn(lambda: witness, "a", admission=Admission())
        ref = world.ref(Witness, "a")
        with call_options(baggage={"a": "1"}), call_options(baggage={"b": "2"}):
            await tell(ref.info)
            delegated = await delegate(ref.info, SLA(deadline=30), key="k")()
        hook, told, seen = witness.seen
        assert hook.caller == ref.address.partition("/")[0]
        assert told.caller == delegated.caller == world.client.name
        assert told.baggage == delegated.baggage == {"a": "1", "b": "2"}
        assert seen.call_id == delegated.call_id != told.call_id != ""


async def test_the_call_id_is_the_one_that_an_operator_aborts(open_world):
    async with open_world() as world:
        witness = Witness()
        await world.spawn(lambda: witness, "a")
        held = asyncio.ensure_future(world.ref(Witness, "a").hold())
        await until(lambda: len(witness.seen) == 2)
        assert await world.federation.abort(witness.seen[1].call_id)
        await asyncio.gather(held, return_exceptions=True)


async def test_baggage_is_bounded_text(open_world):
    for baggage, cause in [
        ({"n": 1}, "pairs of text"),
        ([("a", "b")], "must be a Mapping"),
        ({"a": "x" * 8192}, "8,192 bytes"),
        ({str(number): "" for number in range(65)}, "64 pairs"),
        ({"a": "\ud800"}, "valid Unicode"),
        ({"unknot.carry.request_id": "forged"}, "kept for unknot"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call_options(baggage=baggage)
    async with open_world() as world:
        a, b = await witnesses(world)
        with call_options(baggage={"a": "x" * 5000}), pytest.raises(InvalidCall, match="8,192"):
            await a.relay(b, {"b": "x" * 5000})


async def test_carried_variables_are_set_in_each_turn_and_in_no_other(open_world):
    async def as_request(name, call):
        REQUEST_ID.set(name)
        return await call()

    def request(name, call):
        return asyncio.ensure_future(as_request(name, call))

    async with open_world(carry=[REQUEST_ID]) as world:
        a, b = await witnesses(world)
        names = [f"r{number}" for number in range(20)]
        assert await asyncio.gather(*(request(n, lambda: a.request_id(b)) for n in names)) == names
        assert await a.request_id(b) == "none"
        assert await request("r", lambda: a.request_id(b, rename="mine")) == "mine"
        assert await request("r", lambda: anext(a.ids())) == ("r", {})
        with call_options(baggage={"a": "1"}):
            info, carried = await request("r", lambda: a.afresh(b))
        assert (info.baggage, info.hops, carried) == ({}, 1, "r")
        assert await request(None, a.request_id) == "none"
        with pytest.raises(InvalidCall, match="'request_id' holds a int"):
            await request(7, a.request_id)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"carry": REQUEST_ID}, "list of ContextVar"),
        ({"carry": ["request_id"]}, "list of ContextVar"),
        ({"carry": [REQUEST_ID, ContextVar("request_id")]}, "matched by name"),
        ({"errors": KeyError}, "list of exception classes"),
        ({"errors": [KeyError()]}, "subclasses of Exception"),
        ({"errors": [KeyboardInterrupt]}, "subclasses of Exception"),
        ({"errors": [StopAsyncIteration]}, "cannot be in errors"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Federation(**settings)


async def permitted(attempt):
    try:
        await attempt
    except CallDenied as error:
        assert error.started is False  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize(
    ("admins", "allow", "may_call", "may_stop"),
    [
        (None, None, "shop audit", "shop audit"),
        (["ops"], None, "shop audit", "ops"),
        ([], None, "shop audit", ""),
        (None, ["shop", "ops"], "shop", "shop"),
        (["audit"], [], "", "audit"),
    ],
)
async def test_who_may_call_and_who_may_stop(admins, allow, may_call, may_stop):
    async with World(across=True) as world:
        bank = await world.federation.domain("bank", allow=["shop", "audit"], admins=admins)
        for name in ("shop", "audit", "ops", "bank"):
            caller = bank if name == "bank" else await world.federation.domain(name)
            await bank.spawn(Witness, name, allow=allow, admission=Admission())
            ref = caller.ref(Witness, f"bank/{name}")
            ways = [ref.info(), tell(ref.info), anext(ref.ids()), published_envelope(ref)]
            ways.append(delegate(ref.info, SLA(deadline=30))())
            assert {await permitted(way) for way in ways} == {name in f"{may_call} bank"}, name
            assert await permitted(stop(ref)) == (name in f"{may_stop} bank"), name


async def test_a_caller_that_is_not_allowed_activates_no_hosted_actor():
    made = []
    async with World(across=True) as world:
        bank, shop = await world.federation.domain("bank"), await world.federation.domain("shop")
        await bank.host(lambda: made.append(1) or Witness(), "till", allow=["shop"])
        assert not await permitted(world.client.ref(Witness, "bank/till/1").info())
        assert made == []
        assert await permitted(shop.ref(Witness, "bank/till/1").info())
        assert not await permitted(world.client.ref(Witness, "bank/till/1").info())
