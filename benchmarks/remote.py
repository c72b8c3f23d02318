"""What the `nats` suite runs in other processes, and how it starts them."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

import nats
import uvloop

from benchmarks.harness import check
from benchmarks.peers.unknot import Counter
from unknot import Actor, DeadlockError, Domain, Federation
from unknot.transport.nats import NatsTransport

DOMAINS = ("alpha", "beta", "gamma")
BARE_SUBJECT = "bare.add"

_FLOOD_RISE_SECONDS = 0.03
_rings = itertools.count()

Service = Callable[[], AbstractAsyncContextManager[Any]]


@asynccontextmanager
async def in_another_process(service: Service) -> AsyncIterator[Any]:
    """Holds `service()` open in a new process, and gives what it gives."""
    context = get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=_run, args=(service, there))
    process.start()
    there.close()
    try:
        with here:
            yield await asyncio.to_thread(here.recv)
    finally:
        await asyncio.to_thread(process.join, 10)
        process.kill()


def _run(service: Service, parent: Connection) -> None:
    async def hold() -> None:
        async with service() as value:
            parent.send(value)
            await asyncio.to_thread(parent.poll, None)  # until the parent closes its end, or dies

    uvloop.run(hold())


@asynccontextmanager
async def bare_counter(url: str) -> AsyncIterator[None]:
    total = 0

    async def add(message: Any) -> None:
        nonlocal total
        total += int(message.data)
        await message.respond(b"%d" % total)

    async with await nats.connect(url) as client:
        await client.subscribe(BARE_SUBJECT, cb=add)
        await client.flush()
        await client.flush()  # the first ping overtakes the subscription
        yield


@asynccontextmanager
async def bare_add(url: str) -> AsyncIterator[Callable[[int], Awaitable[int]]]:
    async with await nats.connect(url) as client:

        async def add(amount: int) -> int:
            return int((await client.request(BARE_SUBJECT, b"%d" % amount, timeout=30)).data)

        yield add


class Member(Actor):
    """One third of a knot."""

    def __init__(self, neighbour: str, busy: asyncio.Event, go: asyncio.Event) -> None:
        self._neighbour, self._busy, self._go = neighbour, busy, go

    async def cross(self) -> tuple[float, float | None]:
        """When it called, and when that failed. One machine's processes share this clock."""
        self._busy.set()
        await self._go.wait()
        called = time.monotonic()
        try:
            await self.ref(Member, self._neighbour).ping()
        except DeadlockError:
            return called, time.monotonic()
        return called, None

    async def ping(self) -> None:
        pass


class Steward(Actor):
    """Prepares its domain's part of each knot, and floods the work lane to the next domain."""

    def __init__(self, next_domain: str) -> None:
        self._next = next_domain
        self._flooding = False

    async def add_member(self, name: str) -> None:
        self._busy, self._go = asyncio.Event(), asyncio.Event()
        await self.domain.spawn(partial(Member, f"{self._next}/{name}", self._busy, self._go), name)

    async def until_busy(self) -> None:
        await self._busy.wait()

    async def go(self) -> None:
        self._go.set()

    async def flood(self, in_flight: int) -> float:
        """Until `ebb`. Returns the calls a second."""
        counter = self.ref(Counter, f"{self._next}/counter")

        async def keep_calling() -> None:
            while self._flooding:
                await counter.add(1)

        self._flooding = True
        before, began = await counter.add(0), time.monotonic()
        await asyncio.gather(*(keep_calling() for _ in range(in_flight)))
        return (await counter.add(0) - before) / (time.monotonic() - began)

    async def ebb(self) -> None:
        self._flooding = False


@asynccontextmanager
async def running_domain(url: str, name: str) -> AsyncIterator[Domain]:
    async with Federation(transport=NatsTransport(url)) as federation:
        domain = await federation.domain(name)
        next_domain = DOMAINS[(DOMAINS.index(name) + 1) % len(DOMAINS)]
        await domain.spawn(Counter, "counter")
        await domain.spawn(partial(Steward, next_domain), "steward", concurrency=2)
        yield domain


@asynccontextmanager
async def served_domain(url: str, name: str) -> AsyncIterator[None]:
    async with running_domain(url, name):
        yield


async def break_knot(home: Domain) -> float:
    """Milliseconds from the call that closes a new ring of three to its victim's error."""
    name = f"member-{next(_rings)}"
    stewards = [home.ref(Steward, f"{domain}/steward") for domain in DOMAINS]
    await asyncio.gather(*(steward.add_member(name) for steward in stewards))
    crossing = asyncio.gather(*(home.ref(Member, f"{each}/{name}").cross() for each in DOMAINS))
    await asyncio.gather(*(steward.until_busy() for steward in stewards))
    await asyncio.gather(*(steward.go() for steward in stewards))
    called, ended = zip(*await crossing, strict=True)
    failed = [moment for moment in ended if moment is not None]
    check("victims of a knot", len(failed), 1)
    return 1000 * (failed[0] - max(called))


@asynccontextmanager
async def flooding(home: Domain, senders: int, in_flight: int) -> AsyncIterator[list[float]]:
    """The first `senders` domains each flood the next. The list ends up with their rates."""
    stewards = [home.ref(Steward, f"{domain}/steward") for domain in DOMAINS[:senders]]
    floods = asyncio.gather(*(steward.flood(in_flight) for steward in stewards))
    rates: list[float] = []
    await asyncio.sleep(_FLOOD_RISE_SECONDS)
    try:
        yield rates
    finally:
        await asyncio.gather(*(steward.ebb() for steward in stewards))
        rates += await floods
