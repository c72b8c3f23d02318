"""A list of records of one class is written by column. Nobody can tell it from any other list."""

import datetime as dt
import random
from dataclasses import dataclass, make_dataclass
from fractions import Fraction
from typing import Any, Literal

import attrs
import msgspec
import pytest
from pydantic import BaseModel, Field

from tests.values.damage import count_refusals
from tests.values.generated import Generator, portrait
from unknot.values import NO_REFS, Codec, Unfit, encode, migrated, to_json


@dataclass
class Line:
    count: int
    price: float = 0
    kind: Literal["line"] = "line"


class Note(BaseModel, str_to_lower=True):
    size: int = Field(1, gt=0)
    text: str = "NONE"
    tags: list[str] = []
    _seen: bool = False


class Share(BaseModel):
    part: Fraction


class Dog(msgspec.Struct, tag=True):
    legs: int | msgspec.UnsetType = msgspec.UNSET


@attrs.define
class Pet:
    legs: int = attrs.field(validator=attrs.validators.ge(0))


def altered(value, **attributes):
    for name, item in attributes.items():
        (setattr if name[0] == "_" else object.__setattr__)(value, name, item)
    return value


def outcome(annotation, value):
    """What arrives and what is trimmed, or the refusal."""
    trims = []
    try:
        arrived = Codec(annotation).decode(encode(value), trimmed=trims.append)
    except Unfit as error:
        return str(error)
    return portrait(list(arrived)), sorted(trims)


def test_generated_records_come_back_the_same():
    tables = 0
    for seed in range(150):
        kind = Generator(random.Random(seed)).record(seed % 3, False)
        drawn = [kind.draw() for _ in range(10)]
        value = [each for each in drawn if type(each) is type(drawn[0])]
        codec, data = Codec(list[kind.annotation]), encode(value)
        tables += data.startswith(b"\xc1\x02\x93\x94\xa5table")
        assert portrait(codec.decode(data)) == portrait(value), seed
        kept = codec.from_plain(migrated(data, lambda plain: plain, NO_REFS))
        assert portrait(kept) == portrait(value), seed
        assert to_json(data, classes=True) == to_json(encode(tuple(value)), classes=True), seed
    assert tables > 80


@pytest.mark.parametrize(
    ("annotation", "usual", "odd"),
    [
        (Line, Line(1, 2.5), Line(2, 3)),
        (Line, Line(1), Line("many")),
        (Line, Line(1), Line(1, kind="other")),
        (Line, Line(1), Line(2**70)),
        (Line, Line(1), Line("\ud800")),
        (Line, Line(1), Line(object())),
        (Line, Line(1), altered(Line(1), further=2)),
        (Any, Line(1), Line(2)),
        (make_dataclass("Line", [("count", int)]), Line(1), Line(2)),
        (make_dataclass("Other", ["count", "price", "kind"]), Line(1), Line(2)),
        (Note, Note(size=2), Note(size=3)),
        (Note, Note(size=2, tags=["a"]), Note(size=3, tags=[])),
        (Note, Note(), Note(text="a")),
        (Note, Note(size=2, tags=[]), altered(Note(size=2, tags=[]), text="given")),
        (Note, Note(size=2, tags=[]), Note.model_construct(size=-1, tags=[])),
        (Note, Note(), altered(Note(), _seen=True)),
        (Share, Share(part=Fraction(1, 3)), Share(part=Fraction(2))),
        (Dog, Dog(4), Dog(3)),
        (Dog, Dog(4), Dog()),
        (Pet, Pet(4), altered(Pet(4), legs=-1)),
    ],
)
def test_a_list_arrives_or_is_refused_as_a_tuple_of_its_items_is(annotation, usual, odd):
    items = [usual, usual, usual, odd, usual]
    assert outcome(list[annotation], items) == outcome(tuple[annotation, ...], tuple(items))


def test_damaged_tables_are_read_or_refused_and_raise_nothing_else():
    chance, refused = random.Random(0), 0
    for value in ([Line(1, 2.5)] * 4, [Note(tags=["a"])] * 4):
        codec, data = Codec(list[type(value[0])]), encode(value)
        refused += count_refusals(codec, data, chance, 500)
    assert refused > 500


@pytest.mark.parametrize(
    "moment", [dt.datetime.min, dt.datetime.max, dt.datetime(1969, 12, 31, 23, 59, 59, 999_999)]
)
def test_a_time_in_utc_is_exact(moment):
    moment = moment.replace(tzinfo=dt.UTC)
    assert portrait(Codec(Any).decode(encode([moment]))) == portrait([moment])


def test_a_value_that_needs_nothing_of_version_2_is_written_as_version_1():
    assert encode([Line(1)] * 3)[:2] == b"\xc1\x01"
    assert encode([Line(1)] * 4)[:2] == encode(dt.datetime.now(dt.UTC))[:2] == b"\xc1\x02"
