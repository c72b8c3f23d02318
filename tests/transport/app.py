"""The actors that every domain of the transport tests has, in this process or in a child."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial

from msgspec import Struct

from unknot import SLA, Actor, Admission, ArrivalBound, DeadlockError, contract, delegate


async def eventually(condition, seconds=20):
    """`condition` may be async."""
    async with asyncio.timeout(seconds):
        while True:
            found = condition()
            if await found if inspect.isawaitable(found) else found:
                return
            await asyncio.sleep(0.005)


class Journal:
    def __init__(self):
        self.runs = []
        self.holding = self.cancelled = self.crossing = self.streamed = 0
        self.events = Counter()
        self.gate = asyncio.Event()


class Readings(Struct):
    runs: list[int]
    holding: int
    cancelled: int
    crossing: int
    queued: int
    broken: int


class Private(Exception):
    pass


class Worker(Actor):
    def __init__(self, journal):
        self._journal = journal

    async def echo(self, value: bytes) -> bytes:
        return value

    async def run(self, number: int) -> int:
        self._journal.runs.append(number)
        return number

    async def hold(self, number: int = 0) -> int:
        """Until the domain's gate opens."""
        journal = self._journal
        journal.runs.append(number)
        journal.holding += 1
        try:
            await journal.gate.wait()
        except asyncio.CancelledError:
            journal.cancelled += 1
            raise
        finally:
            journal.holding -= 1
        return number

    async def nap(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def count(self, limit: int, then_hold: bool = False) -> AsyncIterator[int]:
        try:
            for number in range(limit):
                self._journal.streamed += 1
                yield number
            if then_hold:
                await self._journal.gate.wait()
        except (asyncio.CancelledError, GeneratorExit):
            self._journal.cancelled += 1
            raise

    async def fail(self, built_in: bool) -> None:
        raise KeyError("lost") if built_in else Private("mine")

    async def hold_at(self, other: "Worker") -> int:
        return await other.hold()

    async def introduce(self, address: str) -> "Worker":
        return self.ref(Worker, address)

    async def occupy(self, domain: str) -> None:
        """Hold a turn, a contract and a delegated task in another domain."""
        executor = self.ref(Worker, f"{domain}/executor")
        for _ in range(20):
            await executor.nap(0.001)
        async with contract(executor.nap, SLA(deadline=60), ArrivalBound(1, 1)):
            await asyncio.gather(
                self.ref(Worker, f"{domain}/worker").hold(),
                delegate(executor.hold, SLA(deadline=60))(),
            )


class Member(Actor):
    def __init__(self, journal):
        self._journal = journal

    async def cross(self, neighbour: str, gated: bool = True) -> str:
        self._journal.crossing += 1
        if gated:
            await self._journal.gate.wait()
        try:
            await self.ref(Member, neighbour).ping()
        except DeadlockError:
            return "gave way"
        return "answered"

    async def ping(self) -> None:
        pass


class Steward(Actor):
    def __init__(self, journal, federation):
        self._journal, self._federation = journal, federation

    async def open_gate(self) -> None:
        self._journal.gate.set()

    async def report(self) -> Readings:
        journal, counters = self._journal, self._federation.snapshot().counters
        return Readings(
            journal.runs,
            journal.holding,
            journal.cancelled,
            journal.crossing,
            counters.queued,
            counters.deadlocks_broken,
        )


class App:
    """A running domain of the app."""

    @classmethod
    async def start(cls, federation, name, allow=None):
        self = cls()
        self.federation, self.journal = federation, Journal()
        federation.subscribe(lambda event: self.journal.events.update([event.kind]))
        domain = self.domain = await federation.domain(name, allow=allow)
        worker = partial(Worker, self.journal)
        await domain.spawn(worker, "worker", concurrency=1000)
        await domain.spawn(
            worker, "executor", concurrency=2, admission=Admission(evictable=["nap"])
        )
        await domain.spawn(partial(Member, self.journal), "member")
        await domain.spawn(partial(Steward, self.journal, federation), "steward")
        return self

    def worker(self, domain, name="worker"):
        return self.domain.ref(Worker, f"{domain}/{name}")

    def member(self, domain, name="member"):
        return self.domain.ref(Member, f"{domain}/{name}")

    def steward(self, domain):
        return self.domain.ref(Steward, f"{domain}/steward")

    async def until(self, domain, **expected):
        """Wait until the domain's `Readings` has these values."""

        async def matches():
            report = await self.steward(domain).report()
            return all(getattr(report, name) == value for name, value in expected.items())

        await eventually(matches)

    async def tie_knot(self, *domains):
        """Each domain's member calls the next one's, once all are busy. Returns their calls."""
        ring = zip(domains, domains[1:] + domains[:1], strict=True)
        calls = [asyncio.ensure_future(self.member(a).cross(f"{b}/member")) for a, b in ring]
        for domain in domains:
            await self.until(domain, crossing=1)
        for domain in domains:
            await self.steward(domain).open_gate()
        return calls

    def is_at_rest(self):
        snapshot = self.federation.snapshot()
        return not (snapshot.waits or snapshot.recoveries or snapshot.counters.pins)
