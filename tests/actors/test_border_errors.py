"""Where a handler's exception is logged, and which exceptions cross as themselves."""

import asyncio
import re
from dataclasses import dataclass
from decimal import Decimal
from http import HTTPStatus

import pytest
from pydantic_ai import ModelRetry

from tests.world import World
from unknot import Actor, DeadlineExceeded, Federation, RemoteError, UnknotError, current_call
from unknot.testing import explore, simulate
from unknot.transport.inprocess import InProcessTransport


class OutOfStock(Exception):
    def __init__(self, sku, *, left):
        super().__init__(f"only {left} of {sku}")
        self.sku, self.left, self.price = sku, left, Decimal("1.50")
        self.connection = object()


class Discontinued(OutOfStock):
    pass


class DiskFull(OSError):
    pass


class Declined(UnknotError):
    __slots__ = ("code",)


@dataclass(frozen=True)
class Rejected(Exception):
    status: HTTPStatus


class Unlisted(Exception):
    pass


def the_faulty_line(error):
    raise error


class Shop(Actor):
    def __init__(self, error):
        self.error, self.ids = error, []

    async def buy(self) -> None:
        self.ids.append(current_call().call_id)
        the_faulty_line(self.error)

    async def other(self) -> None:
        the_faulty_line(self.error)

    async def browse(self):
        yield await self.buy()


async def caught_from(call):
    [outcome] = await asyncio.gather(call, return_exceptions=True)
    return outcome


async def cross(error, *, caller, callee):
    """The error as it arrives between two federations, each with its own list."""
    transport = InProcessTransport()
    async with (
        Federation(transport=transport, errors=caller) as here,
        Federation(transport=transport, errors=callee) as there,
    ):
        await (await there.domain("shop")).spawn(lambda: Shop(error), "till")
        return await caught_from((await here.domain("client")).ref(Shop, "shop/till").buy())


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("error", [KeyError("price"), Unlisted(), ExceptionGroup("", [KeyError()])])
async def test_the_callee_logs_the_traceback_and_the_caller_learns_where(caplog, error, streamed):
    async with World(across=True) as world:
        shop = Shop(error)
        await world.spawn(lambda: shop, "shop")
        ref = world.ref(Shop, "shop")
        caught = await caught_from(anext(ref.browse()) if streamed else ref.buy())
    [note], [call_id], [record] = caught.__notes__, shop.ids, caplog.records
    label = f"shop-domain/shop.{'browse' if streamed else 'buy'}"
    assert all(label in text and call_id in text for text in (note, record.getMessage()))
    assert ("the_faulty_line" in caplog.text, "the_faulty_line" in note) == (True, False)


async def test_nothing_is_logged_if_the_caller_has_the_traceback_or_none_is_of_use(caplog):
    for across, error in [(False, KeyError()), (True, DeadlineExceeded("further down"))]:
        async with World(across=across) as world:
            await world.spawn(lambda: Shop(error), "shop")  # noqa: B023
            assert type(await caught_from(world.ref(Shop, "shop").buy())) is type(error)
    assert caplog.records == []


@pytest.mark.virtual
async def test_a_flood_is_logged_at_a_limited_rate_and_hides_no_other_failure(caplog):
    async with World(across=True) as world:
        await world.spawn(lambda: Shop(KeyError()), "shop")
        shop = world.ref(Shop, "shop")
        for _ in range(200):
            await caught_from(shop.buy())
        await caught_from(shop.other())
        await asyncio.sleep(11)
        await caught_from(shop.buy())
    lines = [record.getMessage() for record in caplog.records]
    assert [re.search(r"\.(\w+) raised", line)[1] for line in lines] == [
        *["buy"] * 10,
        "other",
        "buy",
    ]
    assert "190 earlier failures were not logged" in lines[10]


async def test_a_traceback_with_a_lone_surrogate_can_still_be_written(caplog):
    await cross(ValueError("bad \ud800"), caller=[], callee=[])
    assert b"the_faulty_line" in caplog.text.encode()


def test_a_simulation_takes_the_list_too():
    async def scenario(federation):
        await (await federation.domain("shop")).spawn(lambda: Shop(ModelRetry("again")), "till")
        with pytest.raises(ModelRetry):
            await (await federation.domain("client")).ref(Shop, "shop/till").buy()

    simulate(scenario, errors=[ModelRetry])
    assert explore(scenario, seeds=2, errors=[ModelRetry]).failures == []


def declined():
    error = Declined("no", started=True)
    error.code = 51
    return error


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (OutOfStock("tea", left=2), ["sku", "left", "price"]),
        (Discontinued("tea", left=0), ["sku"]),
        (ModelRetry("try a city"), ["message"]),
        (DiskFull(28, "full", "a.txt"), ["errno", "filename"]),
        (declined(), ["code", "started"]),
        (KeyError(("a", 1)), []),
    ],
    ids=repr,
)
async def test_a_declared_error_crosses_as_itself(caplog, error, attributes):
    listed = [OutOfStock, ModelRetry, DiskFull, Declined, KeyError]
    caught = await cross(error, caller=listed, callee=listed)
    assert (type(caught), caught.args, str(caught)) == (type(error), error.args, str(error))
    assert [getattr(caught, name) for name in attributes] == [getattr(error, n) for n in attributes]
    assert (hasattr(caught, "connection"), caplog.records) == (False, [])


async def test_a_declared_error_may_be_frozen_and_hold_a_code_from_an_enum():
    caught = await cross(Rejected(HTTPStatus.GONE), caller=[Rejected], callee=[Rejected])
    assert (caught, caught.args) == (Rejected(HTTPStatus.GONE), (410,))
    assert "shop/till.buy" in caught.__notes__[0]


async def test_a_declared_error_crosses_inside_a_group(caplog):
    group = ExceptionGroup("both", [OutOfStock("tea", left=1)])
    caught = await cross(group, caller=[OutOfStock], callee=[OutOfStock])
    assert (caught.exceptions[0].left, caplog.records) == (1, [])


@pytest.mark.parametrize(
    ("caller", "callee"), [([], [OutOfStock]), ([OutOfStock], []), ([Exception], [OutOfStock])]
)
async def test_both_sides_must_list_it_and_a_root_lists_nothing(caller, callee):
    caught = await cross(OutOfStock("tea", left=1), caller=caller, callee=callee)
    assert (type(caught), caught.type_name) == (RemoteError, "OutOfStock")


async def test_a_subclass_that_the_caller_lacks_arrives_as_the_listed_base():
    theirs = type("OutOfStock", (Exception,), {"__module__": "their.app"})
    error = type("Recalled", (theirs,), {})("gone")
    error.sku, error.with_traceback = "tea", "not a method"
    caught = await cross(error, caller=[OutOfStock], callee=[theirs])
    assert (type(caught), caught.sku, callable(caught.with_traceback)) == (OutOfStock, "tea", True)
