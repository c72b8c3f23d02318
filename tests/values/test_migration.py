"""A migration sees plain data, and changes only what it edits."""

import copy
import datetime as dt
import enum
import json
import random
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import msgspec
import pydantic
import pytest

from tests.values.generated import Answer, Colour, Generator, Level, Rank, portrait
from unknot.values import NO_REFS, Codec, Unfit, encode, migrated


def migrate(value, annotation, step=lambda data: data):
    return Codec(annotation).from_plain(migrated(encode(value), step, NO_REFS))


def in_place(data):
    data["count"] += 1
    return data


def rename(data):
    return {"count": data["count"] + 1, "moved": data["kept"]}


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_generated_values_are_left_as_they_were(first):
    for seed in range(first, first + 100):
        kind = Generator(random.Random(seed)).kind(seed % 4)
        before = make_dataclass("State", [("count", int), ("kept", kind.annotation)])
        after = make_dataclass("State", [("count", int), ("moved", kind.annotation)])
        for _ in range(3):
            value = kind.draw()
            for step in (lambda data: data, copy.deepcopy):
                assert portrait(migrate(value, kind.annotation, step)) == portrait(value), seed
            state = before(1, value)
            assert portrait(migrate(state, before, in_place)) == portrait(before(2, value)), seed
            assert portrait(migrate(state, after, rename)) == portrait(after(2, value)), seed


class Point(NamedTuple):
    x: int


class Size(NamedTuple):
    x: int


class Cell(msgspec.Struct, array_like=True, frozen=True):
    x: int


@dataclass(frozen=True)
class Tagged:
    tag: Rank | Level


class Name(str):
    __slots__ = ()


class Tags(list[str]):
    pass


class Odd(enum.Enum):
    ID = UUID(int=1)
    PRICE = Decimal("1.50")
    MOMENT = dt.datetime(2026, 11, 1, 1, 30, fold=1)
    BYTES = b"\xff"


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


Root = pydantic.RootModel


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (set[Point | Size | Cell], {Size(1), Point(2), Cell(1)}),
        (set[Tagged], {Tagged(Rank.FIRST), Tagged(Level.LOW)}),
        (set[tuple[Rank | Level]], {(Rank.FIRST,), (Level.LOW,)}),
        (list[str | Name], ["a", Name("a")]),
        (list[str] | Tags, Tags(["a"])),
        (list[UUID | Decimal | dt.datetime | bytes | Odd], list(Odd)),
        (int | Rights, Rights.READ | Rights.WRITE),
        (str | pydantic.HttpUrl, pydantic.HttpUrl("https://example.org/")),
        (Level | Root[Level], Root[Level](Level.LOW)),
        (Tagged | Root[Tagged], Root[Tagged](Tagged(Level.LOW))),
        (bool | Root[bool], Root[bool](True)),
        (dict[str, int] | Root[dict[str, int]], Root[dict[str, int]]({"a": 1})),
    ],
)
@pytest.mark.parametrize("step", [lambda data: data, copy.deepcopy])
def test_so_are_unusual_ones(annotation, value, step):
    assert portrait(migrate(value, annotation, step)) == portrait(value)


class Settings(pydantic.BaseModel):
    count: int = 0
    note: str = ""


class Special(Settings):
    pass


@pytest.mark.parametrize("step", [in_place, lambda data: {**data, "count": 1}])
def test_the_state_keeps_its_class_and_only_an_edited_field_becomes_set(step):
    assert portrait(migrate(Special(), Settings, step)) == portrait(Special(count=1))


def test_what_it_sees_acts_as_plain_data():
    def step(data):
        colour, level, name, yes, none, day, record = data
        assert json.dumps([colour, level, name, record]) == '["red", 1, "n", {"tag": 2}]'
        assert ({"red": 1}[colour], f"{colour} {level}", level + 1) == (1, "red 1", 2)
        assert (yes, none, bool(yes), bool(none), day.days) == (True, None, True, False, 1)
        return [colour, colour.upper(), level, yes, none]

    stored = [Colour.RED, Level.LOW, Name("n"), Answer.YES, Rank.NONE, Rank.DAY, Tagged(Level.HIGH)]
    arrived = migrate(stored, tuple[str, str, float, bool, None], step)
    assert portrait(arrived) == portrait(("red", "RED", 1.0, True, None))


def test_an_enum_that_is_gone_becomes_another_only_if_there_is_no_choice():
    assert migrate(Rank.FIRST, Level | Colour) is Level.LOW
    with pytest.raises(Unfit, match="Rank is not known here, and could be Rights or Level"):
        migrate(Rank.FIRST, Rights | Level)

    def step(data):
        return [Level(each) if type(each).__name__ == "Rank" else each for each in data]

    arrived = migrate([Rank.FIRST, Rights.READ], list[Rights | Level], step)
    assert portrait(arrived) == portrait([Level.LOW, Rights.READ])
