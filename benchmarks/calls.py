"""Calls a second, and bytes per idle actor, beside the simplest actor that asyncio allows.

Both run on uvloop in one process, in alternating rounds. unknot has its default settings, so
deadlock detection is on. Run it with `make bench`.
"""

import asyncio
import gc
import platform
import tracemalloc
from contextlib import asynccontextmanager
from statistics import median
from time import perf_counter

import unknot

CALLS = 20_000
ROUNDS = 9
IDLE_ACTORS = 10_000


class NaiveCounter:
    """An `asyncio.Queue`, one task, and a future for each reply."""

    def __init__(self):
        self.total = 0
        self.mailbox = asyncio.Queue()
        self.task = asyncio.create_task(self.serve())

    async def serve(self):
        while True:
            amount, reply = await self.mailbox.get()
            reply.set_result(await self.handle(amount))

    async def handle(self, amount):
        self.total += amount
        return self.total

    async def add(self, amount):
        reply = asyncio.get_running_loop().create_future()
        self.mailbox.put_nowait((amount, reply))
        return await reply


class Counter(unknot.Actor):
    def __init__(self):
        self.total = 0

    async def add(self, amount: int) -> int:
        self.total += amount
        return self.total


@asynccontextmanager
async def naive_counters(count):
    counters = [NaiveCounter() for _ in range(count)]
    try:
        yield counters
    finally:
        for counter in counters:
            counter.task.cancel()
        await asyncio.wait([counter.task for counter in counters])


@asynccontextmanager
async def unknot_counters(count):
    async with unknot.Federation() as federation:
        domain = await federation.domain("bench")
        yield [await domain.spawn(Counter, f"counter-{index}") for index in range(count)]


def check(replies, expected):
    if replies != expected:
        raise SystemExit("an actor gave wrong replies, so its figures mean nothing")


async def calls_per_second(counters, askers):
    async def ask(counter):
        return [await counter.add(1) for _ in range(CALLS // askers)]

    async with counters(1) as (counter,):
        gc.collect()
        began = perf_counter()
        replies = await asyncio.gather(*(ask(counter) for _ in range(askers)))
        seconds = perf_counter() - began
    check(sorted(total for totals in replies for total in totals), list(range(1, CALLS + 1)))
    return CALLS / seconds


async def bytes_per_idle_actor(counters):
    """Counts the actor, its name and its ref, once it has served a call and gone idle again."""
    gc.collect()
    tracemalloc.start()
    async with counters(IDLE_ACTORS) as actors:
        check([await actor.add(1) for actor in actors], [1] * IDLE_ACTORS)
        await asyncio.sleep(0.05)
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return held / IDLE_ACTORS


def row(name, naive, ours, ratio):
    print(f"{name:<24}{naive:>10,.0f}{ours:>10,.0f}   {ratio}")


async def main():
    print(f"Python {platform.python_version()}, median of {ROUNDS} rounds of {CALLS:,} calls")
    print(f"{'':<24}{'naive':>10}{'unknot':>10}   ratio (range)")
    for name, askers in [("calls/s, one asker", 1), ("calls/s, 100 askers", 100)]:
        naive, ours = [], []
        for _ in range(ROUNDS):
            naive.append(await calls_per_second(naive_counters, askers))
            ours.append(await calls_per_second(unknot_counters, askers))
        ratios = [mine / theirs for mine, theirs in zip(ours, naive, strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        row(name, median(naive), median(ours), spread)
    naive = await bytes_per_idle_actor(naive_counters)
    ours = await bytes_per_idle_actor(unknot_counters)
    row("bytes per idle actor", naive, ours, f"{ours / naive:.2f}")


if __name__ == "__main__":
    unknot.run(main)
