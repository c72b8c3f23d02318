"""One app for both releases. As a program it serves the domain "old" until its input ends."""

import asyncio
import datetime as dt
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pydantic

import unknot
from unknot import Actor, Federation
from unknot.transport.nats import NatsTransport


class Line(pydantic.BaseModel, extra="forbid"):
    price: Decimal
    blob: bytes = b""


class Note(pydantic.BaseModel):
    text: str


@dataclass
class Order:
    lines: tuple[Line, ...]
    when: dt.datetime


@dataclass
class RushOrder(Order):
    hours: int


class OutOfStock(Exception):
    pass


WHEN = dt.datetime.fromisoformat("2026-01-01T23:00:00-05:00")
ORDER = Order((Line(price=Decimal("1.50"), blob=b"text"),), WHEN)


class Shop(Actor):
    def __init__(self):
        self.runs = 0

    async def echo(self, order: Order, *, times: int = 1) -> list[Order]:
        self.runs += 1
        return [order] * times

    async def repeat(self, order: Order) -> AsyncIterator[Order]:
        yield order

    async def untyped(self, value: Any) -> Any:
        return value

    async def kind_of(self, value: Note | dict) -> str:
        return type(value).__name__

    async def size(self, line: Line) -> int:
        return len(line.blob)

    async def count(self) -> int:
        return self.runs

    async def fail(self) -> None:
        raise OutOfStock("no tea")

    async def visit(self, other: "Shop") -> list[bool]:
        try:
            await other.fail()
        except unknot.RemoteError as error:
            named = error.type_name == "OutOfStock"
        return [
            await other.echo(ORDER, times=2) == [ORDER] * 2,
            [item async for item in other.repeat(ORDER)] == [ORDER],
            await other.echo(RushOrder(ORDER.lines, WHEN, 2)) == [ORDER],
            named,
            await other.kind_of(Note(text="a")) == "Note",
        ]


async def main():
    async with Federation(transport=NatsTransport(sys.argv[1], dead_after=30)) as federation:
        await (await federation.domain("old")).spawn(Shop, "shop")
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    unknot.run(main)
