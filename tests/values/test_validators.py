"""Validators run again at a border. One that changes a value there must not do so in silence."""

import math
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Annotated

import attrs
import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, field_validator, model_validator

from unknot import Actor, Federation
from unknot.values import Codec, encode

Cents = Annotated[int, AfterValidator(lambda euros: 100 * euros)]


class ByField(BaseModel):
    price: Decimal

    @field_validator("price")
    @classmethod
    def in_cents(cls, price):
        return 100 * price


class ByModel(BaseModel):
    price: int

    @model_validator(mode="after")
    def in_cents(self):
        self.price *= 100
        return self


class ByHook(BaseModel):
    price: int = Field(default_factory=lambda: 2)

    def model_post_init(self, context):
        self.price *= 100


class ByInit(BaseModel):
    price: int

    def __init__(self, price):
        super().__init__(price=100 * price)


class ByItem(BaseModel):
    price: list[Cents]


@pydantic.dataclasses.dataclass
class ByAnnotation:
    price: Cents


@dataclass
class InPlace:
    price: list[int]

    def __post_init__(self):
        self.price.append(1)


class ByStruct(msgspec.Struct):
    price: int

    def __post_init__(self):
        self.price *= 100


@attrs.define
class ByAttrs:
    price: int

    def __attrs_post_init__(self):
        self.price *= 100


class Price(RootModel[Cents]):
    pass


def trims_of(annotation, value):
    trims = []
    Codec(annotation).decode(encode(value), trimmed=trims.append)
    return [(trim.place, trim.loss) for trim in trims]


@pytest.mark.parametrize(
    "value",
    [
        ByField(price=2),
        ByModel(price=2),
        ByHook(),
        ByInit(2),
        ByItem(price=[2]),
        ByAnnotation(2),
        InPlace([2]),
        ByStruct(2),
        ByAttrs(2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_field_that_is_changed_again_is_reported(value):
    assert trims_of(list[type(value)], [value, value]) == [("$[].price", "changed")]


def test_a_root_model_that_is_changed_again_is_reported():
    assert trims_of(Price, Price(2)) == [("$", "changed")]


class Tidy(BaseModel):
    name: Annotated[str, AfterValidator(str.lower)]
    ratios: list[float] = [math.nan]
    shares: list[Fraction]
    blob: pydantic.Base64Str


@dataclass
class Sum:
    parts: list[int]
    mean: float = 0.0
    made: list[object] = field(init=False, default_factory=list, compare=False)

    def __post_init__(self):
        self.parts.sort()
        self.mean = sum(self.parts) / len(self.parts) if self.parts else float("nan")


@pytest.mark.parametrize(
    "value", [Tidy(name="Ann", shares=[Fraction(1, 3)], blob="YQ=="), Sum([2, 1]), Sum([])]
)
def test_validators_that_leave_a_valid_value_alone_cause_no_warning(value):
    assert trims_of(type(value), value) == []


def test_plain_data_is_validated_for_the_first_time():
    assert trims_of(ByModel, {"price": 2}) == trims_of(ByStruct, {"price": 2}) == []


def test_stored_state_opens_under_a_new_validator():
    before = pydantic.create_model("Name", name=(str, ...))
    after = pydantic.create_model("Name", name=(Annotated[str, AfterValidator(str.lower)], ...))
    assert Codec(after).decode(encode(before(name="Ann"))).name == "ann"


class Till(Actor):
    async def charge(self, order: ByModel) -> int:
        return order.price


async def test_the_receiving_domain_warns_once():
    async with Federation() as federation:
        events = []
        federation.subscribe(events.append)
        bank, shop = await federation.domain("bank"), await federation.domain("shop")
        await bank.spawn(Till, "till")
        for _ in range(2):
            assert await shop.ref(Till, "bank/till").charge(ByModel(price=2)) == 20_000
    assert [(event.domain, event.field) for event in events] == [("bank", "order.price")]
