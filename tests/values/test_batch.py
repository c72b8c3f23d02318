"""Values that are decoded together come back as each does alone."""

import random
from dataclasses import dataclass, field, make_dataclass
from typing import Annotated

import msgspec
import pytest
from pydantic_ai.messages import ModelMessage

from benchmarks.sample_values import langchain_exchange, messages
from tests.values.generated import Generator, portrait
from unknot.values import Codec, Unfit, encode


def outcome(decode):
    try:
        return portrait(decode())
    except Unfit as error:
        return str(error)


def check_alike(codec, values):
    datas = [encode(each) for each in values]
    alone = outcome(lambda: [codec.decode(data) for data in datas])
    assert outcome(lambda: codec.decode_all(datas)) == alone
    return alone


def test_generated_values():
    for seed in range(200):
        kind = Generator(random.Random(seed)).kind(seed % 4)
        other = Generator(random.Random(-seed)).kind(seed % 3)
        values = [kind.draw() for _ in range(12)]
        assert check_alike(Codec(kind.annotation), values) == portrait(values), seed
        check_alike(Codec(other.annotation), values)


def test_messages_are_not_read_one_by_one(monkeypatch):
    history = [message for n in range(8) for message in langchain_exchange(n)]
    monkeypatch.delattr(Codec, "decode")
    for annotation, values in (ModelMessage, messages(0, 32)), (type(history[0]).__base__, history):
        assert Codec(annotation).decode_all([encode(each) for each in values]) == values


@dataclass
class Line:
    count: Annotated[int, msgspec.Meta(gt=0)] = 1
    price: float = 0
    tags: list[str] = field(default_factory=list)

    def __post_init__(self):
        if self.price == 13:
            raise ValueError("unlucky")


@pytest.mark.parametrize(
    ("name", "value"), [("count", 0), ("count", None), ("price", "a"), ("price", 13), ("tags", [1])]
)
def test_one_that_is_unfit_is_refused_in_the_same_words(name, value):
    lines = [Line() for _ in range(8)]
    setattr(lines[5], name, value)
    with pytest.raises(Unfit):
        Codec(Line).decode_all([encode(each) for each in lines])
    check_alike(Codec(Line), lines)


def test_a_field_is_never_dropped():
    narrower = make_dataclass("Line", [("count", int), ("price", float)])
    with pytest.raises(Unfit, match="no field 'tags'"):
        Codec(narrower).decode_all([encode(Line())] * 8)
