"""Rings of busy actors that all call their neighbours at once, so that each ring is one knot."""

import asyncio
from collections.abc import Callable
from functools import partial

from benchmarks.harness import check
from unknot import Actor, DeadlineExceeded, DeadlockError, Domain, Federation, call_options


class Tally:
    """What one closing of the rings leaves behind. Times are by ring."""

    def __init__(self, members: int) -> None:
        self.absent = members
        self.all_busy = asyncio.Event()
        self.pings = 0
        self.closed_at: dict[int, float] = {}
        self.failed_at: dict[int, float] = {}


class Member(Actor):
    def __init__(self, rings: "Rings", ring: int, neighbour: str) -> None:
        self._rings, self._ring, self._neighbour = rings, ring, neighbour

    async def cross(self, timeout: float | None) -> bool:
        """Whether the neighbour answered."""
        tally, time = self._rings.tally, self._rings.clock
        tally.absent -= 1
        if not tally.absent:
            tally.all_busy.set()
        await tally.all_busy.wait()
        tally.closed_at[self._ring] = time()
        try:
            with call_options(timeout=timeout):
                await self.ref(Member, self._neighbour).ping()
        except (DeadlockError, DeadlineExceeded):
            tally.failed_at.setdefault(self._ring, time())
            return False
        return True

    async def ping(self) -> None:
        self._rings.tally.pings += 1


class Rings:
    """Neighbours are in different domains, wherever there is more than one."""

    tally: Tally

    def __init__(self) -> None:
        self.members: list[Member] = []
        self.count = 0
        self.clock = asyncio.get_running_loop().time

    async def add(self, domains: list[Domain], size: int) -> None:
        ring, self.count = self.count, self.count + 1
        homes = [domains[(ring + place) % len(domains)] for place in range(size)]
        for place, home in enumerate(homes):
            after = (place + 1) % size
            member = partial(Member, self, ring, f"{homes[after].name}/{ring}-{after}")
            self.members.append(await home.spawn(member, f"{ring}-{place}"))

    async def close(self, timeout: float | None = None) -> int:
        """Tie every knot, wait until all calls have ended, and return how many failed."""
        self.tally = Tally(len(self.members))
        answered = sum(await asyncio.gather(*(member.cross(timeout) for member in self.members)))
        failed = len(self.members) - answered
        check("rings in which a call failed", len(self.tally.failed_at), self.count)
        if timeout is None:
            check("victims, at one for each ring", failed, self.count)
            check("calls that ran", self.tally.pings, answered)
        return failed


def ring_of(address: str) -> int:
    return int(address.partition("/")[2].partition("-")[0])


async def spawn_rings(federation: Federation, *, size: int, domains: int, knots: int) -> Rings:
    homes = [await federation.domain(f"d{number}") for number in range(domains)]
    rings = Rings()
    for _ in range(knots):
        await rings.add(homes, size)
    return rings


async def until(condition: Callable[[], bool], what: str, gap: float = 0.001) -> None:
    for _ in range(10_000):
        if condition():
            return
        await asyncio.sleep(gap)
    check(what, False, True)


async def come_to_rest(federation: Federation, gap: float = 0.001) -> None:
    def at_rest() -> bool:
        snapshot = federation.snapshot()
        return not (snapshot.waits or snapshot.recoveries or snapshot.counters.pins)

    await until(at_rest, "no wait, recovery or pin is left", gap)
