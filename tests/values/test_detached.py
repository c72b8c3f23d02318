from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict, TypeVar

import attrs
import pydantic
import pytest
from msgspec import Struct

from unknot.values import (
    NO_REFS,
    Codec,
    Detached,
    Unfit,
    detached_fields,
    encode,
    field_sizes,
    has_varying_default,
    migrated,
    to_json,
)

T = TypeVar("T")
MISPLACED = "a Log can only be a top-level field"


class Pile(Detached[T]):
    def __init__(self, at=None, items=None):
        self.at, self.items = at, items

    def handle(self):
        return self.at

    @classmethod
    def from_handle(cls, handle):
        return cls(at=handle)

    @classmethod
    def from_items(cls, items):
        return cls(items=items)


class Note(Struct):
    text: str


@dataclass
class Data:
    notes: Pile[Note] = field(default_factory=Pile)


class Model(pydantic.BaseModel):
    notes: Pile[Note]


@pydantic.dataclasses.dataclass
class Checked:
    notes: Pile[Note]


class Structured(Struct):
    notes: Pile[Note]


@attrs.define
class Attributed:
    notes: Pile[Note]


class Row(NamedTuple):
    notes: Pile[Note]


class Keyed(TypedDict):
    notes: Pile[Note]


@dataclass
class Outer:
    inner: Model


KINDS = [Data, Model, Checked, Structured, Attributed, Row, Keyed]


def notes_of(state):
    return state["notes"] if isinstance(state, dict) else state.notes


@pytest.mark.parametrize("cls", KINDS)
def test_a_field_of_the_root_is_stored_as_its_handle(cls):
    codec, state = Codec(cls, detached=True), cls(notes=Pile(["a", 3]))
    codec.verify()
    data = codec.encode(state)
    assert notes_of(codec.decode(data)).at == ["a", 3]
    assert notes_of(codec.from_plain(migrated(data, lambda old: old, NO_REFS))).at == ["a", 3]
    assert detached_fields(cls) == {"notes": Note}
    assert field_sizes(data) == {"0" if cls is Row else "notes": 9}
    for refused in (lambda: encode(state), lambda: Codec(cls).decode(data), Codec(cls).verify):
        with pytest.raises(Unfit, match=MISPLACED):
            refused()


@pytest.mark.parametrize("cls", KINDS)
@pytest.mark.parametrize("note", [Note("tea"), {"text": "tea"}])
def test_a_field_that_was_a_list_is_made_from_its_items(cls, note):
    stored = ([note],) if cls is Row else {"notes": [note]}
    assert notes_of(Codec(cls, detached=True).decode(encode(stored))).items == [Note("tea")]


@pytest.mark.parametrize("annotation", [Outer, Pile[int], list[Data], dict[str, Pile[int]]])
def test_an_annotation_with_one_in_another_place_is_refused(annotation):
    with pytest.raises(Unfit, match=MISPLACED):
        Codec(annotation, detached=True).verify()


@pytest.mark.parametrize("value", [Pile([]), [Pile([])], Outer(Model(notes=Pile([])))])
def test_one_in_another_place_is_not_written(value):
    with pytest.raises(Unfit, match=MISPLACED):
        encode(value, detached=True)


def test_a_migration_may_move_one():
    data = encode({"old": Pile([7])}, detached=True)
    assert to_json(data) == {"old": {"$log": [7]}}
    moved = migrated(data, lambda old: {"notes": old["old"]}, NO_REFS)
    assert Codec(Data, detached=True).from_plain(moved).notes.at == [7]


def test_an_empty_one_is_a_steady_default():
    assert not has_varying_default(Data())
