"""What the MCP and A2A tests share: actors to serve, and a server on loopback.

Run as a script, it serves the shop over stdio.
"""

import asyncio
import enum
import hashlib
import re
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pydantic
import uvicorn

import unknot
from unknot import Actor, Federation

SECRET = ContextVar("secret", default="unset")


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Line:
    size: Size
    count: Annotated[int, msgspec.Meta(ge=1)] = 1


class Street(pydantic.BaseModel):
    number: int


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")
    street: Street


class Order(msgspec.Struct):
    lines: list[Line]
    due: datetime
    customer: Customer
    stamp: bytes = b""
    shelves: dict[int, str] = {}


CUSTOMER = {"fullName": "Zoë", "street": {"number": 7}}
ORDER = {
    "lines": [{"size": "large", "count": 2}],
    "due": "2030-01-02T03:04:05Z",
    "customer": CUSTOMER,
    "stamp": "AP8=",
    "shelves": {"3": "top"},
}
PRIVATE = ["on_start", "on_stop", "_secret", "__init__", "ref", "stop", "capacity", "plain", "link"]


class Shop(Actor):
    """Sells things."""

    def __init__(self):
        self.log = []
        self.opened = asyncio.Event()

    async def add(self, a: int, b: int = 10) -> int:
        """Adds two numbers."""
        return a + b

    async def greet(self, name: str) -> str:
        return f"hello {name}"

    async def place(self, order: Order) -> Order:
        assert (order.lines[0].size, order.due.year) == (Size.LARGE, 2030)
        assert (order.stamp, order.shelves) == (b"\x00\xff", {3: "top"})
        assert order.customer.street == Street(number=7)
        return order

    async def enrol(self, customers: list[Customer]) -> list[Customer]:
        return customers

    async def join(self, first: int = 1, second: int = 2, /, *rest: int, **more: int) -> list[int]:
        return [first, second, *more.values()]

    async def echo(self, value: Any, wraps: int) -> Any:
        for _ in range(wraps):
            value = {"in": value}
        return value

    async def count(self, to: int, fail: bool = False, width: int = 0) -> AsyncIterator[int | str]:
        for number in range(to):
            yield "x" * width if width else number
        if fail:
            raise ValueError("lost count")

    async def hold(self) -> str:
        self.log.append("held")
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise
        return "let go"

    async def drip(self) -> AsyncIterator[str]:
        yield "first"
        yield await self.hold()

    async def linger(self) -> AsyncIterator[str]:
        yield "only"
        await self.opened.wait()

    async def history(self) -> list[str]:
        return self.log

    async def fail(self) -> None:
        async def inner():
            raise KeyError("no such shelf")

        async with asyncio.TaskGroup() as group:
            group.create_task(inner())

    async def leak(self):
        return self.ref(Shop, self.address)

    async def peek(self) -> str:
        return SECRET.get()

    async def link(self, other: "Shop") -> None: ...

    async def _secret(self) -> None: ...

    def plain(self) -> None: ...


class Peer(Actor):
    def __init__(self, both_busy=None):
        self.both_busy = both_busy

    async def consult(self, other: str) -> str:
        await self.both_busy.wait()
        return await self.ref(Peer, other).advise()

    async def advise(self) -> str:
        return "advice"

    async def hand_over(self, other: str) -> str:
        return await self.ref(Peer, other).hand_over(self.address)


@asynccontextmanager
async def open_shop(allow=None):
    """The federation, the shop's ref, and the shop itself."""
    async with Federation(shutdown=0) as federation:
        shop = Shop()
        town = await federation.domain("town", allow=allow)
        yield federation, await town.spawn(lambda: shop, "shop", concurrency=64), shop


@asynccontextmanager
async def open_peers(**settings):
    async with Federation() as federation:
        both_busy = asyncio.Barrier(2)
        domains = [await federation.domain(name) for name in ("east", "west")]
        yield [await each.spawn(lambda: Peer(both_busy), "peer", **settings) for each in domains]


@asynccontextmanager
async def serving(app):
    config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=10)
    server = uvicorn.Server(config)
    config.load()
    server.lifespan = config.lifespan_class(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        await server.startup([listener])  # `serve` would take over the signal handlers
        try:
            yield url
        finally:
            await server.shutdown([listener])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def documented_authentication():
    """The names that the program in the docs defines. Each tenant's token is "<name>-token"."""
    page = (Path(__file__).parents[2] / "docs/protocols.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    for tenant in ("ann", "bob", "eve"):
        names["TENANTS"][hashlib.sha256(f"{tenant}-token".encode()).hexdigest()] = tenant
    return names


def nested(levels):
    value = 0
    for _ in range(levels):
        value = {"in": value}
    return value


async def serve_stdio(log_file):
    from unknot.bridges.mcp import server

    async with open_shop() as (_, ref, shop):
        await server(ref).run_stdio_async()
        await until(lambda: shop.log.count("held") == shop.log.count("cancelled"))
        await asyncio.to_thread(Path(log_file).write_text, " ".join(shop.log))


if __name__ == "__main__":
    unknot.run(serve_stdio, sys.argv[1])
