"""Values in arguments, replies and stream items. tests/values has the codec's own tests."""

import random
from collections.abc import AsyncIterator
from dataclasses import dataclass, make_dataclass
from typing import Generic, Protocol, Self, TypeVar

import pydantic
import pytest

from tests.values.generated import Generator, portrait
from tests.world import World
from unknot import Actor, InvalidCall, tell


def mirror_of(annotation, received):
    async def echo(self, value, *, named):
        received.extend([value, named])
        return value

    async def repeat(self, value):
        yield value

    echo.__annotations__ = dict.fromkeys(["value", "named", "return"], annotation)
    repeat.__annotations__ = {"value": annotation, "return": AsyncIterator[annotation]}
    return type("Mirror", (Actor,), {"echo": echo, "repeat": repeat})


@pytest.mark.one_loop
async def test_generated_values_cross_both_ways_unchanged():
    async with World(across=True) as world:
        for seed in range(1000, 1060):
            kind, received = Generator(random.Random(seed)).kind(1 + seed % 2), []
            cls, value = mirror_of(kind.annotation, received), kind.draw()
            await world.spawn(cls, f"m{seed}")
            mirror = world.ref(cls, f"m{seed}")
            returned = [await mirror.echo(value, named=value)]  # both forms are sent at first
            returned += [item async for item in mirror.repeat(value)]
            assert list(map(portrait, received + returned)) == [portrait(value)] * 4, seed
        assert world.seen("value.trimmed") == []


def order_class(**fields):
    return pydantic.create_model("Order", **{name: (cls, ...) for name, cls in fields.items()})


OldOrder, NewOrder = order_class(sku=str), order_class(sku=str, gift=bool, note=str)


class OldShop(Actor):
    async def place(self, orders: list[OldOrder]) -> int:
        return len(orders)

    async def quote(self, order: OldOrder) -> dict:
        return {"sku": order.sku, "tax": 1}

    async def anything(self, order: OldOrder) -> None:
        pass


class NewShop(Protocol):
    async def place(self, orders: list[NewOrder]) -> int: ...

    async def quote(self, order: NewOrder) -> OldOrder: ...


async def test_a_trimmed_field_is_reported_once_for_each_handler(caplog):
    async with World(across=True) as world:
        await world.spawn(OldShop, "shop")
        shop, order = world.ref(NewShop, "shop"), NewOrder(sku="tea", gift=True, note="secret")
        for _ in range(3):
            assert await shop.place([order, order]) == 2
            assert await shop.quote(order) == OldOrder(sku="tea")
        seen = [(each.domain, each.method, each.field) for each in world.seen("value.trimmed")]
    assert seen == [
        ("shop-domain", "place", "orders[].gift"),
        ("shop-domain", "place", "orders[].note"),
        ("shop-domain", "quote", "order.gift"),
        ("shop-domain", "quote", "order.note"),
        ("client-domain", "quote", "return.tax"),
    ]
    assert (caplog.text.count("value.trimmed"), "secret" in caplog.text) == (5, False)


async def test_a_caller_cannot_cause_warnings_without_end():
    async with World(across=True) as world:
        await world.spawn(OldShop, "shop")
        for number in range(400):
            await world.ref(OldShop, "shop").anything({"sku": "tea", str(number): 0})
        assert len(world.seen("value.trimmed")) == 256


class Socket:
    pass


@dataclass
class Receipt:
    line: Socket


class Bank(Actor):
    def __init__(self):
        self.charges = 0

    async def unresolved(self) -> "Missing":  # noqa: F821
        self.charges += 1

    async def nested(self) -> list[Receipt]:
        self.charges += 1

    async def streamed(self) -> AsyncIterator[Socket]:
        self.charges += 1
        yield


async def test_a_reply_that_could_not_be_read_is_refused_before_the_handler_runs():
    async with World(across=True) as world:
        bank = Bank()
        near = await world.spawn(lambda: bank, "bank")
        far = world.ref(Bank, "bank")
        for call, cause in [
            (far.unresolved, "'Missing' is not defined"),
            (far.nested, r"Socket is .* not a kind of record.*\$.line"),
            (lambda: anext(far.streamed()), "Socket"),
        ]:
            with pytest.raises(InvalidCall, match=cause) as caught:
                await call()
            assert (caught.value.started, bank.charges) == (False, 0)
        await tell(far.unresolved)  # nobody reads these two replies across a border
        await near.nested()
        assert bank.charges == 2


T = TypeVar("T")


class Shelf(Actor, Generic[T]):
    async def echo(self, items: list[T]) -> list[T]:
        return items

    async def neighbours(self) -> list[Self]:
        return [self]


class OrderShelf(Shelf[OldOrder]):
    pass


async def test_an_inherited_handler_takes_the_type_that_the_subclass_gave():
    async with World(across=True) as world:
        await world.spawn(OrderShelf, "shelf")
        [shelf] = await world.ref(OrderShelf, "shelf").neighbours()
        assert await shelf.echo([OldOrder(sku="tea")]) == [OldOrder(sku="tea")]


class Upload(pydantic.BaseModel):
    text: str
    worker: object = None


class Store(Actor):
    async def keep(self, upload: Upload) -> int:
        return len(upload.text) + (
            await upload.worker.keep(Upload(text="a")) if upload.worker else 0
        )


async def test_a_record_too_large_for_two_forms_and_one_that_holds_a_ref():
    async with World(across=True) as world:
        other = await world.spawn(Store, "other")
        await world.spawn(Store, "store")
        store = world.ref(Store, "store")
        assert await store.keep(Upload(text="x" * 15_000_000)) == 15_000_000
        assert await store.keep(Upload(text="", worker=other)) == 1


@dataclass
class Clerk(Actor):
    title: str = "clerk"

    async def me(self) -> "Clerk":
        return self

    async def title_of(self, other: "Clerk | None") -> str:
        return self.title if other is None else await other.title_of(None)


async def test_an_actor_that_is_a_dataclass_crosses_as_a_ref_and_is_never_built():
    async with World(across=True) as world:
        await world.spawn(Clerk, "a")
        await world.spawn(lambda: Clerk("boss"), "b")
        a, b = world.ref(Clerk, "a"), world.ref(Clerk, "b")
        assert await a.title_of(await b.me()) == "boss"
        for name in ("Clerk", "Other"):
            with pytest.raises(InvalidCall, match="Expected"):
                await a.title_of(make_dataclass(name, ["title"])("forged"))
