"""An annotation may name what is imported only for type checkers.

From Python 3.14 it needs no quotes, and whatever evaluates it raises `NameError`.
"""

import sys
import types

import pytest

from unknot.testing import simulate
from unknot.values import Codec

APP = """
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from unknot import Actor

class Line(TypedDict):
    count: int
    price: NotRequired[Unimported]

@dataclass
class Order:
    count: int

    def __post_init__(self) -> Unimported:
        assert self.count > 0

class Shop(Actor):
    async def double(self, order: Order, note: Unimported = None) -> Order:
        return Order(order.count * 2)

async def scenario(federation: Unimported):
    shop, street = await federation.domain("shop"), await federation.domain("street")
    await shop.spawn(Shop, "till")
    return await street.ref(Shop, "shop/till").double(Order(2))
"""


@pytest.fixture
def app(monkeypatch):
    module = types.ModuleType("lazily_annotated")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
    exec(future + APP, vars(module))
    return module


def test_in_a_scenario_a_handler_and_a_hook(app):
    assert simulate(app.scenario) == app.Order(4)


def test_in_a_key_that_a_value_leaves_out(app):
    codec = Codec(app.Line)
    assert codec.decode(codec.encode({"count": 1})) == {"count": 1}
